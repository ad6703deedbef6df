"""What containers and pods ask for, whichever way it was written."""

import enum
import re
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache

from msgspec import Struct

from gpuslice.core.model.cards import Card
from gpuslice.core.model.mig import Instance
from gpuslice.core.model.quotas import Allowance
from gpuslice.core.model.selectors import Agreement, Selector
from gpuslice.core.model.units import counted

MOST_CARDS = 16
SMALL_SHARE_MIB = 512
ANY_SIZE_MIB = 1  # for a MIG instance whose size is left to selectors


class Role(enum.Enum):
    """When a container runs, which decides what it shares room with."""

    APP = "app"
    SIDECAR = "sidecar"
    INIT = "init"
    GROWTH = "growth"  # more for a container that is on the card already, so no further tenant


class Numa(enum.Enum):
    PREFER = "prefer"
    STRICT = "strict"
    NONE = "none"


class Request(Struct, frozen=True, kw_only=True):
    """What one container asks for. Memory and compute are for each of its cards."""

    container: str
    role: Role = Role.APP
    cards: int = 1
    memory_mib: int | None = None
    memory_percent: int | Fraction | None = None
    compute: int = 0
    # A share that still keeps everyone else off its cards.
    exclusive: bool = False
    # The size was written against a card's total, so more than is bookable means all of it.
    up_to_total: bool = False
    # The pod's requests that have this set go on one card.
    together: bool = False
    # It takes MIG instances in the place of cards, and several of them may be on one card.
    mig: bool = False
    profile: str | None = None
    # Selectors may rule out the smallest profile that is large enough, so any of them may be made.
    any_profile: bool = False

    @property
    def whole(self) -> bool:
        return self.memory_mib is None and self.memory_percent is None

    def describe(self) -> str:
        if self.profile is not None:
            return f"{counted(self.cards, 'MIG instance')} of the profile {self.profile}"
        if self.any_profile and self.memory_mib == ANY_SIZE_MIB:
            compute = f" with {self.compute}% compute" if self.compute else ""
            return counted(self.cards, "MIG instance") + compute
        if self.whole and self.mig:
            return f"{counted(self.cards, 'MIG instance')} the size of a whole card"
        if self.whole:
            return counted(self.cards, "whole card")
        share = (
            f"{float(self.memory_percent or 0):g}% of the memory"
            if self.memory_mib is None
            else f"{self.memory_mib} MiB"
        )
        if self.compute:
            share += f" and {self.compute}% compute"
        if self.mig:
            return f"{counted(self.cards, 'MIG instance')} with {share}"
        where = "one card" if self.cards == 1 else f"each of {self.cards} cards"
        return f"{share} on {where}" + (", with no other tenant" if self.exclusive else "")

    def warnings(self) -> list[str]:
        if self.mig or self.memory_mib is None or self.memory_mib >= SMALL_SHARE_MIB:
            return []
        return [f"{self.memory_mib} MiB is very little: a CUDA context alone takes about 400 MiB"]


class CardFilter(Struct, frozen=True, kw_only=True, cache_hash=True):
    """Which cards a pod accepts. Empty lists accept every card."""

    models: tuple[str, ...] = ()
    exclude_models: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()
    exclude_uuids: tuple[str, ...] = ()
    # Unlike `models`, these match any part of a name.
    model_parts: tuple[str, ...] = ()
    exclude_model_parts: tuple[str, ...] = ()
    only_unused: bool = False
    # From claims. Each selector is after the container whose request it is for.
    selectors: tuple[tuple[str, Selector], ...] = ()
    alike: tuple[Agreement, ...] = ()

    def accepts_model(self, card: Card) -> bool:
        if self.model_parts and not _has_part(card.model, self.model_parts):
            return False
        if self.exclude_model_parts and _has_part(card.model, self.exclude_model_parts):
            return False
        if self.models and not any(_names_model(name, card.model) for name in self.models):
            return False
        excluded = self.exclude_models
        return not (excluded and any(_names_model(name, card.model) for name in excluded))

    @property
    def names_cards(self) -> bool:
        """Whether it may tell apart two cards of one kind."""
        if self.selectors and any(each.names_cards for _, each in self.selectors):
            return True
        return bool(self.uuids or self.exclude_uuids or self.alike)

    def selector_for(self, container: str) -> Selector | None:
        return next((each for name, each in self.selectors if name == container), None)

    def selects(self, container: str, card: Card, instance: Instance | None) -> bool:
        if any(container in each.containers and each.value(card) is None for each in self.alike):
            return False
        selector = self.selector_for(container)
        return selector is None or selector.accepts(card, instance)

    def may_select(self, container: str, kind: Card, instance: Instance | None = None) -> bool:
        """Whether `selects` could hold for some card of this kind."""
        selector = self.selector_for(container)
        return selector is None or selector.names_cards or selector.accepts(kind, instance)

    def agree(self, given: Iterable[tuple[str, Card]]) -> bool:
        """Whether these containers' cards are as alike as they must be."""
        values = {
            (each, each.value(card))
            for container, card in given
            for each in self.alike
            if container in each.containers
        }
        return len(values) == len({each for each, _ in values})

    def accepts_uuid(self, card: Card) -> bool:
        if not (self.uuids or self.exclude_uuids):
            return True
        uuid = card.uuid.lower()
        if self.uuids and uuid not in map(str.lower, self.uuids):
            return False
        return uuid not in map(str.lower, self.exclude_uuids)


def model_words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


def _has_part(model: str, parts: tuple[str, ...]) -> bool:
    """Whether the model has any of `parts`, with the maker put first, as in `NVIDIA-Tesla T4`."""
    name = f"nvidia-{model}".lower()
    return any(part.lower() in name for part in parts)


@lru_cache(maxsize=4096)
def _names_model(name: str, model: str) -> bool:
    """Whether `model` has each word of `name`: A10 is not A100, `A100 80GB` is A100-SXM4-80GB."""
    return set(model_words(name)) <= set(model_words(model))


class CpuWish(Struct, frozen=True):
    """A container to which the static CPU manager would give CPUs of its own."""

    count: int
    role: Role
    has_cards: bool


def peak_cpus(wishes: Iterable[CpuWish]) -> int:
    running = most = 0
    for wish in wishes:
        most = max(most, running + wish.count)
        running += 0 if wish.role is Role.INIT else wish.count
    return most


class PodRequest(Struct, frozen=True, kw_only=True):
    """Requests that must all be met on one node, in the order their containers start."""

    requests: tuple[Request, ...] = ()
    filter: CardFilter = CardFilter()
    numa: Numa = Numa.PREFER
    policy: str | None = None
    card_policy: str | None = None  # chooses a node's cards in the place of `policy`
    allowances: tuple[Allowance, ...] = ()
    cpu_milli: int = 0
    host_memory_mib: int = 0
    cpu_wishes: tuple[CpuWish, ...] = ()
