"""From a sight to the overview."""

import asyncio

from gpuslice.offline.cluster import some
from gpuslice.views.overview.cards import card_views
from gpuslice.views.overview.report import Overview
from gpuslice.views.overview.snapshot import Sight
from gpuslice.views.overview.sources import Source
from gpuslice.views.overview.waiting import waiting_views


class Viewer:
    """Works the overview out off the event loop, and not again while the sight is the same."""

    def __init__(self, source: Source, patience_seconds: int) -> None:
        self._source = source
        self._patience = patience_seconds
        self._last: tuple[Sight, Overview] | None = None

    async def view(self) -> Overview:
        """Raises InputError. Call it once at a time."""
        sight = await self._source.look()
        if self._last is None or self._last[0] is not sight:
            self._last = sight, await asyncio.to_thread(overview_of, sight, self._patience)
        return self._last[1]


def overview_of(sight: Sight, patience_seconds: int) -> Overview:
    doubts = _doubts(sight)
    unmeasured = ["Pods that another system placed are booked here, but not measured."]
    return Overview(
        source=sight.source,
        at=sight.at.isoformat(timespec="seconds") if sight.at else None,
        cards=card_views(sight, patience_seconds),
        waiting=waiting_views(sight),
        out_of_date=sight.out_of_date,
        in_doubt=bool(doubts),
        notes=sight.notes + doubts + (unmeasured if sight.cluster.holdings else []),
    )


def _doubts(sight: Sight) -> list[str]:
    cluster, notes = sight.cluster, []
    unplaced = [
        booking.owner
        for key, booking in cluster.bookings.items()
        if booking.cards_unknown or (key in cluster.holdings and cluster.holdings[key].doubt)
    ]
    if unplaced:
        notes.append(
            f"The cards of {some(unplaced, 'pod')} are not known; `gpuslice audit` says why."
        )
    if names := [name for name, record in cluster.records.items() if record.doubt]:
        notes.append(f"On {some(names)}, something is not known; `gpuslice audit` says what.")
    return notes
