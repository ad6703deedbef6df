"""The `Dialect` type, and helpers that read a pod's fields and name any mistake in them."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpuslice.core.model import units
from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grant
from gpuslice.core.model.requests import PodRequest, Request, Role, model_words
from gpuslice.core.model.units import Quantity
from gpuslice.kube.objects import Container, Pod

Limits = Mapping[str, Quantity]
Given = Sequence[tuple[Grant, Card]]

# No card has a terabyte, so a larger size was written in the wrong unit.
MOST_MIB = 999_999


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    # `all` leaves it out, and only its limits tell its pods: others may name its scheduler too.
    is_opt_in: bool = False
    # It answers for every limit that starts with one of `prefixes`, and knows only `limits`.
    prefixes: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()
    asking_annotations: tuple[str, ...] = ()
    option_annotations: tuple[str, ...] = ()
    # Asking annotations that have a container's name in their key.
    container_annotations: re.Pattern[str] | None = None
    # What its system writes on pods, and other annotations of it that ask for nothing.
    records: re.Pattern[str] | None = None
    scheduler: str | None = None
    request: Callable[[Pod, Container, Role], Request | None]
    # Adds the options of an opt-in dialect, which concern only pods that ask in it.
    with_options: Callable[[PodRequest, Pod], PodRequest] = lambda request, _: request
    # The variables that its programs read, given the container's cards in order.
    environment: Callable[[Pod, Container, Given], dict[str, str]] = lambda *_: {}

    def asking_in(self, annotations: Mapping[str, str]) -> list[str]:
        found = [key for key in self.asking_annotations if key in annotations]
        if self.container_annotations:
            found += filter(self.container_annotations.fullmatch, annotations)
        return found


def number(
    limits: Limits,
    key: str,
    least: int = 0,
    most: int | None = None,
    parse: Callable[[Quantity], int] = units.whole_number,
) -> int | None:
    if key not in limits:
        return None
    try:
        value = parse(limits[key])
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    if value < least or (most is not None and value > most):
        allowed = "more than 0" if most is None else f"from {least} to {most}"
        raise InputError(f"{key} is {limits[key]}; it must be {allowed}")
    return value


def plain_size_mib(limits: Limits, key: str, unit_mib: int, unit: str) -> int:
    """The MiB in a limit that is a bare number of `unit`, or 0 if it is not given."""
    count = number(limits, key) or 0
    if count * unit_mib <= MOST_MIB:
        return count * unit_mib
    # The API server rewrites quantities, so the advice is built from the value.
    meant_mib = units.mib_up(count) if count >= units.MIB else count
    raise InputError(
        f"{key} is {limits[key]}, but it is a plain number of {unit}; for {meant_mib} MiB write "
        f"{-(-meant_mib // unit_mib)}"
    )


def names(annotations: Mapping[str, str], key: str) -> tuple[str, ...]:
    found = tuple(name.strip() for name in annotations.get(key, "").split(",") if name.strip())
    for name in found:
        if not model_words(name):
            raise InputError(f"{key}: {name!r} is not a name; list names with commas between them")
    return found


def hint(key: str, known: Iterable[str]) -> str:
    by_name = {each.rpartition("/")[2]: each for each in known}
    close = difflib.get_close_matches(key.rpartition("/")[2], by_name, n=1)
    if close:
        return f"; did you mean {by_name[close[0]]}?"
    return f"; it knows {', '.join(by_name.values())}"
