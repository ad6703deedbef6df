"""The signs of a workload's work on a card: its limiter's count, and the driver's samples.

The samples alone would miss a light server beside a busy neighbour. The count alone would miss a
kernel that runs for hours, and the video engines.
"""

from collections.abc import Hashable, Set

from gpuslice.core.model.idleness import Signs
from gpuslice.hardware.driver.activity import CardActivity
from gpuslice.limiter.usage import Told


def signs_of_work(
    told: Told, card: CardActivity, pids: Set[int], used_bytes: int, life: Hashable = None
) -> Signs | None:
    """None if work could go unseen. `pids` must have the limiter, and `life` changes at a restart.

    A workload can write `told`, but that decides only its own signs.
    """
    is_too_new = told.refusals is None
    is_uncounted = not told.work and (pids or told.source or told.peak_bytes)
    if is_too_new or is_uncounted or (engines := card.engines_for(pids)) is None:
        return None
    return engines, (told.work, used_bytes, frozenset(pids), life)
