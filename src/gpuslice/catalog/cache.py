"""Downloaded catalogs, and an index of each cloud's file that spares parsing it again.

Every file is replaced whole and stands alone, so writers need no lock.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from gpuslice import __version__
from gpuslice.catalog.skypilot import Listing, read_listing
from gpuslice.core.model.errors import InputError
from gpuslice.files import stored
from gpuslice.files.reading import read_utf8

FILE_NAME = "vms.csv"


class Index(Struct):
    VERSION: ClassVar[int] = 1
    made_from: str
    listing: Listing


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(base, "gpuslice", "catalog")


def keep(cloud: str, data: bytes) -> None:
    _write(cache_folder() / cloud / FILE_NAME, data)


def listing_in(path: Path, cloud: str) -> Listing:
    # Taken before reading, so that an index of a file that is swapped meanwhile is stale.
    status = path.stat()
    identity = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    made_from = f"{__version__} {identity}"  # another release may correct other errors
    index_path, ours = cache_folder() / cloud / "index.json", True
    try:
        index = stored.decode(index_path.read_bytes(), Index, str(index_path))
        if index.made_from == made_from:
            return index.listing
    except stored.NewerFormat:
        ours = False
    except (OSError, stored.UnreadableRecord):
        pass
    text = read_utf8(path).decode()
    try:
        listing = read_listing(cloud, text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if ours:
        with suppress(OSError):  # without an index it is only slower
            _write(index_path, stored.encode(Index(made_from, listing)).encode())
    return listing


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    stored.write_atomically(path, data)
