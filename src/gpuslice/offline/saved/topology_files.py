"""Which node a file of `nvidia-smi topo -m` is about, since it names none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gpuslice.core.model.cards import Card, Node
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.units import counted
from gpuslice.hardware.saved.smi import made_up_uuid
from gpuslice.hardware.saved.smi_topology import Row


@dataclass(frozen=True)
class TopologyFile:
    path: Path
    rows: Sequence[Row]
    follows: str | None  # the one node of the file before it

    def node_among(self, nodes: Mapping[str, Node]) -> Node:
        """The node that this file is about, with its links. With no `nodes`, it makes one up."""
        stem = self.path.stem
        if not nodes:
            cards = (
                Card(index=at, uuid=made_up_uuid(stem, at), model="unknown", total_mib=None)
                for at in range(len(self.rows))
            )
            return self._linked(Node(stem, tuple(cards)))
        named = [n for n in nodes if stem == n or stem.startswith((f"{n}.", f"{n}-", f"{n}_"))]
        name = max(named, key=len, default=next(iter(nodes)) if len(nodes) == 1 else self.follows)
        if name is None:
            raise InputError(
                f"{self.path}: nothing says which node this topology is of; name the file after "
                f"the node, like {next(iter(nodes))}.topo"
            )
        return self._linked(nodes[name])

    def _linked(self, node: Node) -> Node:
        if {card.index for card in node.cards} != set(range(len(self.rows))):
            raise InputError(
                f"{self.path}: has cards 0 to {len(self.rows) - 1}, which are not the "
                f"{counted(len(node.cards), 'card')} of node {node.name}"
            )
        cards = []
        for card in node.cards:
            row = self.rows[card.index]
            numa = card.numa if row.numa is None else row.numa
            cards.append(replace(card, links=row.links, numa=numa))
        return replace(node, cards=tuple(cards))
