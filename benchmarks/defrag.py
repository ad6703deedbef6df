"""How near `gpuslice defrag` comes to brute force, and how long it plans for 1,000 nodes.

Run: .venv/bin/python -m benchmarks.defrag [small | large]
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.support.small_clusters import case, judged
from benchmarks.support.verdicts import Verdicts
from gpuslice.cluster.defrag.movable import Terms
from gpuslice.core.defrag.moves import Aim
from gpuslice.core.model.cards import Card
from gpuslice.core.model.grants import Grant
from gpuslice.files import stored
from gpuslice.kube.annotations import ASSIGNMENT, INVENTORY, Assignment, Inventory
from gpuslice.offline.saved.reading import read_cluster
from gpuslice.views.defrag.report import Wish, planned
from gpuslice.views.overview.snapshot import Snapshot

CASES, NODES, CARDS, CARD_GIB = 1000, 1000, 8, 40
WISHES = {
    "cards": Wish(Aim.CARDS),
    "nodes": Wish(Aim.NODES),
    "one node": Wish(Aim.NODE, nodes=("n0",)),
    "a pod of 8 cards": Wish(Aim.POD, pod="default/large"),
}


def small(verdicts: Verdicts) -> None:
    found = [judged(case(seed)) for seed in range(CASES)]
    freed, best, moves, fewest, needless = map(sum, zip(*found, strict=True))
    said = verdicts.of(freed >= 0.95 * best, "95%")
    print(f"{CASES} small cases: {freed} of brute force's {best} cards, {freed / best:.1%}; {said}")
    print(f"  {moves} moves, where the same cards take at least {fewest}")
    print(f"  {needless} moves gain nothing; {verdicts.of(not needless, '0')}")


def _pod(name: str, limits: dict[str, object], **spec: object) -> dict[str, Any]:
    container = {"name": "main", "resources": {"limits": limits}}
    metadata = {"name": name, "namespace": "default", "uid": name}
    spec |= {"containers": [container], "schedulerName": "gpuslice-direct"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _replica(name: str, node: str, card: Card, gib: int, owner: str | None) -> dict[str, Any]:
    limits = {"gpuslice.io/gpu": 1, "gpuslice.io/memory": f"{gib}Gi", "cpu": "1500m"}
    pod = _pod(name, limits, nodeName=node)
    grant = Grant(container="main", uuid=card.uuid, index=card.index, memory_mib=1024 * gib)
    owners = [{"kind": "ReplicaSet", "name": owner, "controller": True}] if owner else []
    assignment = stored.encode(Assignment(uid=name, grants=(grant,)))
    pod["metadata"] |= {"annotations": {ASSIGNMENT: assignment}, "ownerReferences": owners}
    return pod | {"status": {"phase": "Running"}}


def scaled_down(most_on_a_card: int) -> list[dict[str, Any]]:
    """Every card has a pod or a few, of 500 Deployments. One pod in twenty is bare."""
    chance = random.Random(0)
    sizes = [chance.choice((2, 4, 6, 8, 12, 20)) for _ in range(500)]
    items = [_pod("large", {"gpuslice.io/gpu": CARDS})]
    for name in (f"n{number}" for number in range(NODES)):
        cards = tuple(
            Card(index=at, uuid=f"{name}-{at}", model="A100", total_mib=1024 * CARD_GIB)
            for at in range(CARDS)
        )
        metadata = {"name": name, "annotations": {INVENTORY: stored.encode(Inventory(cards=cards))}}
        status = {"allocatable": {"cpu": "96", "pods": "110", "gpuslice.io/gpu": "256"}}
        items.append({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
        for card in cards:
            room = CARD_GIB
            for app in chance.sample(range(len(sizes)), chance.randint(1, most_on_a_card)):
                if (room := room - sizes[app]) >= 0:
                    owner = f"app{app}" if name == "n0" or chance.random() >= 0.05 else None
                    items.append(_replica(f"p{len(items)}", name, card, sizes[app], owner))
    return items


def large(verdicts: Verdicts) -> None:
    for most_on_a_card in (1, 3):
        items = scaled_down(most_on_a_card)
        print(f"{NODES} nodes of {CARDS} cards with {len(items) - NODES} pods, in CPU seconds")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "dump.json")
            path.write_text(json.dumps({"kind": "List", "items": items}))
            for name, wish in WISHES.items():
                start = time.process_time()
                snapshot = Snapshot("", read_cluster([path], for_view=True), None)
                read = time.process_time() - start
                report = planned(snapshot, wish, Terms())
                took = time.process_time() - start - read
                print(
                    f"  {name:<17} {took:.2f}, {took / read:.1f} times reading the file: "
                    f"{len(report.moves)} moves free {report.freed_cards} cards and "
                    f"{len(report.freed_nodes)} nodes; {verdicts.of(took < 5, '5 s')}",
                    flush=True,
                )


def main(parts: list[str]) -> int:
    verdicts = Verdicts()
    for part in (small, large):
        if not parts or part.__name__ in parts:
            part(verdicts)
    return verdicts.missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) > 0)
