"""What a container gets: its cards, the limiter, and its limits.

Single files are mounted and not their folder, so a running container keeps them when the agent's
disk is wiped or the library is upgraded.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuslice.agent.mig_specs import cdi_device, to_be_made
from gpuslice.agent.proto.device_plugin_pb2 import Handover, Mount
from gpuslice.agent.records import Record, RecordStore
from gpuslice.agent.ways import NONE_VISIBLE, Way
from gpuslice.core.cards import Card
from gpuslice.core.grants import Grants
from gpuslice.files.folders import ensure_file
from gpuslice.files.stored import write_atomically
from gpuslice.limiter.files import (
    CONTAINER_FOLDER,
    LIBRARY_NAME,
    library,
    limits_text,
    refuse_newer_limits,
)
from gpuslice.limiter.readings import ensure_readings

_WITNESS = "/dev/gpuslice-witness"
_SELINUX = "security.selinux"
_USAGE = CONTAINER_FOLDER / "usage"
_READINGS = CONTAINER_FOLDER / "readings"


class Handovers:
    def __init__(self, state_dir: Path, store: RecordStore, way: Way, burst: bool = False) -> None:
        self._burst = burst
        self._library = state_dir / LIBRARY_NAME
        self._preload = state_dir / "ld.so.preload"
        self._store = store
        self._way = way

    def install_limiter(self) -> None:
        self._library.parent.mkdir(parents=True, exist_ok=True)
        _open_to_containers(self._library.parent)
        _remove_stand_ins(self._library, self._preload)
        write_atomically(self._library, library().read_bytes(), 0o755)
        write_atomically(self._preload, f"{CONTAINER_FOLDER / LIBRARY_NAME}\n".encode())

    def describe(
        self, record: Record, container: str, variables: dict[str, str], cards: Sequence[Card] = ()
    ) -> Handover:
        """kubelet keeps this answer for the pod's whole life."""
        grants = record.grants_of(container)
        handover = Handover(env=variables)
        handover.MergeFrom(self._way.give(grants, cards))
        if to_be_made(grants):
            handover.env.update(NONE_VISIBLE)
            handover.cdi_devices.add(name=cdi_device(record.uid, container))
        if _is_limited(grants):
            handover.mounts.extend(self._limiter_mounts(record, container))
            witness = str(self._witness(record))
            handover.devices.add(host_path=witness, container_path=_WITNESS, permissions="r")
        return handover

    def _witness(self, record: Record) -> Path:
        """A link to /dev/null. If our disk is wiped as a container starts, the runtime mounts empty
        folders in the place of the limiter's files, but it refuses a device that is missing."""
        return self._store.folder_of(record.uid) / "witness"

    def _limiter_mounts(self, record: Record, container: str) -> list[Mount]:
        files = self._store.files(record.uid, container)
        return [
            _mount(self._library, str(CONTAINER_FOLDER / LIBRARY_NAME)),
            _mount(self._preload, "/etc/ld.so.preload"),
            _mount(files.limits, str(CONTAINER_FOLDER / "limits")),
            _mount(files.readings, str(_READINGS)),
            _mount(files.usage, str(_USAGE), read_only=False),
        ]

    def prepare(self, record: Record) -> None:
        """Creates the files that `describe` named, before any container of the pod starts."""
        if not (self._library.is_file() and self._preload.is_file()):
            self.install_limiter()
        self._store.save(record)
        for container in record.containers():
            if not _is_limited(record.grants_of(container)):
                continue
            files = self._store.files(record.uid, container)
            _remove_stand_ins(files.limits, files.usage, files.readings)
            refuse_newer_limits(files.limits)
            text = limits_text(record.grants_of(container), _USAGE, _READINGS, self._burst)
            # Replacing the file would fail a sibling container that is mounting it right now.
            if not files.limits.is_file() or files.limits.read_bytes() != text:
                write_atomically(files.limits, text)
            ensure_file(files.usage, 0o666)
            ensure_readings(files.readings)
        with suppress(FileExistsError):
            self._witness(record).symlink_to(os.devnull)


def _remove_stand_ins(*paths: Path) -> None:
    """The empty folders that a runtime has made of files that were missing."""
    for path in paths:
        with suppress(OSError):
            path.rmdir()


def _open_to_containers(folder: Path) -> None:
    """Under SELinux they cannot read /var/lib, and nothing relabels a device plugin's mounts."""
    with suppress(OSError):
        if b":var_lib_t:" in os.getxattr(folder, _SELINUX):
            for path in (folder, *folder.rglob("*")):
                os.setxattr(path, _SELINUX, b"system_u:object_r:container_file_t:s0")


def _is_limited(grants: Grants) -> bool:
    """A MIG instance is its own limit."""
    return not any(grant.mig for grant in grants)


def _mount(source: Path, target: str, read_only: bool = True) -> Mount:
    return Mount(host_path=str(source), container_path=target, read_only=read_only)
