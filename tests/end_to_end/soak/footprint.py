"""The memory and descriptors that gpuslice's processes hold."""

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from testbed.host import resident_kib

_ESTABLISHED, _API_PORT = "01", 443


class Footprint(NamedTuple):
    """Live connections to the API server count apart: their pool fills when a replica leads."""

    kilobytes: int
    descriptors: int
    pooled: int


def footprints(deployment):
    parts = (deployment.scheduler, *map(deployment.agent, deployment.layout))
    return {(each.pod, each.pid): _footprint(each.pid) for part in parts for each in part.running()}


def _footprint(pid):
    """With the fewest descriptors of ten looks, since some are open only for a moment."""
    process, looks = Path(f"/proc/{pid}"), []
    for _ in range(10):
        held, live = _held_by(process), _connections_to_api(process)
        pooled = sum(each in live for each in held)
        looks.append((len(held) - pooled, pooled))
        time.sleep(0.03)
    return Footprint(resident_kib(pid), *min(looks))


def _held_by(process):
    held = []
    for link in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            held.append(str(link.readlink()))
    return held


def _connections_to_api(process):
    rows = map(str.split, (process / "net/tcp").read_text().splitlines()[1:])
    return {
        f"socket:[{inode}]"
        for _, _, remote, state, _, _, _, _, _, inode, *_ in rows
        if state == _ESTABLISHED and remote.endswith(f":{_API_PORT:04X}")
    }
