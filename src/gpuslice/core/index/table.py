"""The index's buckets as numpy arrays, laid out for quick writing, filtering and reading.

A bucket is written, and later read, in one piece, so its numbers lie together. Those that requests
filter by are kept a second time, each in one small run.
"""

import struct
from typing import Any

import numpy as np
from msgspec import Struct

from gpuslice.core.index.card_types import Floats, Ints, Needs

# A bucket's fields. A hole is a card's kind and room as one number.
ROOM, COMPUTE, FRESH, KIND, SIZE, HOLE = range(6)
CPU, MEMORY, WHOLES, NODE_ROOM, NODE_SIZE, LAYOUT, USEFUL, PENALTY, FIRST = range(6, 15)
# A bit for each of the node's first cards that the bucket stands for; in MIG mode, the card's sort.
WHICH = 15
MASK_BITS = 32
MASK = (1 << MASK_BITS) - 1
# Values of FRESH. An unused card cannot be given whole while others use much of its memory.
USED, UNUSED, WHOLE = range(3)

_FIELDS = WHICH + 1
_BUCKET = struct.Struct(f"{_FIELDS}d")


class Ask(Struct, frozen=True):
    """What the table is asked for: a pod's CPU and host memory, and one of its requests."""

    cpu_milli: int
    host_memory_mib: int
    needs: Needs | None = None
    cards: int = 0
    compute: int = 0
    fresh: int = USED


class BucketTable:
    def __init__(self) -> None:
        self.rows: Floats = np.zeros((0, _FIELDS))
        # Rounding both sides of a comparison may let a bucket through, and never keeps one out.
        self._amounts = np.zeros((3, 0), np.float32)
        self._end = 0
        self._vacant: list[int] = []
        self._grow()

    def add(self, *fields: float) -> int:
        if self._vacant:
            bucket = self._vacant.pop()
        else:
            bucket, self._end = self._end, self._end + 1
            if bucket == len(self.rows):
                self._grow()
        _BUCKET.pack_into(self._bytes, bucket * _BUCKET.size, *fields)
        self._cpu[bucket], self._memory[bucket] = fields[CPU], fields[MEMORY]
        self._room[bucket] = fields[ROOM]
        return bucket

    def remove(self, buckets: list[int]) -> None:
        self._vacant += buckets
        for bucket in buckets:
            self._cpu[bucket] = -1

    def matching(self, ask: Ask) -> tuple[Ints, Floats]:
        """The buckets that may serve `ask`, and their fields, with a row for each field."""
        cpu, memory, room = self._amounts[:, : self._end]
        found = cpu >= float(ask.cpu_milli)
        if ask.host_memory_mib:
            found &= memory >= float(ask.host_memory_mib)
        if (needs := ask.needs) is not None:
            found &= room >= needs.least
        buckets = found.nonzero()[0]
        fields = self.rows.take(buckets, axis=0).T
        if needs is None or not (ask.fresh or ask.compute or needs.same_for_all is None):
            return buckets, fields

        found = fields[FRESH] >= ask.fresh
        if needs.same_for_all is None:
            found &= fields[ROOM] >= needs.mib.take(fields[KIND].astype(np.intp))
        if ask.compute:
            found &= fields[COMPUTE] >= ask.compute
        if ask.fresh == WHOLE and ask.cards > 1:
            found &= fields[WHOLES] >= ask.cards
        kept = found.nonzero()[0]
        return buckets.take(kept), fields.T.take(kept, axis=0).T

    def _grow(self) -> None:
        more = max(64, len(self.rows))
        self.rows = np.pad(self.rows, ((0, more), (0, 0)))
        self._amounts = np.pad(self._amounts, ((0, 0), (0, more)))
        # Writing one number through these costs a third of what it does through numpy.
        self._bytes = self.rows.data
        views: list[Any] = [each.data for each in self._amounts]
        self._cpu, self._memory, self._room = views
