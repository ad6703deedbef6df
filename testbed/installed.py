"""gpuslice as its image has it: the wheel, and what that requires from this environment."""

import compileall
import fcntl
import hashlib
import importlib.metadata
import shutil
import sys
import zipfile
from collections.abc import Iterator
from importlib.util import cache_from_source
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from testbed.host import BUILD, CHECKOUT, run

SOURCES = ("pyproject.toml", "README.md", "src", "native")
# While this file exists, a container that kubelet has started again waits. It is the pod's own.
HOLD = "dev/shm/hold"
_LAUNCHER = f"""\
#!/bin/sh
while [ -e /{HOLD} ]; do sleep 0.1; done
exec python3 -m gpuslice "$@"
"""


def stamp(*names: str) -> str:
    """Changes whenever one of these files or folders of the checkout does."""
    paths = (each for name in names for each in (CHECKOUT / name, *(CHECKOUT / name).rglob("*.*")))
    files = sorted(path for path in paths if path.is_file() and path.suffix != ".pyc")
    times = [(path, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(times).encode()).hexdigest()[:12]


def wheel() -> Path:
    """Built from the source archive, once for the image and the tests of installing."""
    folder = BUILD / f"dist-{stamp(*SOURCES)}"
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "dist.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("*.whl")):
            for old in BUILD.glob("dist-*"):
                shutil.rmtree(old)
            run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, cwd=CHECKOUT)
    return next(folder.glob("*.whl"))


def with_bytecode(name: str, path: Path) -> Iterator[tuple[str, Path]]:
    """An installer may not have compiled it, and the pods cannot write to their image."""
    yield name, path
    if path.suffix == ".py" and compileall.compile_file(path, quiet=2):
        yield cache_from_source(name), Path(cache_from_source(str(path)))


def files(scratch: Path, site_packages: str) -> Iterator[tuple[str, Path]]:
    """Each one's path in the image, and where it is now."""
    unpacked = scratch / "unpacked"
    zipfile.ZipFile(wheel()).extractall(unpacked)
    compileall.compile_dir(unpacked, quiet=1)
    for path in unpacked.rglob("*"):
        if path.is_file():
            yield f"{site_packages}/{path.relative_to(unpacked)}", path
    (ours,) = importlib.metadata.distributions(path=[str(unpacked)])
    for distribution in _required_by(ours):
        for file in distribution.files or ():
            path = Path(str(file.locate()))
            if {"..", "tests", "__pycache__"} & set(file.parts) or not path.is_file():
                continue
            yield from with_bytecode(f"{site_packages}/{file}", path)
    (scratch / "launcher").write_text(_LAUNCHER)
    yield "usr/local/bin/gpuslice", scratch / "launcher"


def _required_by(first: importlib.metadata.Distribution) -> list[importlib.metadata.Distribution]:
    found: dict[str, importlib.metadata.Distribution] = {}
    to_read = [(first, "")]
    seen: set[tuple[object, str]] = set()
    while to_read:
        distribution, extra = to_read.pop()
        for wanted in map(Requirement, distribution.requires or ()):
            if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
                name = canonicalize_name(wanted.name)
                found[name] = importlib.metadata.distribution(name)
                new = {(name, each) for each in ("", *wanted.extras)} - seen
                seen |= new
                to_read += [(found[name], each) for _, each in new]
    return list(found.values())
