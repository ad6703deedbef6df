"""The scheduler's metrics: its decisions, and its view of the cluster.

Cards and containers are left to the agents, so that a scrape grows only with the nodes.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.kube.monitoring import counter, gauge
from gpuslice.scheduler.chooser import Reason
from gpuslice.scheduler.frontends.decisions import BUCKET_SECONDS, Decisions, Outcome, Verb
from gpuslice.scheduler.watches import Scheduler

_BOUNDS = (*(str(float(bound)) for bound in BUCKET_SECONDS), "+Inf")


class SchedulerMetrics:
    def __init__(
        self,
        scheduler: Scheduler,
        decisions: Decisions,
        has_certificate: Callable[[], bool] = lambda: True,
    ) -> None:
        self._has_certificate = has_certificate
        self._scheduler = scheduler
        self._decisions = decisions
        self._oversold = _Oversold(scheduler.reservations.ledger)

    def is_ready(self) -> bool:
        return self._scheduler.is_ready() and self._has_certificate()

    def collect(self) -> Iterator[Metric]:
        meaning = "1 once the scheduler has read the whole cluster."
        yield gauge("gpuslice_scheduler_ready", meaning, (), [((), self.is_ready())])
        meaning = "1 on the replica that places pods."
        yield gauge("gpuslice_scheduler_leading", meaning, (), [((), self._scheduler.leads())])
        yield from _about_decisions(self._decisions)
        if self.is_ready():
            yield from self._about_cluster()

    def _about_cluster(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        yield gauge(
            "gpuslice_scheduler_waiting_pods",
            "Pods that were refused and wait for room.",
            (),
            [((), scheduler.extender.count_waiting())],
        )
        yield gauge(
            "gpuslice_scheduler_booked_pods",
            "Pods for which cards are booked or kept clear, bound or not.",
            (),
            [((), scheduler.reservations.ledger.holders)],
        )
        live = scheduler.live_agents()
        yield gauge(
            "gpuslice_scheduler_agent_up",
            "1 if the node's agent renews its Lease and kubelet offers its slots.",
            ("node",),
            (((node,), node in live) for node in scheduler.reservations.cluster.kubelets),
        )
        oversold = self._oversold.by_node()
        yield gauge(
            "gpuslice_scheduler_oversold_cards",
            "Cards that are oversold by the scheduler's ledger.",
            (),
            [((), sum(oversold.values()))],
        )
        yield gauge(
            "gpuslice_scheduler_node_oversold_cards",
            "Oversold cards on each node that has any.",
            ("node",),
            (((node,), cards) for node, cards in oversold.items()),
        )


def _about_decisions(decisions: Decisions) -> Iterator[Metric]:
    """The extender's metrics. Every series starts at 0, or a rate would miss its first event."""
    durations = HistogramMetricFamily(
        "gpuslice_scheduler_decision_duration_seconds",
        "How long the extender took to answer kube-scheduler.",
        labels=("verb",),
    )
    for verb in Verb:
        buckets = list(zip(_BOUNDS, accumulate(decisions.calls[verb]), strict=True))
        durations.add_metric((verb.value,), buckets, decisions.seconds[verb])
    yield durations
    yield counter(
        "gpuslice_scheduler_refusals_total",
        "Calls of filter and bind that the extender refused. A pod counts each time it is tried.",
        ("reason",),
        (((reason.value,), decisions.refusals[reason]) for reason in Reason),
    )
    yield counter(
        "gpuslice_scheduler_binds_total",
        "Calls of bind.",
        ("outcome",),
        (((outcome.value,), decisions.binds[outcome]) for outcome in Outcome),
    )


class _Oversold:
    """Counts each node's oversold cards, looking again only at the nodes that have changed."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._changed = ledger.follow()
        self._cards: dict[str, int] = {}

    def by_node(self) -> dict[str, int]:
        for name in self._changed:
            states = self._ledger.state(name).cards if self._ledger.node(name) else ()
            if cards := sum(state.oversold for state in states):
                self._cards[name] = cards
            else:
                self._cards.pop(name, None)
        self._changed.clear()
        return self._cards
