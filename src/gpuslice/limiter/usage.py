"""Reading a usage file, which native/limiter/files/usage_file.h lays out.

The workload can write anything to it, cut it short and lock it. So it is never mapped or waited
for, and what it says is bounded before use.
"""

import enum
import os
import struct
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpuslice.core.model.grants import Grants
from gpuslice.core.model.requests import MOST_CARDS
from gpuslice.core.model.units import MIB
from gpuslice.files.descriptors import UNTRUSTED, WORD, opened, read_word, write_locks
from gpuslice.files.folders import ensure_file
from gpuslice.files.stored import too_new
from gpuslice.files.warnings import warn_once

FIRST_DRIVER_WITH_CGROUP_LIMITS = 615
MOST_BYTES = 2 * MIB  # usage_file.h asserts that it fits

_READ = os.O_RDONLY | UNTRUSTED
_SLOTS = 1024
_HEAD = struct.Struct("Q184xQ")  # version and work
_ENDED_AT = (2 + MOST_CARDS) * WORD.size
_COUNTS_AT, _COUNTS_SIZE = 256, 2 * MOST_CARDS * WORD.size
_CARDS_AT, _CARD_SIZE = _COUNTS_AT + _SLOTS * _COUNTS_SIZE, 192
_SHARED_CARD = struct.Struct("Q32xQQ")  # source, peak and refusals
_TABS_AT, _TAB_SIZE = _CARDS_AT + MOST_CARDS * _CARD_SIZE, 64
_MOST_REFUSALS = 1 << 48


class Source(enum.StrEnum):
    """Where a workload's limiter gets its usage from, best first."""

    CGROUP = "cgroup"
    PROCESS_LIST = "process-list"
    AGENT = "agent"
    ESTIMATE = "estimate"


_SOURCES = dict(enumerate(Source, 1))


class Told(Struct, frozen=True):
    """What a workload says of one card."""

    managed_bytes: int = 0
    source: Source | None = None  # None until it has used the card
    holds_memory: bool = False
    peak_bytes: int = 0
    refusals: int | None = 0  # None from a limiter that is too new
    work: int = 0  # it changes with each launch or copy on any card, and is 0 if none are counted


def ensure_usage(usage_path: Path, mode: int) -> None:
    """With all its blocks, or a disk that fills later would kill the workload by SIGBUS."""
    ensure_file(usage_path, mode)
    with opened(usage_path, os.O_RDWR | UNTRUSTED) as descriptor:
        try:
            os.posix_fallocate(descriptor, 0, MOST_BYTES)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(usage_path)) from error


def cuda_processes(usage_path: Path) -> set[int]:
    """The live processes that have a slot in a usage file. 0 stands for any we cannot see."""
    with suppress(OSError), opened(usage_path, _READ) as descriptor:
        return set(_live_slots(descriptor).values())
    return set()


def set_ended(usage_path: Path, ended: bool) -> None:
    """While this is set, the limiter lets no further process on the cards."""
    with suppress(OSError), opened(usage_path, os.O_WRONLY | UNTRUSTED) as descriptor:
        os.pwrite(descriptor, WORD.pack(ended), _ENDED_AT)


def read_usage(usage_path: Path, grants: Grants) -> dict[str, Told]:
    """What a usage file says of each card, by UUID. `grants` are in the limits file's order."""
    with suppress(OSError), opened(usage_path, _READ) as descriptor:
        version, work = _HEAD.unpack(os.pread(descriptor, _HEAD.size, 0).ljust(_HEAD.size, b"\0"))
        if version > 1:
            warn_once(str(too_new(usage_path, version, 1)))
            return dict.fromkeys((grant.uuid for grant in grants), Told(refusals=None))
        if version:
            slots = list(_live_slots(descriptor))
            return {
                grant.uuid: _told(descriptor, slots, card, (grant.memory_mib or 0) * MIB, work)
                for card, grant in enumerate(grants)
            }
    return dict.fromkeys((grant.uuid for grant in grants), Told())


def most_held(usage_path: Path, card: int) -> tuple[int, int]:
    """The bytes that a workload counts on the card at this position, with the allocations that are
    under way, and the managed bytes among them. Raises OSError, or InputError if it cannot tell."""
    with opened(usage_path, _READ) as descriptor:
        if (version := read_word(descriptor, 0)) > 1:
            raise too_new(usage_path, version, 1)
        device = managed = 0
        for slot in _live_slots(descriptor):
            at = _COUNTS_AT + card * WORD.size + slot * _COUNTS_SIZE
            tab = _TABS_AT + (card * _SLOTS + slot) * _TAB_SIZE
            # With the correction, in the limiter's own 64-bit arithmetic.
            corrected = (read_word(descriptor, at) + read_word(descriptor, tab + WORD.size)) % 2**64
            device += corrected if corrected < 2**63 else 0
            managed += read_word(descriptor, at + MOST_CARDS * WORD.size)
        return device + managed, managed


def _told(descriptor: int, slots: list[int], card: int, limit: int, work: int) -> Told:
    device_ats = [_COUNTS_AT + card * WORD.size + slot * _COUNTS_SIZE for slot in slots]
    managed = sum(read_word(descriptor, at + MOST_CARDS * WORD.size) for at in device_ats)
    shared = os.pread(descriptor, _SHARED_CARD.size, _CARDS_AT + card * _CARD_SIZE)
    code, peak, refusals = _SHARED_CARD.unpack(shared.ljust(_SHARED_CARD.size, b"\0"))
    source = _SOURCES.get(code)
    holds_memory = any(read_word(descriptor, at) for at in device_ats)
    return Told(
        managed_bytes=min(managed, limit),
        source=source,
        holds_memory=holds_memory,
        peak_bytes=min(peak, limit),
        refusals=min(refusals, _MOST_REFUSALS),
        work=work,
    )


def _live_slots(descriptor: int) -> dict[int, int]:
    """The pid that holds each locked slot."""
    return {slot: max(pid, 0) for slot, _, pid in write_locks(descriptor, _SLOTS)}
