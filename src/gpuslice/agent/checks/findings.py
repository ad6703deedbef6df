"""What a check says. The field names are part of the stored format."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from msgspec import Struct

FINDINGS = "gpuslice.io/findings"  # on the agent's Lease


class Status(enum.StrEnum):
    """How a check came out, from the worst down."""

    PROBLEM = "problem"
    WARNING = "warning"
    UNKNOWN = "unknown"
    OK = "ok"


class Finding(Struct, frozen=True, omit_defaults=True):
    """One check's result. It names no node, UUID or pid, so alike nodes give equal findings."""

    check: str
    status: Status
    found: str
    fix: str | None = None


class NodeFindings(Struct, frozen=True, kw_only=True):
    VERSION: ClassVar[int] = 1
    handover: str
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Check:
    name: str

    def ok(self, found: str) -> Finding:
        return Finding(self.name, Status.OK, found)

    def warning(self, found: str, fix: str) -> Finding:
        return Finding(self.name, Status.WARNING, found, fix)

    def problem(self, found: str, fix: str) -> Finding:
        return Finding(self.name, Status.PROBLEM, found, fix)

    def unknown(self, found: str, fix: str) -> Finding:
        return Finding(self.name, Status.UNKNOWN, found, fix)


def few(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
