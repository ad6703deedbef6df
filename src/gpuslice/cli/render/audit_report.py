"""An audit as JSON and as text. The field names are public."""

from collections.abc import Sequence

from msgspec.structs import asdict

from gpuslice.cli.output import plain, table
from gpuslice.cli.render import reports
from gpuslice.core.model.units import counted
from gpuslice.offline.audit import Audit, CardAudit, Status, Tenant


class AuditedCard(reports.CardReport, kw_only=True):
    booked_compute: int
    status: Status
    source: str | None
    tenants: list[Tenant]


def card_report(card: CardAudit) -> AuditedCard:
    return AuditedCard(
        **asdict(reports.card_report(card.node, card.state, card.closed)),
        booked_compute=card.state.booked.compute,
        status=card.status,
        source=card.source,
        tenants=card.tenants,
    )


def as_text(audit: Audit, shown: Sequence[CardAudit]) -> str:
    """The audit as text, with the findings last, where a long report leaves them on the screen."""
    oversold = [card for card in audit.cards if card.excess]
    findings = [
        f"Card {card.state.card.index} of {card.node} is oversold {card.excess}."
        for card in oversold
    ]
    findings += audit.oversold_groups
    findings += [
        f"The card of pod {each.pod} on {each.node} is unknown: {each.reason}."
        for each in audit.unknown
    ]
    number = len(oversold) + len(audit.oversold_groups)
    summary = f"Oversold: {number} of {counted(len(audit.cards), 'card')}."
    if out := sum(card.out_of_service for card in audit.cards):
        summary += f" Out of service: {counted(out, 'card')}."
    if audit.unknown:
        summary += f" On an unknown card: {counted(len(audit.unknown), 'pod')}."
    cards = [card_report(card) for card in shown]
    parts = [
        _tenant_table(shown),
        _card_table(cards),
        reports.card_remarks(cards),
        "\n".join(map(plain, audit.notes)),
        "\n".join(map(plain, [*findings, summary])),
    ]
    return "\n\n".join(filter(None, parts))


def _tenant_table(cards: Sequence[CardAudit]) -> str:
    rows = [
        (card.node, card.state.card.index, t.pod, t.system, t.memory_mib, t.compute or None)
        for card in cards
        for t in card.tenants
    ]
    return table(("NODE", "CARD", "POD", "SYSTEM", "MEMORY_MIB", "COMPUTE"), rows) if rows else ""


def _card_table(cards: Sequence[AuditedCard]) -> str:
    rows = [
        (
            c.node,
            c.index,
            c.model,
            c.bookable_mib,
            c.booked_mib,
            c.free_mib,
            c.booked_compute,
            _status(c),
        )
        for c in cards
    ]
    header = ("NODE", "CARD", "MODEL", "BOOKABLE_MIB", "BOOKED", "FREE", "COMPUTE", "STATUS")
    return table(header, rows) if rows else ""


def _status(card: AuditedCard) -> str:
    is_out = card.fault is not None or card.cordoned or card.node_closed is not None
    return "out" if is_out and card.status is Status.OK else card.status.value
