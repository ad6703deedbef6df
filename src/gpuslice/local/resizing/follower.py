"""The process that sees a resize through after the command has ended, and what if it dies."""

import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.resizes import Stage
from gpuslice.hardware.driver import nvml
from gpuslice.local.job.linux import bare_python, set_title
from gpuslice.local.resizing.steps import step
from gpuslice.local.store.records import Resize, Run, id_of
from gpuslice.local.store.state import State

_FIRST_LOOK_SECONDS, _LOOK_SECONDS = 0.1, 1.0
_ABANDONED_SECONDS = 3.0


def start(state: State, key: str, resize: Resize, holders: Sequence[int]) -> None:
    words = str(state.folder), key, resize.token, *map(str, holders)
    subprocess.Popen(
        bare_python(__name__, *words),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=holders,
        cwd="/",
        start_new_session=True,
    )


def stand_in(folder: Path, key: str, holders: Sequence[int]) -> None:
    """Takes a step if nobody has lately. The job's keeper calls it, inside an NVML session."""
    state = State(folder, with_commands=False)
    with suppress(InputError, OSError), state.locked():
        run = state.run(key)
        resize = _unfinished(run) if run else None
        if run and resize and abs(time.time() - resize.followed) > _ABANDONED_SECONDS:
            step(state, run, resize, holders)


def _unfinished(run: Run) -> Resize | None:
    job, now = run.record.job, run.resized
    return job.resize if job and now and now.stage is not Stage.DONE else None


def main() -> None:
    folder, key, token, *holders = sys.argv[1:]
    set_title(f"gpuslice resize {id_of(key)}")
    state, pause = State(Path(folder), with_commands=False), _FIRST_LOOK_SECONDS
    with nvml.session():
        while True:
            time.sleep(pause)
            pause = min(2 * pause, _LOOK_SECONDS)
            with suppress(InputError, OSError), state.locked():
                run = state.run(key)
                if not (run and (resize := _unfinished(run)) and resize.token == token):
                    return  # it is done, has ended, or has been resized again
                step(state, run, resize, list(map(int, holders)))
