"""The PromQL for a period's card-seconds.

`increase` would miss all that an account has counted before its first sample, and extrapolate. An
account starts at zero and never falls, so its part of a period is its value at the end, less that
at the start.
"""

from collections.abc import Sequence

from gpuslice.kube.card_time import SINCE, UNTIL
from gpuslice.views.report.period import Period

_AGENT = "gpuslice_agent_ready"
_NEAR_SECONDS = 86400  # samples this far outside a period still tell of its edges


def horizon_of(period: Period) -> int:
    """The time of the last samples that are read."""
    return min(period.now, period.end + _NEAR_SECONDS)


def card_seconds(counter: str, by: Sequence[str], period: Period) -> str:
    """`by` includes the model. An account is scraped under several `instance`s, and counts once."""
    account = ", ".join(("account", *by))
    horizon = horizon_of(period)

    def first(metric: str, edge: int) -> str:
        return f"min by ({account}) (min_over_time({_between(metric, edge, horizon)}))"

    def at(edge: int) -> str:
        """On the line from the account's opening to its first sample after `edge`, but no less
        than its last sample before. That is exact while the rate is steady, as a booking's is."""
        since, until = first(SINCE, edge), first(UNTIL, edge)
        part = f"clamp(({edge} - {since}) / clamp_min({until} - {since}, 0.001), 0, 1)"
        before = f"max_over_time({_between(counter, edge - _NEAR_SECONDS, edge)})"
        return f"max by ({account}) ({first(counter, edge)} * {part} or {before})"

    at_end = f"max by ({account}) (max_over_time({_between(counter, period.start, period.end)}))"
    if period.end < horizon:
        at_end = f"({at(period.end)} or {at_end})"
    return f"sum by ({', '.join(by)}) (clamp_min({at_end} - {at(period.start)}, 0))"


def agents_scraped(start: int, end: int) -> str:
    return f"count(last_over_time({_between(_AGENT, start, end)}))"


def _between(metric: str, start: int, end: int) -> str:
    return f"{metric}[{end - start}s] @ {end}"
