"""doctor's report, in which equal findings about many nodes or pods are one entry."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from gpuslice.agent.checks.findings import Finding, Status

About = tuple[str, Finding]  # with its subject, such as a node's name


class Entry(Struct, frozen=True):
    """One finding, with all the subjects that it is about. The field names are public."""

    check: str
    status: Status
    subjects: list[str]
    found: str
    fix: str | None


class Report(Struct, frozen=True):
    mode: str
    source: str
    findings: list[Entry]

    def count(self, status: Status) -> int:
        return sum(entry.status is status for entry in self.findings)


def make_report(mode: str, source: str, findings: Iterable[About]) -> Report:
    """Groups findings, the worst first. An OK is dropped where the same check found something."""
    findings = list(findings)
    faulted = {(subject, each.check) for subject, each in findings if each.status is not Status.OK}
    subjects: dict[Finding, set[str]] = defaultdict(set)
    for subject, finding in findings:
        if finding.status is not Status.OK or (subject, finding.check) not in faulted:
            subjects[finding].add(subject)
    entries = [Entry(f.check, f.status, sorted(s), f.found, f.fix) for f, s in subjects.items()]
    return Report(mode, source, sorted(entries, key=lambda each: list(Status).index(each.status)))
