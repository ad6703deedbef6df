"""Bookings as locks on the driver's device node, which all who can reach a card have in common.

A state folder can be private to a service, cleaned up, or renamed by its owner. A lock can be
dropped only by its holder. Each booking of a card locks one byte, whose offset spells the booking
out, so a job that no folder shows still counts.
"""

import fcntl
import os
import secrets
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grant, Grants
from gpuslice.files.descriptors import opened, set_lock, write_locks
from gpuslice.hardware import sysfs

_NODES = ("nvidiactl", "dxg", "nvmap")  # a Linux driver's, WSL's and a Jetson's
_BITS = (8, 12, 15, 7, 21)  # of a Mark's fields
_END = (1 << sum(_BITS)) - 1
_WHOLE = 127


class Mark(NamedTuple):
    card: int
    user: int  # the low bits of the uid
    tag: int  # tells jobs apart
    compute: int
    memory_mib: int

    @classmethod
    def of(cls, grant: Grant, card: Card, uid: int, tag: int) -> Self:
        compute = _WHOLE if grant.whole else grant.compute
        return cls(card.device_number, user_bits(uid), tag, compute, grant.memory_mib or 0)

    @classmethod
    def at(cls, offset: int) -> Self:
        fields = []
        for bits in reversed(_BITS):
            offset, field = divmod(offset, 1 << bits)
            fields.append(field)
        return cls(*reversed(fields))

    @property
    def offset(self) -> int:
        offset = 0
        for field, bits in zip(self, _BITS, strict=True):
            offset = offset << bits | min(field, (1 << bits) - 1)
        return offset

    def grant(self, card: Card) -> Grant:
        whole = self.compute == _WHOLE
        return Grant(
            container="job",
            uuid=card.uuid,
            index=card.index,
            memory_mib=self.memory_mib or None,
            compute=0 if whole else self.compute,
            whole=whole,
        )


def user_bits(uid: int) -> int:
    return uid % (1 << _BITS[1])


def marks_of(grants: Grants, cards: Iterable[Card], uid: int, tag: int) -> set[Mark]:
    by_uuid = {card.uuid: card for card in cards}
    return {Mark.of(g, by_uuid[g.uuid], uid, tag) for g in grants if g.uuid in by_uuid}


class Device:
    """The node that carries the marks. Where there is none, nothing is marked."""

    @property
    def path(self) -> Path | None:
        """Looked for each time, since after a boot the driver's first user makes the nodes."""
        nodes = (sysfs.dev_root() / name for name in _NODES)
        return next((path for path in nodes if os.access(path, os.R_OK | os.W_OK)), None)

    def why_private(self) -> str | None:
        """Why other processes on these cards might not see our marks, if that is so."""
        if self.path is None:
            return f"{sysfs.dev_root() / _NODES[0]} cannot be opened"
        status = self.path.stat()
        number = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        of_host = any(each.split()[2] == number and " - devtmpfs " in each for each in mounts)
        if stat.S_ISCHR(status.st_mode) and not of_host:
            return f"{self.path} is this container's own copy"
        return None

    def marks(self) -> set[Mark]:
        if self.path is None:
            return set()
        with opened(self.path, os.O_RDONLY) as descriptor:
            return _others(descriptor)

    def mark(
        self, grants: Grants, cards: Collection[Card], seen: Collection[Mark]
    ) -> tuple[int, list[int]] | None:
        """Marks a booking, and returns its tag and the descriptor that holds it, if any.

        None if one of its cards has got a mark that is not among `seen`. Each side marks before it
        looks, so of two that book at once in different folders, at least one gives way.
        """
        tag = secrets.randbits(_BITS[2])
        if self.path is None:
            return tag, []
        own = marks_of(grants, cards, os.geteuid(), tag)
        descriptor = os.open(self.path, os.O_RDWR)
        try:
            for mark in own:
                set_lock(descriptor, fcntl.F_WRLCK, mark.offset, 1)
            new = _others(descriptor).difference(seen)
            if not {mark.card for mark in new} & {mark.card for mark in own}:
                return tag, [descriptor]
        except BlockingIOError:
            pass
        except OSError as error:
            os.close(descriptor)
            raise InputError(f"{self.path} cannot be locked: {error.strerror}") from error
        os.close(descriptor)
        return None


def next_tag(tag: int) -> int:
    return (tag + 1) % (1 << _BITS[2])


def add(descriptors: Iterable[int], own: set[Mark], seen: Collection[Mark]) -> bool:
    """Adds marks beside a job's others, unless their cards have got one that is not `seen`."""
    for descriptor in descriptors:
        with suppress(BlockingIOError):
            for mark in own:
                set_lock(descriptor, fcntl.F_WRLCK, mark.offset, 1)
            new = _others(descriptor).difference(seen)
            if not {mark.card for mark in new} & {mark.card for mark in own}:
                continue
        drop([descriptor], own)
        return False
    return True


def drop(descriptors: Iterable[int], own: Iterable[Mark]) -> None:
    for descriptor, mark in product(descriptors, own):
        set_lock(descriptor, fcntl.F_UNLCK, mark.offset, 1)


def withdraw(descriptor: int) -> None:
    """Drops the marks, though the job's survivors have copies of the descriptor."""
    set_lock(descriptor, fcntl.F_UNLCK, 0, 0)


def _others(descriptor: int) -> set[Mark]:
    return {Mark.at(at) for at, length, _ in write_locks(descriptor, _END) if length == 1}
