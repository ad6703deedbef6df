"""The order in which a gang fills nodes: as few as it can, then in as narrow a domain as it can."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

LabelsOf = Callable[[str], Mapping[str, str]]


def closest_first(
    seats: Mapping[str, int],
    members: int,
    taken: Collection[str],
    labels: Sequence[str],
    labels_of: LabelsOf,
) -> list[str]:
    """Every node with `seats`, starting with those that the gang has `taken` already.

    `labels` name the domains, the narrowest first.
    """
    first = sorted(name for name in taken if name in seats)
    members -= sum(seats[name] for name in first)
    others = [name for name in seats if name not in taken]
    domains = {name: [labels_of(name).get(label) for label in labels] for name in others}
    used = [{labels_of(name).get(label) for name in taken} - {None} for label in labels]
    sizes = [Counter[str | None]() for _ in labels]
    for name, of_node in domains.items():
        for level, domain in enumerate(of_node):
            sizes[level][domain] += seats[name] if domain is not None else 0
    levels = range(len(labels))

    def rank(name: str) -> tuple[object, ...]:
        of_node = domains[name]
        is_far = [of_node[level] not in used[level] for level in levels]
        # Widest first, so that one block is filled before the next, and rack by rack.
        place = [(-sizes[level][of_node[level]], of_node[level] or "") for level in levels[::-1]]
        return -min(seats[name], max(1, members)), is_far, place

    others.sort(key=rank if labels else lambda name: -min(seats[name], max(1, members)))
    best = _fewest(others, seats, members)
    for level in levels if best else ():
        pools: dict[str | None, list[str]] = defaultdict(list)
        for name in others:
            pools[domains[name][level]].append(name)
        serving = [
            (sizes[level][domain], found)
            for domain, pool in pools.items()
            if domain is not None and used[level] <= {domain}
            if len(found := _fewest(pool, seats, members)) == len(best)
        ]
        if serving:  # the tightest, which leaves the roomier ones for larger gangs
            best = min(serving, key=lambda each: each[0])[1]
            break
    chosen = set(best)
    return first + best + [name for name in others if name not in chosen]


def _fewest(ranked: Sequence[str], seats: Mapping[str, int], members: int) -> list[str]:
    """The first nodes, but for the last members the tightest one. Empty if they are not enough."""
    for at, name in enumerate(ranked if members > 0 else ()):
        if seats[name] >= members:
            enough = (each for each in ranked[at:] if seats[each] >= members)
            return [*ranked[:at], min(enough, key=seats.__getitem__)]
        members -= seats[name]
    return []
