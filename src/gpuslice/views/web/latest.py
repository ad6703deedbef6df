"""The newest picture. All tabs share it, and it is worked out only while one of them asks."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from gpuslice.core.model.errors import InputError
from gpuslice.views.overview.build import Worked
from gpuslice.views.web.advice import Adviser
from gpuslice.views.web.picture import Picture

log = logging.getLogger(__name__)

REST_SECONDS = 2.0
_MOST_WAIT_SECONDS = 1.0
_OLD_SECONDS = 15.0


class Latest:
    picture: Picture

    def __init__(
        self, view: Callable[[], Awaitable[Worked]], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.adviser = Adviser(lambda: self.picture.cases)
        self._view = view
        self._clock = clock
        self._work: asyncio.Task[None] | None = None
        self._failure: str | None = None
        self._looked_at = self._ended_at = self._cost = 0.0

    async def start(self) -> None:
        """Makes the first picture. Raises InputError, since there is none to fall back on."""
        self._looked_at = self._clock()
        self.picture = await asyncio.to_thread(Picture, await self._view())
        self._end(self._looked_at)

    async def close(self) -> None:
        await self.adviser.close()
        if self._work is not None:
            self._work.cancel()
            await asyncio.wait([self._work])

    async def freshen(self) -> None:
        """Starts a new picture if one is due, and waits for it only if that is likely quick."""
        # Resting for as long as the work took keeps it to half a core.
        rested = self._clock() - self._ended_at >= max(REST_SECONDS, self._cost)
        if self._work is None and rested:
            self._work = asyncio.create_task(self._look_again())
            if self._cost < _MOST_WAIT_SECONDS:
                await asyncio.wait([self._work], timeout=_MOST_WAIT_SECONDS)

    @property
    def staleness(self) -> str | None:
        """Why the picture is out of date, if it is."""
        if self._failure is not None:
            return self._failure
        if self.picture.overview.out_of_date is not None:
            return self.picture.overview.out_of_date
        age = self._clock() - self._looked_at
        if age > _OLD_SECONDS + 3 * self._cost:
            return f"these figures are {age:.0f} s old, and new ones are being worked out."
        return None

    async def _look_again(self) -> None:
        began = self._clock()
        try:
            worked = await self._view()
            if worked.overview is not self.picture.overview:
                self.picture = await asyncio.to_thread(Picture, worked)
            self._looked_at, self._failure = began, None
        except (InputError, OSError) as error:
            self._failure = f"{error}."
        except Exception:
            log.exception("working out the overview")
            self._failure = "gpuslice failed to work the figures out; its terminal says where."
        finally:
            self._work = None
            self._end(began)

    def _end(self, began: float) -> None:
        self._ended_at = self._clock()
        self._cost = self._ended_at - began
