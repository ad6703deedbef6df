"""The accounts as Prometheus's series."""

from collections.abc import Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from gpuslice.agent.chargeback.accounts import Account
from gpuslice.kube import card_time

_FIELDS = {
    "booked": (card_time.BOOKED, "Card-seconds that the pod has booked."),
    "used": (card_time.USED, "Card-seconds that the pod has used."),
    "unmeasured": (card_time.UNMEASURED, "Booked card-seconds in which its use was not known."),
    "since": (card_time.SINCE, "When the pod's counters were zero."),
    "until": (card_time.UNTIL, "The time up to which the pod's counters have counted."),
}


def account_metrics(node: str, accounts: Iterable[Account]) -> Iterator[Metric]:
    labelled = [(_labels(node, each), each) for each in accounts]
    for field, (name, meaning) in _FIELDS.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(name, meaning)
        for labels, account in labelled:
            family.add_sample(name, labels, getattr(account, field))
        yield family


def _labels(node: str, account: Account) -> dict[str, str]:
    namespace, _, name = account.pod.rpartition("/")
    return {
        "node": node,
        "namespace": namespace,
        "pod": name,
        "model": account.model,
        # With the time, a pod that is counted anew after a wiped disk gets new series.
        "account": f"{account.uid}-{account.since:.3f}",
        **{card_time.metric_label(key): value for key, value in account.labels.items()},
    }
