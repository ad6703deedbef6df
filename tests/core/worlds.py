"""Seeded clusters and pods with everything that placement has to mind."""

from msgspec.structs import replace

from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import Alignment, Node, TopologyPolicy
from gpuslice.core.model.quotas import Allowance, Metered
from gpuslice.core.model.requests import (
    CardFilter,
    CpuWish,
    Numa,
    PodRequest,
    Request,
    Role,
    peak_cpus,
)
from tests.builders import cards, linked_node, mig_node

PAIRS = ["X NV4 SYS SYS", "NV4 X SYS SYS", "SYS SYS X PIX", "SYS SYS PIX X"]


def some_node(chance, name):
    match chance.randrange(8):
        case 0:
            made = mig_node("dynamic", ["3g.20gb", "1g.5gb"], name=name)
        case 1 | 2:
            made = linked_node(PAIRS, (0, 0, 1, 1), name=name)
            if chance.random() < 0.4:
                free = {0: chance.choice([2, 8]), 1: chance.choice([2, 8])}
                policy = chance.choice(
                    [TopologyPolicy.SINGLE_NUMA_NODE, TopologyPolicy.BEST_EFFORT]
                )
                alignment = Alignment(policy=policy, cpus={0: 8, 1: 8}, free_cpus=free)
                made = replace(made, alignment=alignment)
        case 3:
            made = Node(name, cards(24000, None, 16000, node=name, model="Tesla T4", max_tenants=2))
        case 4:
            made = Node(name, cards(*[8000] * chance.randrange(2), node=name))
        case _:
            made = Node(name, cards(46068, 46068, node=name, reserved_mib=609))
    flaws = [{"fault": "Xid 79"}, {"cordoned": True}, {"unmanaged_mib": 300}]
    flaws += [{"unmanaged_mib": 5000}, *[{}] * 30]
    return replace(
        made,
        cards=tuple(replace(card, **chance.choice(flaws)) for card in made.cards),
        cpu_milli=chance.choice([None, 16000, 16000]),
        host_memory_mib=chance.choice([None, 64000, 64000]),
    )


def some_request(chance, name):
    fields = chance.choice(
        [
            {},
            {"cards": chance.choice([2, 2, 3, 4])},
            *[{"memory_mib": chance.choice([1000, 4000, 7700, 8000, 15700, 30000])}] * 4,
            {"memory_mib": 6000, "compute": chance.choice([30, 60])},
            {"memory_percent": chance.choice([25, 50, 100])},
            {"memory_mib": 3000, "cards": 2},
            {"memory_mib": 3000, "exclusive": True},
            {"memory_mib": chance.choice([16000, 46068]), "up_to_total": True},
            {"mig": True, "memory_mib": chance.choice([4000, 9000, 19000])},
            {"mig": True, "profile": "1g.5gb", "cards": chance.choice([1, 2])},
        ]
    )
    return Request(container=name, **fields)


def some_pod(chance, nodes):
    requests = [some_request(chance, f"c{n}") for n in range(chance.choice([0, *[1] * 7, 2]))]
    if len(requests) == 2 and chance.random() < 0.5:
        requests[0] = replace(requests[0], role=Role.INIT)
    uuids = tuple(card.uuid for node in chance.sample(nodes, 3) for card in node.cards[-1:])
    filters = [{"models": ("T4",)}, {"exclude_models": ("L40S",)}, {"only_unused": True}]
    filters += [{"uuids": uuids}, {"exclude_uuids": uuids}, *[{}] * 15]
    limited = [(Metered.MEMORY, chance.choice([5000, 20000])), (Metered.COMPUTE, 50), *[None] * 15]
    limit = chance.choice(limited)
    pinned = requests and chance.random() < 0.15
    return PodRequest(
        requests=tuple(requests),
        filter=CardFilter(**chance.choice(filters)),
        numa=chance.choice([Numa.STRICT, Numa.NONE, *[Numa.PREFER] * 4]),
        allowances=(Allowance("quota q", *limit, 0),) if limit else (),
        cpu_milli=chance.choice([0, 1000, 4000]),
        host_memory_mib=chance.choice([0, 2000, 30000]),
        cpu_wishes=(CpuWish(4, Role.APP, True),) if pinned else (),
    )


def booking_of(pod, found, **fields):
    return Booking(
        owner="p",
        node=found.node,
        grants=found.grants,
        cpu_milli=pod.cpu_milli,
        host_memory_mib=pod.host_memory_mib,
        exclusive_cpus=peak_cpus(pod.cpu_wishes),
        **fields,
    )
