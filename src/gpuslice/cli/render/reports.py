"""The JSON that reports print, and the same facts as tables. The field names are public."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from gpuslice.cli.output import plain, table
from gpuslice.cluster.foreign.nodes import known_uuid
from gpuslice.cluster.outages.closed_nodes import NodeClosed
from gpuslice.core.ledger.states import CardState, NodeState
from gpuslice.core.model.grants import by_card, peak

if TYPE_CHECKING:  # it brings numpy, which show-gpus has no time for
    from gpuslice.core.queueing.waiters import Promise
    from gpuslice.offline.objects.unread import Unread
    from gpuslice.offline.plan import Outcome


class GrantReport(Struct):
    container: str
    card: int
    memory_mib: int | None
    compute: int
    mig: str | None = None


class PodReport(Struct):
    namespace: str
    name: str
    status: str
    node: str | None
    reason: str | None
    grants: list[GrantReport]
    priority: int
    victims: list[str]


class KeptReport(Struct):
    """A part of a card that only a waiting pod may have, once those in its way have ended."""

    pod: str
    node: str
    card: int
    memory_mib: int | None


class InstanceReport(Struct):
    profile: str
    memory_mib: int
    status: str


class CardReport(Struct, omit_defaults=True):
    node: str
    index: int
    model: str
    numa: int | None
    total_mib: int | None
    bookable_mib: int | None
    booked_mib: int | None
    free_mib: int | None
    uuid: str | None
    mig: str | None
    instances: list[InstanceReport]
    fault: str | None
    cordoned: bool
    node_closed: NodeClosed | None = None


def pod_report(outcome: "Outcome") -> PodReport:
    grants = [
        GrantReport(g.container, g.index, g.memory_mib, g.compute, g.mig.profile if g.mig else None)
        for g in outcome.grants
    ]
    pod = outcome.pod
    told = outcome.status, outcome.node, outcome.reason
    return PodReport(pod.namespace, pod.name, *told, grants, pod.priority, outcome.victims)


def kept_reports(promises: Iterable["Promise"]) -> list[KeptReport]:
    return [
        KeptReport(
            each.waiter.booking.owner,
            each.placement.node,
            own[0].index,
            peak(own).memory_mib or None,
        )
        for each in promises
        for own in by_card(each.placement.grants).values()
    ]


def card_reports(nodes: Iterable[NodeState], closed: Mapping[str, NodeClosed]) -> list[CardReport]:
    return [card_report(n.name, state, closed.get(n.name)) for n in nodes for state in n.cards]


def card_report(node: str, state: CardState, closed: NodeClosed | None) -> CardReport:
    card = state.card
    return CardReport(
        node=node,
        index=card.index,
        model=card.model,
        numa=card.numa,
        total_mib=card.total_mib,
        bookable_mib=card.bookable_mib,
        booked_mib=state.booked_mib,
        free_mib=state.free_in_service_mib(closed is not None),
        uuid=known_uuid(card),
        mig=card.mig_kind,
        instances=_instance_reports(state) if card.mig else [],
        fault=card.fault,
        cordoned=card.cordoned,
        node_closed=closed,
    )


def _instance_reports(state: CardState) -> list[InstanceReport]:
    by_start = {
        each.start: InstanceReport(
            each.profile, each.memory_mib, "unusable" if each.unusable else "free"
        )
        for each in state.card.instances
    }
    for each in (each for each in state.held if each.size):
        by_start[each.start] = InstanceReport(each.profile, each.memory_mib, "booked")
    return [report for _, report in sorted(by_start.items())]


def card_remarks(cards: Iterable[CardReport]) -> str:
    """Lines on cordons, faults and MIG instances, which the tables have no column for."""
    lines, closed = [], set()
    for card in cards:
        if card.node_closed and card.node not in closed:
            closed.add(card.node)
            lines.append(plain(f"Node {card.node} is {card.node_closed}."))
        remarks = ["is cordoned"] if card.cordoned else []
        remarks += [f"is unhealthy: {card.fault}"] if card.fault else []
        if card.mig:
            instances = ", ".join(f"{each.profile} {each.status}" for each in card.instances)
            remarks.append(f"has {card.mig} MIG: {instances or 'no instances'}")
        lines += [plain(f"Card {card.index} of {card.node} {remark}.") for remark in remarks]
    return "\n".join(lines)


def as_json(report: object) -> str:
    """A report as JSON, always ASCII, so that no name can act on a terminal or fail in a locale."""
    text = msgspec.json.format(msgspec.json.encode(report), indent=2)
    return text.decode() if text.isascii() else json.dumps(json.loads(text), indent=2)


def pod_table(pods: Sequence[PodReport]) -> str:
    rows: list[list[str | int | None]] = []
    for pod in pods:
        parts: list[list[str | int | None]] = [
            [grant.container, grant.card, grant.memory_mib, grant.compute or None, grant.mig]
            for grant in pod.grants
        ]
        parts = parts or [[None] * 5]
        for at, part in enumerate(parts):
            victims = ",".join(pod.victims) if pod.victims and not at else None
            name = f"{pod.namespace}/{pod.name}"
            rows.append([name, pod.status, pod.node, *part, pod.priority, victims])
    header = ["POD", "STATUS", "NODE", "CONTAINER", "CARD", "MEMORY_MIB", "COMPUTE"]
    always = len(header)
    header += ["MIG", "PRIORITY", "VICTIMS"]
    shown = [at for at in range(len(header)) if at < always or any(row[at] for row in rows)]
    laid_out = table([header[at] for at in shown], [[row[at] for at in shown] for row in rows])
    reasons = [plain(pod.reason) for pod in pods if pod.reason]
    return "\n\n".join(filter(None, [laid_out, "\n".join(reasons)]))


def unread_lines(unread: Iterable["Unread"]) -> str:
    return "\n".join(plain(f"{each}{'' if each.reason.endswith('?') else '.'}") for each in unread)


def card_table(cards: Sequence[CardReport], kept: Iterable[KeptReport] = ()) -> str:
    header = ("NODE", "CARD", "MODEL", "NUMA", "TOTAL_MIB", "BOOKABLE", "BOOKED", "FREE")
    rows = [msgspec.structs.astuple(card)[: len(header)] for card in cards]
    remarks = [card_remarks(cards)]
    for each in kept:
        amount = f"{each.memory_mib} MiB" if each.memory_mib else "room"
        remarks.append(plain(f"Card {each.card} of {each.node} has {amount} kept for {each.pod}."))
    return "\n\n".join(filter(None, [table(header, rows), "\n".join(filter(None, remarks))]))
