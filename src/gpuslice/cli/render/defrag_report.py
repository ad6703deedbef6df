"""`gpuslice defrag` as text."""

from gpuslice.cli.output import plain, table
from gpuslice.cluster.waiting import listed
from gpuslice.core.model.units import counted
from gpuslice.views.defrag.report import Report

_MOST_STAYING = 20


def as_text(report: Report, is_applied: bool) -> str:
    parts = []
    if report.moves:
        moves = [(each.pod, str(each.source), str(each.to)) for each in report.moves]
        parts.append(table(("POD", "FROM", "TO"), moves))
    if report.staying:
        rows = [
            (each.pod, each.node, ", ".join(map(str, each.cards)) or None, each.reason)
            for each in report.staying[:_MOST_STAYING]
        ]
        more = len(report.staying) - len(rows)
        rest = f"\nand {more} more, which -o json lists" if more else ""
        parts.append(table(("CANNOT MOVE", "NODE", "CARDS", "BECAUSE"), rows) + rest)
    lines = [_summary(report, is_applied)]
    if report.shortfall:
        lines.append(f"{'Stopped' if is_applied else 'Not possible'}: {report.shortfall}.")
    return "\n\n".join([*parts, "\n".join(map(plain, filter(None, lines)))])


def _summary(report: Report, is_applied: bool) -> str:
    room = listed([f"{each.pod} on {each.at}" for each in report.room]) if report.room else ""
    moves = counted(len(report.moves), "move")
    if not report.moves:
        if room:
            return f"There is room already for {room}."
        if is_applied:
            return "Nothing was moved."
        return "" if report.shortfall else "No moves that are allowed would gain anything."
    if room:
        return f"{moves} would make room for {room}. Add --apply to move the pods."
    gains = [counted(report.freed_cards, "card")] if report.freed_cards > 0 else []
    if nodes := report.freed_nodes:
        gains.append(f"{counted(len(nodes), 'node')} ({listed(nodes)})")
    if is_applied:
        return f"{moves} freed {' and '.join(gains)}." if gains else f"Made {moves}."
    return f"{moves} would free {' and '.join(gains)}. Add --apply to move the pods."
