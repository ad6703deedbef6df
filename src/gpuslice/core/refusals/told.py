"""Sentences together with the cards that they name, so that nothing has to parse a sentence."""

from typing import NamedTuple

from msgspec import Struct

from gpuslice.core.model.grants import Grants


class Place(Struct, frozen=True):
    """A card by its index, or a whole node. The field names are public."""

    node: str
    card: int | None = None


class Told(NamedTuple):
    text: str
    places: tuple[Place, ...] = ()


def naming(text: str, node: str, card: int | None = None) -> Told:
    return Told(text, (Place(node, card),))


def places_of(node: str, grants: Grants) -> tuple[Place, ...]:
    return tuple(dict.fromkeys(Place(node, grant.index) for grant in grants)) or (Place(node),)


def joined(*parts: str | Told) -> Told:
    """The parts that are not empty, with a space between them."""
    told = [Told(each) if isinstance(each, str) else each for each in parts]
    places = dict.fromkeys(place for each in told for place in each.places)
    return Told(" ".join(each.text for each in told if each.text), tuple(places))
