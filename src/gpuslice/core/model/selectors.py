"""What placement needs of a claim's selectors and constraints, whatever language they are in."""

from collections.abc import Hashable
from typing import Protocol

from gpuslice.core.model.cards import Card
from gpuslice.core.model.mig import Instance


class Selector(Protocol):
    """Says which devices one request may have. Equal ones give equal answers."""

    @property
    def names_cards(self) -> bool:
        """Whether it may tell apart two cards of one kind."""

    def accepts(self, card: Card, instance: Instance | None) -> bool: ...

    def error(self, card: Card, instance: Instance | None) -> str:
        """Why it could not judge the device, which it then does not accept. Empty if it could."""


class Agreement(Protocol):
    """An attribute in which the cards of some containers must be equal."""

    @property
    def attribute(self) -> str: ...

    @property
    def containers(self) -> tuple[str, ...]: ...

    def value(self, card: Card) -> Hashable:
        """None if the card has no such attribute, and so cannot be used."""
