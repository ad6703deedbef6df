"""How many of a workflow's pods need room at once."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.units import parse_quantity
from gpuslice.dialects.pods import is_known
from gpuslice.dialects.stray import looks_like_request
from gpuslice.kube.objects import Pod


@dataclass(eq=False)
class Step:
    name: str
    pod: Pod
    is_daemon: bool = False  # it stays while later steps run

    @cached_property
    def asked(self) -> dict[tuple[int, str, str], Fraction | str]:
        """Its requests for accelerators and their options, by container, field and key."""
        pod, asked = self.pod, dict[tuple[int, str, str], Fraction | str]()
        for field in ("annotations", "labels"):
            items = getattr(pod.metadata, field).items()
            asked |= {(0, field, key): _amount(value) for key, value in items}
        for at, (container, _) in enumerate(pod.containers()):
            for field in ("limits", "requests"):
                items = getattr(container.resources, field).items()
                asked |= {(at, field, key): _amount(value) for key, value in items}
        asked = {place: value for place, value in asked.items() if _matters(place[2])}
        return asked | {(0, "claims", each.name): repr(each) for each in pod.spec.resource_claims}

    @cached_property
    def size(self) -> tuple[int, Fraction]:
        amounts = (each for each in self.asked.values() if isinstance(each, Fraction))
        return len(self.asked), sum(amounts, Fraction())

    def fits_in(self, other: "Step") -> bool:
        """Whether it could have the other's cards, once that has ended."""
        if self.is_daemon or other.is_daemon or not self.asked:
            return not self.asked
        own, theirs = self.pod.spec, other.pod.spec
        return (
            (own.node_selector, own.affinity) == (theirs.node_selector, theirs.affinity)
            and self.asked.keys() == other.asked.keys()
            and all(_is_within(value, other.asked[key]) for key, value in self.asked.items())
        )


Load = Counter[Step]


def _matters(key: str) -> bool:
    return is_known(key) or looks_like_request(key)


def _amount(value: str | float) -> Fraction | str:
    try:
        return parse_quantity(value)
    except InputError:
        return str(value)


def _is_within(value: Fraction | str, most: Fraction | str) -> bool:
    if isinstance(value, Fraction) and isinstance(most, Fraction) and value > 0:
        return value <= most
    return value == most


def in_turn(loads: Iterable[Load]) -> Load:
    """Pods whose room serves each of the loads, one after another."""
    loads = list(loads)
    needed: Load = Counter()
    spare: list[Load] = [Counter() for _ in loads]
    for step in _largest_first({step: None for load in loads for step in load}):
        lacks = [_take(own, step, load[step]) for own, load in zip(spare, loads, strict=True)]
        if most := max(lacks):
            needed[step] = most
            for own, lack in zip(spare, lacks, strict=True):
                own[step] = most - lack
    return needed


def _largest_first(steps: Iterable[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: step.size, reverse=True)


def _take(spare: Load, step: Step, count: int) -> int:
    """Returns how many found no room."""
    for other in reversed(spare) if count else ():
        if step.fits_in(other):
            taken = min(count, spare[other])
            spare[other], count = spare[other] - taken, count - taken
    return count


def of_graph(loads: Mapping[str, Load], needs: Mapping[str, set[str]]) -> Load:
    """Tasks may overlap unless one needs the other, so each line of them has room of its own."""
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise InputError(f"the task {error.args[1][0]} depends on itself") from error
    bits, before = {task: 1 << at for at, task in enumerate(order)}, dict.fromkeys(order, 0)
    for task in order:
        for each in needs[task]:
            before[task] |= before[each] | bits[each]
    asking = [task for task in order if any(step.asked for step in loads[task])]
    lines: list[list[str]] = []
    for task in asking or order:
        if line := next((each for each in lines if bits[each[-1]] & before[task]), None):
            line.append(task)
        else:
            lines.append([task])
    return sum((in_turn(loads[task] for task in line) for line in lines), Counter())


def at_most(load: Load, count: int | None) -> Load:
    """The largest pods, as many as may run at once. Each that fits in none of those stays too."""
    if not count or load.total() <= count:
        return load
    kept: Load = Counter()
    for step in _largest_first(load):
        room = count - kept.total()
        if room > 0 or not any(map(step.fits_in, kept)):
            kept[step] = min(load[step], max(1, room))
    return kept
