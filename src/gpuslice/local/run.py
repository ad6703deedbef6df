"""`gpuslice run`: check that the limiter will hold, book, and run."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuslice.core.model.requests import Numa, Request
from gpuslice.limiter import files, preload
from gpuslice.local.booking import CannotStart, book
from gpuslice.local.pinning import pin
from gpuslice.local.state import State
from gpuslice.local.supervise import Command, supervise


def run(
    arguments: Sequence[str],
    request: Request,
    state: State,
    on_wait: Callable[[str], None] | None,
    burst: bool,
    numa: Numa,
) -> int:
    preload.refuse_nesting()
    program = _find_program(arguments[0])
    library = files.library()
    environment = preload.preloading(library, os.environ)
    preload.check_program(Path(program), library)

    claim, grants, cards = book(state, request, numa, on_wait)
    if numa is not Numa.NONE:
        pin([card.numa for card in cards], strict=numa is Numa.STRICT)
    claim.write_limits(grants, burst)
    # The limiter shows the program 0,1,... for these. CUDA wants the prefix that a Jetson lacks.
    uuids = (f"GPU-{grant.uuid.removeprefix('GPU-')}" for grant in grants)
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    environment["GPUSLICE_CARDS"] = ",".join(grant.uuid for grant in grants)
    environment[files.LIMITS_VARIABLE] = str(claim.limits_path)
    try:
        return supervise(Command(program, arguments, environment), claim.lock, claim.release)
    except OSError as error:
        raise CannotStart(f"{arguments[0]}: cannot be run: {error.strerror}", 126) from error


def _find_program(name: str) -> str:
    if program := shutil.which(name):
        return program
    if "/" in name and Path(name).exists():
        raise CannotStart(f"{name}: not an executable file", 126)
    raise CannotStart(f"{name}: command not found", 127)
