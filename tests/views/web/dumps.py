"""kubectl dumps with usage, a line for each object."""

import json

from benchmarks.support import fleet
from tests.builders import manifest
from tests.conftest import CHECKOUT

EXAMPLE = CHECKOUT / "examples/shared-cluster.yaml"
SAVED_AT = "2026-03-02T10:00:00Z"


def versioned(**fields):
    return json.dumps({"version": 1, **fields})


def card(index, total=10000, **fields):
    return {"index": index, "uuid": f"GPU-{index}", "model": "T4", "total_mib": total, **fields}


def node(name, *cards, **inventory):
    annotations = {"gpuslice.io/inventory": versioned(cards=cards, **inventory)}
    return {
        "kind": "Node",
        "metadata": {"name": name, "annotations": annotations},
        "status": {"allocatable": {"gpuslice.io/gpu": "32"}},
    }


def grant(on, mib, **fields):
    place = {"uuid": on["uuid"], "index": on["index"]}
    return {"container": "main", **place, "memory_mib": mib, **fields}


def waiting(name, mib, namespace="ml", **options):
    made = manifest(name, mib, schedulerName="gpuslice", **options)
    made["spec"]["containers"][0]["resources"]["limits"]["gpuslice.io/gpu"] = 1
    made["metadata"] |= {"namespace": namespace, "uid": name}
    return made


def running(name, home, on, mib, namespace="ml"):
    assignment = {"gpuslice.io/assignment": versioned(uid=name, grants=[grant(on, mib)])}
    return waiting(name, mib, namespace, nodeName=home, annotations=assignment)


def usage(on, **tenants):
    """Each keyword is a pod, with what it uses and its peak."""
    measured = [
        {"uid": name, "container": "main", "used_mib": used, "peak_mib": peak}
        for name, (used, peak) in tenants.items()
    ]
    used = sum(each["used_mib"] for each in measured)
    return {"uuid": on["uuid"], "used_mib": used, "tenants": measured}


def lease(name, *usages):
    made = fleet.lease(0)
    made["metadata"] |= {
        "name": name,
        "annotations": {"gpuslice.io/usage": versioned(cards=usages)},
    }
    made["spec"] |= {"holderIdentity": name, "renewTime": SAVED_AT}
    return made


def save(path, *objects):
    """In one step, so that the dashboard never reads half of it."""
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps({"kind": "List", "items": objects}))
    return draft.replace(path)


def large_cluster(nodes, tenants_per_node):
    """Its pods are app-NODE-CARD, with 4096 MiB each, and 300 more that fit nowhere."""
    for number in range(nodes):
        name, cards = fleet.node_name(number), fleet.cards(number)
        pods = {f"app-{number:05}-{at}": cards[at] for at in range(tenants_per_node)}
        yield node(name, *cards)
        yield from (running(pod, name, on, 4096, f"team-{number % 50}") for pod, on in pods.items())
        busy = [usage(on, **{pod: (3000, 3500)}) for pod, on in pods.items()]
        yield lease(name, *busy, *map(usage, cards[tenants_per_node:]))
    yield from (waiting(f"giant-{number:03}", 100_000 + number % 7) for number in range(300))


def troubled_cluster():
    """A card for each thing that can be wrong, in the order of their names."""
    fine = card(0, unmanaged_mib=2000)
    oversold, over, haunted, invaded = card(1), card(2), card(3), card(4)
    cards = [fine, oversold, over, haunted, invaded]
    cards += [card(5, fault="it reported XID 48"), card(6, cordoned=True), card(7, total=None)]
    gone = {"uid": "gone", "pod": "ml/gone", "grants": [grant(haunted, 3000)]}
    return [
        node("a", *cards, lingering=[gone]),
        running("calm", "a", fine, 4000),
        running("one", "a", oversold, 7500),
        running("two", "a", oversold, 5000),
        running("greedy", "a", over, 2000),
        lease(
            "a",
            usage(fine, calm=(1000, 3000)),
            usage(oversold, one=(100, 200)),
            usage(over, greedy=(2600, 2600)),
            usage(haunted, gone=(900, 900)),
            usage(invaded, calm=(700, 700)),
            *map(usage, cards[5:]),
        ),
        node("b", card(8)),
        running("unheard", "b", card(8), 6000),
    ]
