"""Waiting until the node is ready to share its cards."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager

from gpuslice.agent.settings import Settings
from gpuslice.core.model.errors import InputError
from gpuslice.files.warnings import warn_once
from gpuslice.hardware.driver import nvml

_FILE_POLL_SECONDS = 1.0
_DRIVER_RETRY_SECONDS = 10.0


@asynccontextmanager
async def driver_session(
    settings: Settings, on_passthrough_only: Callable[[], None]
) -> AsyncIterator[None]:
    """Opens NVML. A node that only passes cards through may never get this far."""

    async def pause(why: str, seconds: float) -> None:
        if settings.passthrough is None:
            warn_once(f"{why}; until that changes, no card is offered")
        else:
            warn_once(f"{why}; until that changes, cards are only passed through")
            on_passthrough_only()
        await asyncio.sleep(seconds)

    # Cards that were offered before NVIDIA's runtime is set up would go to pods that then fail.
    if (sign := settings.wait_for) is not None:
        while not (settings.host.host_root / sign.relative_to("/")).exists():
            await pause(f"the host has no {sign} (--wait-for)", _FILE_POLL_SECONDS)
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(nvml.session())
                break
            except InputError as error:
                if settings.passthrough is None:
                    raise
                await pause(str(error), _DRIVER_RETRY_SECONDS)
        yield
