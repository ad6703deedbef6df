"""The stretch of time that a report covers."""

from dataclasses import dataclass
from datetime import UTC, datetime

from gpuslice.core.model.errors import InputError
from gpuslice.local.durations import written_seconds


@dataclass(frozen=True)
class Period:
    """In Unix seconds."""

    start: int
    end: int
    now: int


def period_of(since: str, until: str | None, now: int) -> Period:
    start = _moment("--since", since, now)
    end = now if until is None else min(now, _moment("--until", until, now))
    if start >= end:
        raise InputError(f"--since is {since!r}, which is not before {as_text(end)}")
    return Period(start, end, now)


def as_text(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _moment(flag: str, text: str, now: int) -> int:
    if (ago := written_seconds(text)) is not None:
        found = now - ago
    else:
        try:
            date = datetime.fromisoformat(text)
        except ValueError:
            raise InputError(
                f"{flag} is {text[:40]!r}; write a time ago like 90m, 12h or 7d, or a date like "
                "2026-03-01 or 2026-03-01T08:00+01:00"
            ) from None
        found = date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    if found < 0:
        raise InputError(f"{flag} is {text[:40]!r}, which is before 1970")
    return int(found)
