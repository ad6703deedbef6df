"""Which pods have taken room on a card that a neighbour has booked."""

from collections.abc import Mapping, Set

from gpuslice.core.model.cards import Card
from gpuslice.core.model.units import MIB

# The limiter lets a full container load a kernel, and that is no reason to end it.
SPARED_BYTES = 64 * MIB


def intruders(
    card: Card,
    booked: Mapping[str, int],
    listed: Mapping[str | None, int],
    suspects: Set[str],
    leaving: Set[str],
) -> dict[str, int]:
    """Those of the `suspects` that must go for every booking to be there, each with the bytes of
    others' bookings that it takes. They are taken from the largest excess down.

    `booked` and `listed` are bytes by pod, and None stands for strangers.
    """
    if card.total_mib is None:
        return {}
    needs = {
        pod: max(listed.get(pod, 0), booked.get(pod or "", 0)) for pod in listed.keys() | booked
    }
    room = (card.total_mib - card.reserved_mib) * MIB
    short = sum(size for pod, size in needs.items() if pod not in leaving) - room
    excess = {pod: listed.get(pod, 0) - booked.get(pod, 0) for pod in suspects - leaving}
    found = {}
    for pod in sorted(excess, key=lambda pod: (-excess[pod], pod)):
        if short > 0 and excess[pod] > SPARED_BYTES:
            found[pod] = min(short, excess[pod])
            short -= needs[pod]
    return found
