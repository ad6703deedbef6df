import asyncio
import inspect
import tempfile
from pathlib import Path

import pytest

from tests.agent.dra.harness import node_in

_PAUSES = {
    "dra.plugin._LOOK_SECONDS": 0.02,
    "dra.holders._WATCH_POLLS": 2,
    "dra.slices._AFTER_WRITE_SECONDS": 0.02,
    "dra.slices._RETRY_SECONDS": 0.02,
    "dra.uninstall._POLL_SECONDS": 0.01,
    "provision._HOLD_SECONDS": 0,
}


@pytest.fixture
def node(monkeypatch):
    """Holds the place of the node, which can be made only in the test's event loop."""
    for name, value in _PAUSES.items():
        monkeypatch.setattr(f"gpuslice.agent.{name}", value)


def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None

    async def run(folder):
        arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
        async with node_in(folder) as made:
            await test(**arguments | {"node": made})

    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a socket
        asyncio.run(run(Path(folder)))
    return True
