"""Lists of a node's cards that an operator writes: indexes and UUIDs with commas, or `all`."""

from collections.abc import Sequence

from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.kube.annotations import CORDONED_CARDS, read_inventory
from gpuslice.kube.api import NODES, Api, ApiError
from gpuslice.kube.objects import KubeNode

_CONFLICT = 409
_MOST_TRIES = 5


def entries(text: str) -> list[str]:
    return text.replace(",", " ").split()


def cards_named(entry: str, cards: Sequence[Card]) -> list[Card]:
    return [card for card in cards if entry.lower() in ("all", str(card.index), card.uuid.lower())]


async def set_cordoned(name: str, wanted: Sequence[str], cordoned: bool) -> list[Card]:
    """Returns the cards that `wanted` names."""
    api = Api.connect()
    try:
        for tries_left in reversed(range(_MOST_TRIES)):
            nodes, _ = await api.list(NODES, KubeNode, {"fieldSelector": f"metadata.name={name}"})
            if not nodes:
                raise InputError(f"the cluster has no node {name}")
            chosen, text = with_cordon(nodes[0], wanted, cordoned)
            # The version keeps this from undoing what someone else has just written.
            version = nodes[0].metadata.resource_version
            metadata = {"resourceVersion": version, "annotations": {CORDONED_CARDS: text or None}}
            try:
                await api.patch(f"{NODES}/{name}", {"metadata": metadata})
                break
            except ApiError as error:
                if error.status != _CONFLICT or not tries_left:
                    raise
        return chosen
    finally:
        await api.close()


def with_cordon(node: KubeNode, wanted: Sequence[str], cordoned: bool) -> tuple[list[Card], str]:
    """The cards, and the new annotation. It has UUIDs, since an index can pass to another card."""
    name, inventory = node.metadata.name, read_inventory(node)
    if inventory is None:
        raise InputError(f"no gpuslice agent has published the cards of node {name}")
    cards = inventory.cards
    before = entries(node.metadata.annotations.get(CORDONED_CARDS, ""))
    asked = entries(",".join(wanted))
    for entry in asked or [""]:
        # The entry of a card that has since been taken out can be removed too.
        if not cards_named(entry, cards) and (cordoned or entry not in before):
            indexes = ", ".join(str(card.index) for card in cards) or "none"
            raise InputError(f"node {name} has no card {entry!r}; it has {indexes}")
    chosen = [card for card in cards if any(cards_named(entry, [card]) for entry in asked)]
    kept = [
        uuid
        for entry in before
        for uuid in [card.uuid for card in cards_named(entry, cards)] or [entry]
    ]
    uuids = [card.uuid for card in chosen]
    after = [*kept, *uuids] if cordoned else [each for each in kept if each not in (*uuids, *asked)]
    return chosen, ",".join(dict.fromkeys(after))
