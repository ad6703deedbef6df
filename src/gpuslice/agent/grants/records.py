"""What the agent has decided for each pod, kept on disk so that a restart changes nothing."""

import logging
import shutil
from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from gpuslice.agent.grants.neighbours import Neighbours
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.grants import Grants
from gpuslice.core.model.sizes import size_of, sized, why_fixed
from gpuslice.files import bounded_file, stored
from gpuslice.kube.annotations import Assignment, Resized

log = logging.getLogger(__name__)

# By a ResourceClaim's name and each of its requests: the container whose grants that hands over.
Carriers = dict[str, dict[str, str]]


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    VERSION: ClassVar[int] = 1
    uid: str
    pod: str
    grants: Grants
    # The cards are chosen but have no room yet, so no container may start.
    waiting: bool = False
    # The slots kubelet gave each container that we have answered for. Its cards are then fixed.
    slots: dict[str, frozenset[str]] = {}
    # Rebuilt from the pod: we may have answered for containers that `slots` does not show.
    recovered: bool = False
    claims: Carriers = {}
    # The UIDs of the pods that share those claims, until their processes have ended.
    sharers: tuple[str, ...] = ()
    # Its claim is the webhook's, which no other pod shares.
    delivery: bool = False
    # The claims that kubelet has unprepared. They end with the record's own pod.
    unprepared: frozenset[str] = frozenset()
    resized: Resized | None = None
    # Of the limits file that its container follows: 0 until that is made, and None if the container
    # may have another file, or a limiter that reads it only once.
    limits_inode: int | None = None

    @property
    def namespace(self) -> str:
        return self.pod.partition("/")[0]

    def booking(self, node: str) -> Booking:
        return Booking(owner=self.pod, node=node, grants=self.grants, waiting=self.waiting)

    def assignment(self) -> Assignment:
        return Assignment(
            uid=self.uid,
            grants=self.grants,
            waiting=self.waiting,
            resized=self.resized,
            fixed=self.limits_inode is None and self.is_one_share,
        )

    @property
    def is_one_share(self) -> bool:
        """Whether it is of the kind that can be resized."""
        return (self.delivery or not self.claims) and not why_fixed(self.grants)

    @property
    def is_being_cut(self) -> bool:
        resized = self.resized
        return bool(resized and self.limits_inode and resized.limit != size_of(self.grants))

    def limits_of(self, container: str) -> Grants:
        """What the container is held to, which is less than its grants during a cut."""
        grants = self.grants_of(container)
        return sized(grants, self.resized.limit) if self.resized else grants

    def grants_of(self, container: str) -> Grants:
        return tuple(grant for grant in self.grants if grant.container == container)

    def containers(self) -> list[str]:
        return list(dict.fromkeys(grant.container for grant in self.grants))


@dataclass(frozen=True)
class LimiterFiles:
    limits: Path
    usage: Path
    readings: Path


@lru_cache(maxsize=1024)
def _limiter_files(pods: Path, uid: str, container: str) -> LimiterFiles:
    """A container's paths, cached: making a path takes the meter longer than reading its file."""
    kinds = ("limits", "usage", "readings")
    return LimiterFiles(*(pods / uid / f"{container}.{kind}" for kind in kinds))


class RecordStore:
    def __init__(self, state_dir: Path) -> None:
        self.folder = state_dir / "pods"
        self.neighbours = Neighbours(state_dir)

    def folder_of(self, uid: str) -> Path:
        return self.folder / uid

    def files(self, uid: str, container: str) -> LimiterFiles:
        return _limiter_files(self.folder, uid, container)

    def load(self) -> list[Record]:
        records = []
        for path in sorted(self.folder.glob("*/record.json")):
            try:
                records.append(stored.decode(path.read_bytes(), Record, str(path)))
            except stored.NewerFormat:
                raise
            except stored.UnreadableRecord as error:
                log.warning("%s; its pod's annotation is used in its place", error)
        return records

    def save(self, record: Record) -> None:
        # Private, because the usage files below must be writable by any user in a container.
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self.folder_of(record.uid)
        folder.mkdir(exist_ok=True)
        stored.write_atomically(folder / "record.json", stored.encode(record).encode())

    def remove(self, uid: str) -> None:
        for path in self.folder_of(uid).glob("*.usage"):
            bounded_file.release(path)
        self.neighbours.leave(uid)
        shutil.rmtree(self.folder_of(uid), ignore_errors=True)

    def remove_others(self, uids: Container[str]) -> None:
        """Removes all other pods' folders, such as the mounted usage files that a wipe leaves."""
        for folder in self.folder.glob("*"):
            if folder.name not in uids:
                self.remove(folder.name)
