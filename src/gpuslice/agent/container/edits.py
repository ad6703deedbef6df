"""What a container gets: its cards, the limiter, and its limits.

Single files are mounted and not their folder, so a running container keeps them when the agent's
disk is wiped or the library is upgraded. Only the neighbours come and go, and so need a folder.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuslice.agent.cards.mig_specs import cdi_device, claims_cdi_device, to_be_made
from gpuslice.agent.container import selinux
from gpuslice.agent.container.injection import NONE_VISIBLE, Edits, Injection, Mount
from gpuslice.agent.grants.records import LimiterFiles, Record, RecordStore
from gpuslice.core.model.cards import Card
from gpuslice.core.model.grants import Grants
from gpuslice.files import bounded_file
from gpuslice.files.stored import write_atomically
from gpuslice.limiter import neighbours, usage
from gpuslice.limiter.files import (
    CONTAINER_FOLDER,
    LIBRARY_NAME,
    is_rewritable,
    library,
    limits_text,
    refuse_newer_limits,
    rewrite_limits,
    says_the_same,
)
from gpuslice.limiter.readings import ensure_readings

# Nix's glibc reads the second.
_PRELOAD_FILES = ("/etc/ld.so.preload", "/etc/ld-nix.so.preload")
_USAGE = CONTAINER_FOLDER / "usage"
_READINGS = CONTAINER_FOLDER / "readings"
_ACTIVITY = CONTAINER_FOLDER / neighbours.ACTIVITY_NAME


class Containers:
    def __init__(
        self,
        state_dir: Path,
        kubelet_dir: Path,
        store: RecordStore,
        injection: Injection,
        burst: bool = False,
    ) -> None:
        self._burst = burst
        self._library = state_dir / LIBRARY_NAME
        self._preload = state_dir / "ld.so.preload"
        self._kubelet_pods = kubelet_dir / "pods"
        self._store = store
        self._injection = injection

    def install_limiter(self) -> None:
        self._library.parent.mkdir(parents=True, exist_ok=True)
        # What is made in a folder takes its label, so no container meets a new file without one.
        selinux.open_to_containers(self._library.parent)
        _remove_stand_ins(self._library, self._preload)
        write_atomically(self._library, library().read_bytes(), 0o755)
        write_atomically(self._preload, f"{CONTAINER_FOLDER / LIBRARY_NAME}\n".encode())

    def describe(
        self,
        record: Record,
        container: str,
        variables: dict[str, str],
        cards: Sequence[Card] = (),
        claim: tuple[str, str] | None = None,
    ) -> Edits:
        """A container's devices, mounts and variables, which kubelet keeps for the pod's life.

        `claim` is the namespace/name and the request of one that hands them over. A mount in its
        CDI spec fails if the file is missing, and so needs no link.
        """
        grants = record.grants_of(container)
        edits = self._injection.give(grants, cards)
        edits.env = variables | edits.env
        if to_be_made(grants):
            edits.env |= NONE_VISIBLE
            edits.cdi_devices.append(
                claims_cdi_device(*claim) if claim else cdi_device(record.uid, container)
            )
        if _is_limited(grants):
            edits.mounts += [
                Mount(
                    str(file if claim else self._link(record, file)),
                    target,
                    read_only=target not in (str(_USAGE), str(_ACTIVITY)),
                )
                for target, file in self._mounted(record, container).items()
            ]
        return edits

    def prepare(self, record: Record) -> None:
        """Creates the files that `describe` named, before any container of the pod starts."""
        if not (self._library.is_file() and self._preload.is_file()):
            self.install_limiter()
        self._store.save(record)
        for container in record.containers():
            if _is_limited(record.grants_of(container)):
                self._write_files(record, container)
        for file in self._files(record):
            selinux.open_to_containers(file)
        if record.slots or not record.claims:
            self._write_links(record)

    def files_of(self, record: Record) -> LimiterFiles:
        """Of a record with one container, as for the next two."""
        return self._store.files(record.uid, record.containers()[0])

    def limits_inode(self, record: Record) -> int | None:
        limits = self.files_of(record).limits
        return limits.stat().st_ino if is_rewritable(limits) else None

    def write_limits(self, record: Record) -> None:
        """Changes the limits of the container while it runs."""
        name = record.containers()[0]
        text = limits_text(record.limits_of(name), _USAGE, _READINGS, self._burst)
        rewrite_limits(self.files_of(record).limits, text)
        self._store.neighbours.enter(record.uid, name, record.limits_of(name))

    def is_prepared(self, record: Record) -> bool:
        return all(file.exists() for file in self._files(record))

    def _files(self, record: Record) -> set[Path]:
        limited = (name for name in record.containers() if _is_limited(record.grants_of(name)))
        return {file for name in limited for file in self._mounted(record, name).values()}

    def _write_links(self, record: Record) -> None:
        for file in self._files(record):
            _ensure_link(self._link(record, file), file)
        # kubelet has kept an earlier release's answers, which name this as a device.
        _ensure_link(self._store.folder_of(record.uid) / "witness", Path(os.devnull))

    def _write_files(self, record: Record, container: str) -> None:
        files = self._store.files(record.uid, container)
        _remove_stand_ins(files.limits, files.usage, files.readings)
        refuse_newer_limits(files.limits)
        text = limits_text(record.limits_of(container), _USAGE, _READINGS, self._burst)
        # Replacing the file would fail a sibling container that is mounting it right now.
        if is_rewritable(files.limits):
            rewrite_limits(files.limits, text)
        elif not says_the_same(files.limits, text):
            write_atomically(files.limits, text)
        bounded_file.ensure(files.usage, usage.MOST_BYTES)
        ensure_readings(files.readings)
        self._store.neighbours.enter(record.uid, container, record.limits_of(container))

    def _mounted(self, record: Record, container: str) -> dict[str, Path]:
        """The host's files that a limited container mounts, by their path in the container."""
        files = self._store.files(record.uid, container)
        return {
            str(CONTAINER_FOLDER / LIBRARY_NAME): self._library,
            **dict.fromkeys(_PRELOAD_FILES, self._preload),
            str(CONTAINER_FOLDER / "limits"): files.limits,
            str(_READINGS): files.readings,
            str(_USAGE): files.usage,
            str(_ACTIVITY): self._store.neighbours.activity(record.uid, container),
            str(CONTAINER_FOLDER / neighbours.FOLDER_NAME): self._store.neighbours.folder,
        }

    def _link(self, record: Record, file: Path) -> Path:
        """The link, in kubelet's folder for the pod, through which `file` is mounted.

        A runtime mounts an empty folder for a missing file, and the container would run with no
        limiter, but it fails on a dead link. That folder outlives a wipe of ours.
        """
        return self._kubelet_pods / record.uid / "plugins/gpuslice" / file.name


def _ensure_link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.is_symlink() or link.readlink() != target:
        _remove_stand_ins(link)
        link.unlink(missing_ok=True)
        link.symlink_to(target)


def _remove_stand_ins(*paths: Path) -> None:
    """Removes the empty folders that a runtime has made in the place of missing files."""
    for path in paths:
        with suppress(OSError):
            path.rmdir()


def _is_limited(grants: Grants) -> bool:
    """Whether the container needs the limiter. A MIG instance is its own limit."""
    return not any(grant.mig for grant in grants)
