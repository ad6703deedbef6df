"""doctor's findings as text for 80 columns."""

import textwrap

from gpuslice.agent.checks.findings import Status, few
from gpuslice.cli.output import plain
from gpuslice.views.doctor.asking import CLUSTER
from gpuslice.views.doctor.report import Entry, Report

_WIDTH = 80
_INDENT = " " * 9


def as_text(report: Report) -> str:
    """The report as text, with the worst findings last, where they stay on the screen."""
    lines = [plain(f"Checked the {report.mode} {report.source}."), ""]
    for status in reversed(Status):
        for entry in (each for each in report.findings if each.status is status):
            lines += _lines(entry, [] if report.mode == "machine" else entry.subjects)
    problems, warnings, unknown, fine = map(report.count, Status)
    summary = f"Problems: {problems}. Warnings: {warnings}. Unknown: {unknown}. Fine: {fine}."
    return "\n".join([*lines, "", summary])


def _lines(entry: Entry, subjects: list[str]) -> list[str]:
    label = entry.status.ljust(len(_INDENT))
    named = [] if subjects == [CLUSTER] else subjects
    if entry.status is Status.OK:
        where = f" ({few(named, 1)})" if named else ""
        return _wrapped(label, f"{entry.check}{where}: {entry.found}")
    return [
        "",
        *_wrapped(label, f"{entry.check}: {few(named, 5)}" if named else entry.check),
        *_wrapped(_INDENT, entry.found),
        *(_wrapped(_INDENT, f"Fix: {entry.fix}") if entry.fix else []),
    ]


def _wrapped(start: str, text: str) -> list[str]:
    """Wraps text, keeping paths and settings whole so that they can be copied."""
    return textwrap.wrap(
        plain(text),
        _WIDTH,
        initial_indent=start,
        subsequent_indent=_INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )
