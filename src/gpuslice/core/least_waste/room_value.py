"""What room is worth to the pods that are likely to come. docs/packing.md has the reasoning.

A table for cards has a row for each kind, and a column for each step of room from none to all.
"""

from dataclasses import dataclass

import numpy as np

from gpuslice.core.index.card_types import Floats, Ints
from gpuslice.core.index.room_index import STEPS
from gpuslice.core.least_waste.recent_requests import Demand

RATIO_STEPS = 256

# A hole is worth half of what it gets after a wait of so many pods for each card of the cluster.
_PATIENCE = 0.25
_LEAST_CARDS = 50
# A size hardly counts once there are this many rival holes for each card's worth of its requests.
_RIVALS = 0.3
_MOST_SIZES = 48
_COARSE_STEP = 10
_MOST_ROWS = 64
_LEAST_STEPS = 4
_NEVER = STEPS + 1
_ROOMS = np.arange(STEPS + 1)


def sizes_in_steps(demand: Demand, sizes: Floats) -> Ints:
    """Each request's size on each kind of card, in steps. It is rounded down like room, so that an
    exact fit is seen as one, unless there are too many different sizes."""
    steps = np.clip(demand.need_mib * STEPS / sizes, _LEAST_STEPS, _NEVER).astype(np.intp)
    for on_kind in steps.T:
        # np.unique would import numpy.ma, in the middle of the first placement.
        if np.count_nonzero(np.bincount(on_kind)) > _MOST_SIZES:
            on_kind[:] = np.minimum(-(-on_kind // _COARSE_STEP) * _COARSE_STEP, _NEVER)
    return steps


def fillable(demand: Demand, steps: Ints, sizes: Floats, cards: Floats, holes: Floats) -> Floats:
    """The MiB of each hole that future requests will probably fill."""
    table = np.empty(holes.shape)
    known: dict[tuple[float, bytes], Floats] = {}
    for kind, size in enumerate(sizes):
        times = np.bincount(steps[:, kind], demand.times, _NEVER + 1)[:_NEVER].astype(float)
        if (key := (size, times.tobytes())) not in known:
            alike = sizes == size
            known[key] = _fillable_part(
                times,
                cards[alike].sum(),
                holes[alike].sum(axis=0),
                1 / (_PATIENCE * (cards.sum() + _LEAST_CARDS)),
            )
        table[kind] = size * known[key]
    return table


def _fillable_part(times: Floats, cards: float, holes: Floats, haste: float) -> Floats:
    """The part of a card that each size of hole will probably get filled. A hole is offered
    requests one by one, and takes those that beat waiting for a better."""
    (sizes,) = times.nonzero()
    if not len(sizes):
        return np.zeros(STEPS + 1)
    chance = times[sizes] / times.sum()
    rivals = np.append(holes[:STEPS][::-1].cumsum()[::-1], 0)[sizes]
    chance /= 1 + (rivals / (_RIVALS * cards * chance.cumsum() + 1)) ** 3

    part = np.zeros(STEPS + 1)
    for start in range(sizes[0], STEPS + 1, sizes[0]):  # none of these depends on another
        left = _ROOMS[start : start + sizes[0], None] - sizes
        gains = np.where(left >= 0, sizes / STEPS + part[np.maximum(left, 0)], 0)
        order = np.argsort(-gains, axis=1)
        gains, chances = np.take_along_axis(gains, order, axis=1), chance[order]
        expected = (gains * chances).cumsum(axis=1) / (haste + chances.cumsum(axis=1))
        part[start : start + sizes[0]] = expected.max(axis=1)
    part[STEPS] = 1
    return part


def scarcity(demand: Demand, steps: Ints, sizes: Floats, holes: Floats, useful: float) -> Floats:
    """A premium in MiB on holes that serve requests which can use little of the cluster's room."""
    rows, row_of = np.unique(steps, axis=0, return_inverse=True)
    shares = np.bincount(row_of.ravel(), demand.share)
    if len(rows) > _MOST_ROWS:  # each of these stands for an equal part of the demand
        rows = rows[np.searchsorted(shares.cumsum(), (np.arange(_MOST_ROWS) + 0.5) / _MOST_ROWS)]
        shares = np.full(_MOST_ROWS, 1 / _MOST_ROWS)
    taken = _ROOMS // rows[:, :, None] * (rows * sizes / STEPS)[:, :, None]
    supply = (taken * holes).sum(axis=(1, 2)) + sizes.mean()
    pressure = np.clip(shares * (useful / supply - 1), 0, 1)
    return np.einsum("r,rks->ks", pressure, taken)  # type: ignore[no-any-return]


def kind_prices(demand: Demand, useful: Floats, typical_mib: float) -> Floats:
    """A premium on each MiB of the kinds that some requests depend on, given their useful room."""
    serves = np.isfinite(demand.need_mib)
    supply = serves @ useful + typical_mib
    pressure = (demand.share * np.maximum(useful.sum() / supply - 1, 0)) @ serves
    return np.minimum(pressure, 2)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Stranding:
    """The part of some card memory that would go unused for lack of another resource."""

    steps_per_ratio: float  # a ratio is that resource for each MiB
    lost: Floats

    def of(self, free: Floats, mib: Floats) -> Floats:
        at = np.minimum(free * self.steps_per_ratio / (mib + 1e-6), RATIO_STEPS)
        return self.lost.take(at.astype(np.intp))

    def of_one(self, free: float, mib: float) -> float:
        at = min(free * self.steps_per_ratio / (mib + 1e-6), RATIO_STEPS)
        return self.lost.item(int(at))


def stranding(demand: Demand, amounts: Floats, weight: float) -> Stranding:
    """The `Stranding` by one resource: the mean over requests, were memory filled with each."""
    ratios, share = amounts / demand.mib, demand.share
    if not (mean := float(ratios @ share)):
        return Stranding(0, np.zeros(RATIO_STEPS + 1))
    scale = RATIO_STEPS / (4 * mean)
    wanted = ratios * scale
    last = np.minimum(wanted + 0.5, RATIO_STEPS).astype(np.intp)  # the first step that is enough

    def over_larger(weights: Floats) -> Floats:
        return np.append(np.bincount(last, weights, RATIO_STEPS + 1)[:0:-1].cumsum()[::-1], 0)

    had = np.arange(RATIO_STEPS + 1) + 0.5
    lost = over_larger(share) - had * over_larger(share / np.maximum(wanted, 0.5))
    return Stranding(scale, weight * lost)
