"""The node's neighbours folder, which every limited container mounts read-only.

Each also mounts its own activity file from there, writable. So the folder is a small tmpfs for as
long as it has tenants, and its names tell nothing of their pods.
"""

import errno
import hashlib
import mmap
import os
from contextlib import suppress
from pathlib import Path

from gpuslice.core.model.grants import Grants
from gpuslice.files import bounded_file
from gpuslice.files.descriptors import UNTRUSTED, opened
from gpuslice.limiter import neighbours

_MOST_BYTES = 2048 * mmap.PAGESIZE  # a tenant needs one page
_WRITABLE = 0o666


class Neighbours:
    def __init__(self, state_dir: Path) -> None:
        self.folder = state_dir / "tenants" / neighbours.FOLDER_NAME

    def activity(self, uid: str, container: str) -> Path:
        return self.folder / f"{_digest(uid)}-{_digest(uid + container)}"

    def enter(self, uid: str, container: str, grants: Grants) -> None:
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        bounded_file.ensure_folder(self.folder, _MOST_BYTES)
        activity = self.activity(uid, container)
        try:
            neighbours.ensure_activity(activity, _WRITABLE)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            self._cut_back()
            with suppress(OSError):  # filled again, which must not keep the container out
                neighbours.ensure_activity(activity, _WRITABLE)
        neighbours.enter(self.folder, activity.name, activity, grants)

    def leave(self, uid: str) -> None:
        tenants = f"{_digest(uid)}-*"
        neighbours.leave(self.folder, tenants)
        for activity in self.folder.glob(tenants):
            activity.unlink()
        if not any(self.folder.glob("*")):
            bounded_file.release(self.folder)

    def _cut_back(self) -> None:
        """Frees the room that a tenant has filled."""
        for path in self.folder.iterdir():
            with suppress(OSError), opened(path, os.O_WRONLY | UNTRUSTED) as descriptor:
                os.ftruncate(descriptor, neighbours.ACTIVITY_BYTES)


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]
