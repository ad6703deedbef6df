"""A claim's selectors and constraints, as placement asks them about cards."""

import re
from collections.abc import Hashable
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.core.model.cards import Card
from gpuslice.core.model.mig import Instance
from gpuslice.core.model.requests import CardFilter
from gpuslice.dialects.dra import cel
from gpuslice.dialects.dra.devices import PCIE_ROOT, device_of
from gpuslice.kube.annotations import Claimed
from gpuslice.kube.claims import DRIVER, NVIDIA_DRIVER, Device

Expressions = tuple[tuple[str, str], ...]  # each after the driver that it expects

_OF_ONE_CARD = re.compile(r"uuid|parentUUID|pcieRoot|resource\.kubernetes\.io")
_OF_INSTANCES = re.compile(r"""\bprofile\b|\bparentUUID\b|["']mig["']""")
_GUARDED = re.compile(r"\btype\b|!\s*has\(|\.\?")
_PROFILE = re.compile(r"""\.profile\s*==\s*["']([1-9]g\.[0-9]{1,4}gb[-+.a-z]{0,12})["']""")
_ANY_INSTANCE = Instance(profile="", memory_mib=0, compute=0, start=0, size=0)


class Selected(Struct, frozen=True, cache_hash=True):
    """The selectors of one request and of its class, which must all hold."""

    expressions: Expressions
    names_cards: bool

    def accepts(self, card: Card, instance: Instance | None) -> bool:
        return self._verdict(card, instance) is True

    def error(self, card: Card, instance: Instance | None) -> str:
        verdict = self._verdict(card, instance)
        return verdict if isinstance(verdict, str) else ""

    def _verdict(self, card: Card, instance: Instance | None) -> bool | str:
        # The index judges one idle card for all of its kind, so no more than that may show.
        own = (card.uuid, card.pcie_root) if self.names_cards else ("", "")
        if instance is not None:
            devices = instance.devices[:1] if self.names_cards else ()
            instance = replace(instance, start=0, devices=devices, unusable=False)
        return _verdict(self.expressions, card.traits, own, instance)


class Alike(Struct, frozen=True):
    attribute: str
    containers: tuple[str, ...]

    def value(self, card: Card) -> Hashable:
        return _value(self.attribute, card.traits, (card.uuid, card.pcie_root), card.mig)


def with_selectors(accepted: CardFilter, claimed: Claimed) -> CardFilter:
    by_container: dict[str, Expressions] = {}
    for container, driver, expression in claimed.selectors:
        by_container[container] = (*by_container.get(container, ()), (driver, expression))
    selectors = tuple(
        (container, Selected(each, any(_OF_ONE_CARD.search(text) for _, text in each)))
        for container, each in by_container.items()
    )
    alike = tuple(Alike(*each) for each in claimed.alike)
    return replace(accepted, selectors=selectors, alike=alike)


@lru_cache(maxsize=1024)
def wants_mig(expressions: Expressions) -> bool:
    """Whether only MIG instances could match. If cards could too, the request is for cards.

    It is tried on a device of which only the type is known. CEL's `&&` is false if either side is,
    even where the other has failed.
    """
    text = " ".join(expression for _, expression in expressions)
    on_card = [_probe(each, type="gpu") for each in expressions]
    if False in on_card:
        on_instance = [_probe(each, type="mig") for each in expressions]
        return False not in on_instance or bool(_OF_INSTANCES.search(text))
    # A selector that reads a profile and never asks for the type fails on every card.
    return any(
        verdict is not True and _OF_INSTANCES.search(each) and not _GUARDED.search(each)
        for (_, each), verdict in zip(expressions, on_card, strict=True)
    )


@lru_cache(maxsize=1024)
def only_profile(expressions: Expressions) -> str | None:
    """The MIG profile that the selectors ask for by name, if no other could match."""
    text = " ".join(expression for _, expression in expressions)
    named = _PROFILE.search(text)
    if named is None or text.count("profile") > 1:
        return None
    others = (_probe(each, type="mig", profile="") for each in expressions)
    return named[1] if False in others else None


def can_agree(attribute: str, mig: bool) -> bool:
    """Whether cards have the attribute. Of an instance's, only those of its card count."""
    domain, _, name = attribute.rpartition("/")
    names = ("type", "productName", "brand", "architecture", "parentUUID" if mig else "uuid")
    versions = ("cudaComputeCapability", "driverVersion", "cudaDriverVersion")
    return attribute == PCIE_ROOT or (
        domain in (DRIVER, NVIDIA_DRIVER) and name in (*names, *versions)
    )


def _probe(selector: tuple[str, str], **known: str) -> bool | str:
    attributes = {
        f"{domain}/{name}": {"string": value}
        for domain in (DRIVER, NVIDIA_DRIVER)
        for name, value in known.items()
    }
    return cel.evaluate(selector[1], Device(attributes=attributes), selector[0])


@lru_cache(maxsize=1 << 16)
def _verdict(
    expressions: Expressions, traits: Card, own: tuple[str, str], instance: Instance | None
) -> bool | str:
    device = _device(traits, own, instance)
    for driver, expression in expressions:
        if (verdict := cel.evaluate(expression, device, driver)) is not True:
            return verdict
    return True


@lru_cache(maxsize=1 << 16)
def _value(attribute: str, traits: Card, own: tuple[str, str], mig: bool) -> Hashable:
    device = _device(traits, own, _ANY_INSTANCE if mig else None)
    found = device.attributes.get(attribute.removeprefix(f"{DRIVER}/"), {})
    return next(iter(found.values()), None)


def _device(traits: Card, own: tuple[str, str], instance: Instance | None) -> Device:
    return device_of(replace(traits, uuid=own[0], pcie_root=own[1]), instance, shares=True)
