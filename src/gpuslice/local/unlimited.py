"""The processes that hold card memory under no run's limit, as after `sudo` or `docker run`."""

import os
import pwd
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpuslice.core.model.units import mib_up
from gpuslice.hardware.driver.nvml import Reading
from gpuslice.limiter.usage import cuda_processes
from gpuslice.local.store.records import Run
from gpuslice.local.store.state import State


class UnlimitedProcess(Struct, frozen=True):
    """A process under no limit. The field names are public. None is what this user may not see."""

    card: int
    pid: int
    user: str | None
    program: str | None
    used_mib: int | None


def unlimited_processes(
    state: State, runs: Iterable[Run], readings: Iterable[Reading]
) -> list[UnlimitedProcess]:
    """The processes on the cards that belong to no run, the largest first on each card."""
    # Asked again after NVML was, or a run's process that has just started would be among them.
    limited = {pid for run in runs for pid in cuda_processes(state.folder / run.key / "usage")}
    return [
        UnlimitedProcess(reading.card.index, pid, *_user_and_program(pid), mib_up(size) or None)
        for reading in readings
        for pid, size in sorted(reading.process_bytes.items(), key=lambda item: -item[1])
        if pid not in limited and not _has_ended(pid)
    ]


def _has_ended(pid: int) -> bool:
    try:
        os.getpgid(pid)  # which answers even where /proc hides other users' processes
    except ProcessLookupError:
        return True
    return False


def _user_and_program(pid: int) -> tuple[str | None, str | None]:
    try:
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    except OSError:
        return None, None
    fields = dict(line.partition(":\t")[::2] for line in status.split("\n"))
    user = fields["Uid"].split()[0]
    with suppress(KeyError):  # a container's user has only a number here
        user = pwd.getpwuid(int(user)).pw_name
    return user, fields["Name"]
