"""A report: the card-hours of each namespace, pod, model or label value. Its names are public."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct

from gpuslice.core.model.errors import InputError
from gpuslice.kube import card_time
from gpuslice.views.report import queries
from gpuslice.views.report.period import Period, as_text
from gpuslice.views.report.prices import Prices
from gpuslice.views.report.prometheus import Prometheus

_GROUPS = {"namespace": ("namespace",), "pod": ("namespace", "pod"), "model": ("model",)}
_COUNTERS = (card_time.BOOKED, card_time.USED, card_time.UNMEASURED)
_SCRAPED_WITHIN_SECONDS = 600
_DIGITS = 6


class Row(Struct, frozen=True):
    name: str | None  # None for the pods that lack the label, and for the total
    booked_card_hours: float
    used_card_hours: float
    unmeasured_card_hours: float
    cost: float | None  # None unless each of its models has a price


class Report(Struct, frozen=True, kw_only=True):
    since: str
    until: str
    by: str
    rows: list[Row]
    total: Row
    notes: list[str]


@dataclass(frozen=True)
class Item:
    """One row's card-hours on one model."""

    name: str
    model: str
    booked: float
    used: float
    unmeasured: float


def labels_for(by: str) -> tuple[str, ...]:
    if by.startswith("label="):
        return (card_time.metric_label(by.removeprefix("label=")),)
    if by not in _GROUPS:
        raise InputError(f"--by is {by[:80]!r}; write namespace, pod, model or label=KEY")
    return _GROUPS[by]


def build_report(prometheus: Prometheus, period: Period, by: str, prices: Prices) -> Report:
    items = list(_items(prometheus, period, labels_for(by)))
    notes = list(_gaps(prometheus, period, found_any=bool(items)))
    if {item.name for item in items} == {""}:
        notes.append(
            f"No pod was counted with the label {by.removeprefix('label=')}. Agents export only "
            "the labels in the chart's metrics.podLabels."
        )
    notes += [f"Prometheus warns: {each}" for each in dict.fromkeys(prometheus.warnings)]
    return report_of(items, period, by, prices, notes)


def report_of(
    items: Sequence[Item], period: Period, by: str, prices: Prices, notes: list[str]
) -> Report:
    by_name: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        by_name[item.name].append(item)
    price_of = {model: prices.of(model) for model in sorted({item.model for item in items})}
    rows = [_row(name or None, own, price_of) for name, own in by_name.items()]
    if prices and (unpriced := [model for model, price in price_of.items() if price is None]):
        notes.append(f"No --price fits {', '.join(unpriced)}, so rows that have it show no cost.")
    return Report(
        since=as_text(period.start),
        until=as_text(period.end),
        by=by,
        rows=sorted(rows, key=lambda row: (-row.booked_card_hours, row.name or "")),
        total=_row(None, items, price_of) if items or prices else Row(None, 0.0, 0.0, 0.0, None),
        notes=notes,
    )


def _items(prometheus: Prometheus, period: Period, labels: Sequence[str]) -> Iterator[Item]:
    # Without honor_labels, ours are renamed so, and `namespace` and `pod` are the agent's own.
    by = list(dict.fromkeys((*labels, *(f"exported_{each}" for each in labels), "model")))
    hours: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * len(_COUNTERS))
    for column, counter in enumerate(_COUNTERS):
        for series in prometheus.ask(queries.card_seconds(counter, by, period), period.now):
            has = series.metric.get
            name = "/".join(has(f"exported_{each}") or has(each, "") for each in labels)
            hours[name, has("model", "")][column] += series.value[1] / 3600
    return (Item(*key, *figures) for key, figures in hours.items() if any(figures))


def _gaps(prometheus: Prometheus, period: Period, found_any: bool) -> Iterable[str]:
    def scraped(start: int, end: int) -> bool:
        return bool(prometheus.ask(queries.agents_scraped(start, end), period.now))

    if not (found_any or scraped(period.start, period.end)):
        raise InputError(
            f"{prometheus.name} has no metrics of gpuslice's agents from {as_text(period.start)} "
            f"to {as_text(period.end)}; have it scrape them, as the chart's metrics.podMonitor does"
        )
    if not scraped(period.start - _SCRAPED_WITHIN_SECONDS, period.start):
        yield "Prometheus has no data from the start of this period, so early pods may be missing."
    # A later scrape makes up for a gap, since the agents go on counting.
    if not scraped(period.end - _SCRAPED_WITHIN_SECONDS, queries.horizon_of(period)):
        yield "Prometheus has no data from the end of this period, so its last part is missing."


def _row(name: str | None, items: Sequence[Item], price_of: Mapping[str, float | None]) -> Row:
    def total(figures: Iterable[float]) -> float:
        return round(sum(figures, 0.0), _DIGITS)

    costs = [price * each.booked for each in items if (price := price_of[each.model]) is not None]
    return Row(
        name,
        total(each.booked for each in items),
        total(each.used for each in items),
        total(each.unmeasured for each in items),
        total(costs) if len(costs) == len(items) else None,
    )
