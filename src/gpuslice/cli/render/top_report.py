"""The overview as lines of text that read well at 80 columns."""

import enum
import itertools
import shlex
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuslice.cli.output import plain
from gpuslice.cluster.team_figures import TeamView
from gpuslice.core.model.units import counted, lasting
from gpuslice.views.overview.report import (
    CardView,
    Overview,
    TenantState,
    TenantView,
    WaitingView,
    in_queue_order,
)

_COLUMNS = ("BOOKABLE", "BOOKED", "USED", "PEAK", "BOOKED", "USED", "PEAK")
_WIDTHS = (9, 7, 7, 7, 8, 5, 5)
_NARROWEST = 60
_LONGEST_NAME = 100
_MOST_ALIKE_NAMED = 2


class Tone(enum.Enum):
    PLAIN = enum.auto()
    HEADING = enum.auto()
    ADVICE = enum.auto()
    ALARM = enum.auto()


class Line(NamedTuple):
    text: str
    tone: Tone = Tone.PLAIN


class Page(NamedTuple):
    head: list[Line]  # stays in place while the body scrolls
    body: list[Line]


def text_width() -> int | None:
    """The terminal's width, or None for a pipe, where nothing is cut or wrapped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def wrapped(text: str, width: int | None, first: str = "", later: str | None = None) -> list[str]:
    if width is None:
        return [first + plain(text)]
    return textwrap.wrap(
        plain(text),
        max(width, _NARROWEST),
        initial_indent=first,
        subsequent_indent=first if later is None else later,
        break_on_hyphens=False,
    )


def page(overview: Overview, width: int | None) -> Page:
    head = _toned(f"{overview.source}  {overview.at or ''}".strip(), width, Tone.HEADING)
    head += _toned(_totals(overview), width, Tone.PLAIN)
    if overview.out_of_date:
        head += _toned(f"Out of date: {overview.out_of_date}", width, Tone.ALARM)
    for note in overview.notes:
        head += _toned(note, width, Tone.ADVICE)
    body = card_lines(overview.cards, width) if overview.cards else []
    head, body = [*head, Line(""), *body[:2]], body[2:]
    if overview.teams:
        body += [Line("")] * bool(body) + _team_lines(overview.teams, width)
    if overview.waiting:
        title = "Waiting" + ", numbered within each team" * overview.queue_by_team
        body += [Line("")] * bool(body) + [Line(title, Tone.HEADING)]
        body += _waiting_lines(overview.waiting, width)
    return Page(head, body)


def card_lines(cards: Sequence[CardView], width: int | None) -> list[Line]:
    """The table of cards and their tenants. The first two lines are its header."""
    containers = {(tenant.owner, tenant.container) for card in cards for tenant in card.tenants}
    per_pod = Counter(owner for owner, _ in containers)

    def name_of(tenant: TenantView) -> str:
        name = f"{tenant.owner}:{tenant.container}" if per_pod[tenant.owner] > 1 else tenant.owner
        return plain(f"    {name}" + (f" [{', '.join(tenant.mig)}]" if tenant.mig else ""))

    longest = max(
        itertools.chain(
            (len(_card_name(card)) + _WIDTHS[0] for card in cards),
            (len(name_of(tenant)) for card in cards for tenant in card.tenants),
        )
    )
    # A tenant has nothing under BOOKABLE, so its name may take that column too.
    room = _LONGEST_NAME if width is None else max(width, _NARROWEST) - sum(_WIDTHS[1:])
    room = min(room, max(longest, _WIDTHS[0]))
    groups = " " * (room - _WIDTHS[0] + 1) + " MEMORY (MiB) ".center(sum(_WIDTHS[:4]) - 1, "-")
    groups += "  " + " COMPUTE (%) ".center(sum(_WIDTHS[4:]) - 2, "-")
    lines = [Line(groups, Tone.HEADING), Line(_row("", _COLUMNS, room), Tone.HEADING)]
    for node, group in itertools.groupby(cards, key=lambda card: card.node):
        on_node = list(group)
        lines += _toned(node, width, Tone.HEADING)
        if closed := on_node[0].node_closed:
            lines += _toned(
                f"The node is {closed}, and takes no new pods.", width, Tone.ADVICE, "  ! "
            )
        for card in on_node:
            memory = (card.bookable_mib, card.booked_mib, card.used_mib, "")
            figures = (*memory, card.booked_compute, card.used_compute, "")
            lines.append(Line(_row(_card_name(card), figures, room)))
            for remark, tone in _card_remarks(card):
                lines += _toned(remark, width, tone, "    ! ")
            for tenant in card.tenants:
                lines += _tenant_lines(name_of(tenant), tenant, room, width)
    return lines


def _tenant_lines(name: str, tenant: TenantView, room: int, width: int | None) -> Iterator[Line]:
    memory = (tenant.booked_mib, tenant.used_mib, tenant.peak_mib)
    compute = (tenant.booked_compute, tenant.used_compute, tenant.peak_compute)
    yield Line(_row(name, (*memory, *compute), room))
    for remark, tone in _tenant_remarks(tenant):
        yield from _toned(remark, width, tone, "      ^ ")
    if tenant.resize_command:
        yield from _command_lines(tenant.resize_command, width)


def _command_lines(command: str, width: int | None) -> Iterator[Line]:
    """Broken only where a shell allows that, so that it can be pasted."""
    first, *words = map(shlex.quote, shlex.split(command))
    line = f"        {first}"
    for word in words:
        if width is not None and len(f"{line} {word} \\") > width:
            yield Line(f"{line} \\")
            line = " " * 9
        line += f" {word}"
    yield Line(line)


def _row(name: str, figures: Sequence[int | str | None], room: int) -> str:
    widths = _WIDTHS[-len(figures) :]
    room -= sum(widths) - sum(_WIDTHS[1:])
    cells = (
        f" {'-' if each is None else each}".rjust(width)
        for each, width in zip(figures, widths, strict=True)
    )
    return (_shortened(name, room).ljust(room) + "".join(cells)).rstrip()


def _shortened(name: str, room: int) -> str:
    """Cuts a name to `room` in the middle, since replicas differ at the end of their names."""
    if len(name) <= room:
        return name
    tail = room // 3
    return f"{name[: room - tail - 2]}..{name[-tail:]}"


def _card_name(card: CardView) -> str:
    return plain(f"  [{card.index}] {card.model.removeprefix('NVIDIA ')}")


def _card_remarks(card: CardView) -> Iterator[tuple[str, Tone]]:
    if card.oversold:
        free = card.free_mib or 0
        yield "Oversold" + (f" by {-free} MiB." if free < 0 else "."), Tone.ALARM
    if card.fault:
        yield f"Unhealthy: {card.fault}.", Tone.ALARM
    if card.in_doubt:
        yield "More may be booked: a pod's cards on this node are not known.", Tone.ADVICE
    if card.cordoned:
        yield "Cordoned.", Tone.ADVICE
    if card.unmanaged_mib:
        yield (
            f"{card.unmanaged_mib} MiB is used beyond any booking, and is not bookable.",
            Tone.PLAIN,
        )
    for kept in card.kept:
        amount = f"{kept.memory_mib} MiB" if kept.memory_mib else "Room"
        yield f"{amount} is {'held' if kept.hold else 'kept'} for {kept.owner}.", Tone.ADVICE
    for each in card.unlimited:
        who = f"{each.program or 'A process'} (pid {each.pid}, user {each.user or 'unknown'})"
        held = f"{each.used_mib} MiB" if each.used_mib else "memory"
        yield f"{who} holds {held} under no limit.", Tone.ADVICE


def _tenant_remarks(tenant: TenantView) -> Iterator[tuple[str, Tone]]:
    if tenant.state is TenantState.TRESPASSING:
        yield "It was not given this card.", Tone.ALARM
    elif tenant.over_limit:
        yield f"Over its limit of {tenant.limit_mib} MiB.", Tone.ALARM
    elif tenant.limit_mib != tenant.booked_mib and not tenant.resize:
        yield f"Init container: its {tenant.limit_mib} MiB reuses the pod's room.", Tone.PLAIN
    if tenant.resize:
        yield f"It {tenant.resize.sentence}", Tone.ADVICE
    if tenant.state is TenantState.LINGERING:
        yield "The pod is gone, and its processes have not ended yet.", Tone.ADVICE
    if tenant.idle:
        yield f"Idle for {lasting(tenant.idle_seconds or 0)}.", Tone.ADVICE
    if tenant.refused_allocations:
        refused = counted(tenant.refused_allocations, "allocation")
        yield f"{refused} refused at its limit; it may need more.", Tone.ADVICE
    if tenant.suggested_mib is not None and tenant.limit_mib:
        span = lasting(tenant.measured_seconds or 0)
        share = -(-100 * (tenant.peak_mib or 0) // tenant.limit_mib)
        peak = f"Peak {share}% of its booking" if share else "No memory used"
        yield f"{peak} in {span}; {tenant.suggested_mib}Mi would do.", Tone.ADVICE


def _team_lines(teams: Sequence[TeamView], width: int | None) -> list[Line]:
    columns: dict[str, list[float | None]] = {
        "GUARANTEE": [each.guaranteed_mib for each in teams],
        "LIMIT": [each.limit_mib for each in teams],
        "BOOKED": [each.booked_mib for each in teams],
        "BORROWED": [each.borrowed_mib for each in teams],
        "WAITING": [each.waiting_mib for each in teams],
        "PODS": [each.waiting_pods for each in teams],
        "WEIGHT": [each.weight for each in teams],
    }
    rows = [""] * (len(teams) + 1)
    for title, figures in columns.items():
        if any(each is not None for each in figures):
            cells = [title, *("-" if each is None else str(each) for each in figures)]
            size = max(map(len, cells)) + 2
            rows = [row + cell.rjust(size) for row, cell in zip(rows, cells, strict=True)]
    names = ["Teams (MiB)", *(plain(f"  {each.namespace}") for each in teams)]
    room = _LONGEST_NAME if width is None else max(width - len(rows[0]), len(names[0]))
    room = min(room, max(map(len, names)))
    head, *rest = (_shortened(n, room).ljust(room) + r for n, r in zip(names, rows, strict=True))
    return [Line(head, Tone.HEADING), *map(Line, rest)]


def _waiting_lines(waiting: Iterable[WaitingView], width: int | None) -> Iterator[Line]:
    groups: dict[tuple[str, int | None], list[WaitingView]] = {}
    for each in in_queue_order(waiting):
        groups.setdefault((each.reason, each.priority), []).append(each)
    for (reason, priority), alike in groups.items():
        names = ", ".join(
            f"#{each.position} {each.owner}" if each.position else each.owner
            for each in alike[:_MOST_ALIKE_NAMED]
        )
        if len(alike) > _MOST_ALIKE_NAMED:
            names += f" and {len(alike) - _MOST_ALIKE_NAMED} more"
        if priority is not None:
            names += f", at priority {priority}"
        if waits := [each.seconds for each in alike if each.seconds is not None]:
            names += f", for {'up to ' * (len(alike) > 1)}{lasting(max(waits))}"
        yield from _toned(names, width, Tone.PLAIN, "  ")
        yield from _toned(reason, width, Tone.ADVICE, "    ")


def _totals(overview: Overview) -> str:
    cards = overview.cards
    parts = []
    if bookable := sum(card.bookable_mib or 0 for card in cards):
        booked = sum(card.booked_mib or 0 for card in cards)
        parts.append(f"{booked} of {bookable} MiB booked")
    if lost := sum(card.idle_out_of_service_mib for card in cards):
        parts.append(f"{lost} more out of service")
    if measured := [card.used_mib for card in cards if card.used_mib is not None]:
        some = f" on the {len(measured)} measured" if len(measured) < len(cards) else ""
        parts.append(f"{sum(measured)} used{some}")
    counts = {
        "of unknown size": sum(card.bookable_mib is None for card in cards),
        "oversold": sum(card.oversold for card in cards),
        "unhealthy": sum(card.fault is not None for card in cards),
        "cordoned": sum(card.cordoned for card in cards),
    }
    counts |= Counter(f"on a node that is {c.node_closed}" for c in cards if c.node_closed)
    parts += [f"{count} {words}" for words, count in counts.items() if count]
    text = counted(len(cards), "card") + (f": {', '.join(parts)}." if parts else ".")
    tenants = [tenant for card in cards for tenant in card.tenants]
    if idle := {(t.owner, t.container) for t in tenants if t.idle}:
        held = sum(t.booked_mib or 0 for t in tenants if t.idle)
        text += f" {counted(len(idle), 'tenant')} idle, with {held} MiB."
    if smaller := {(t.owner, t.container) for t in tenants if t.suggested_mib is not None}:
        text += f" {counted(len(smaller), 'tenant')} could be smaller."
    return text + (f" {len(overview.waiting)} waiting." if overview.waiting else "")


def _toned(text: str, width: int | None, tone: Tone, lead: str = "") -> list[Line]:
    return [Line(each, tone) for each in wrapped(text, width, lead, " " * len(lead))]
