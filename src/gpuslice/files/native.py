"""Where the compiled libraries are installed."""

from pathlib import Path

from gpuslice.core.model.errors import InputError

_FOLDER = Path(__file__).resolve().parent.parent / "_native"


def native_library(name: str) -> Path:
    path = _FOLDER / name
    if not path.is_file():
        raise InputError(f"{path} is missing; reinstall gpuslice, or run `make native` in a clone")
    return path
