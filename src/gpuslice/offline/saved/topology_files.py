"""Which node a file of `nvidia-smi topo -m` is about, since it names none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gpuslice.core.model.cards import Card, Node
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.units import counted
from gpuslice.hardware import faults
from gpuslice.hardware.saved.smi import made_up_uuid
from gpuslice.hardware.saved.smi_faults import Lost
from gpuslice.hardware.saved.smi_topology import Row


@dataclass(frozen=True)
class TopologyFile:
    path: Path
    rows: Sequence[Row]
    follows: str | None  # the one node of the file before it
    lost: Sequence[Lost]

    def node_among(self, nodes: Mapping[str, Node], lost: Mapping[str, Sequence[Lost]]) -> Node:
        """The node that this file is about, with its links. With no `nodes`, it makes one up."""
        stem = self.path.stem
        if not nodes:
            cards = (
                Card(index=at, uuid=made_up_uuid(stem, at), model="unknown", total_mib=None)
                for at in (row.index for row in self.rows)
            )
            return self._linked(Node(stem, tuple(cards)), ())
        named = [n for n in nodes if stem == n or stem.startswith((f"{n}.", f"{n}-", f"{n}_"))]
        name = max(named, key=len, default=next(iter(nodes)) if len(nodes) == 1 else self.follows)
        if name is None:
            raise InputError(
                f"{self.path}: nothing says which node this topology is of; name the file after "
                f"the node, like {next(iter(nodes))}.topo"
            )
        return self._linked(nodes[name], lost.get(name, ()))

    def _linked(self, node: Node, left_out: Sequence[Lost]) -> Node:
        """The two files may be from before and after a card was lost, in either order."""
        rows = {row.index: row for row in self.rows}
        working = {card.index for card in node.cards if card.fault is None}
        unlinked = sorted(working - rows.keys())
        unlisted = rows.keys() - {card.index for card in node.cards}
        if len(unlinked) > len(self.lost) or len(unlisted) > len(left_out):
            raise InputError(
                f"{self.path}: has cards {min(rows)} to {max(rows)}, which are not the "
                f"{counted(len(node.cards), 'card')} of node {node.name}"
            )
        causes = {index: each.cause for index, each in zip(unlinked, self.lost, strict=False)}
        causes |= {each.index: each.cause for each in self.lost if each.index is not None}
        cards = (
            _updated(each, rows.get(each.index), causes.get(each.index)) for each in node.cards
        )
        return replace(node, cards=tuple(cards))


def _updated(card: Card, row: Row | None, lost_by: str | None) -> Card:
    if lost_by is not None:
        card = replace(card, fault=card.fault or faults.unreadable(lost_by))
    if row is None:
        return card
    return replace(card, links=row.links, numa=card.numa if row.numa is None else row.numa)
