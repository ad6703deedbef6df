"""The names of the card-time metrics, which the agent exports and `report` asks Prometheus for."""

import re
from collections.abc import Iterable

from gpuslice.core.model.errors import InputError

BOOKED = "gpuslice_pod_booked_card_seconds_total"
USED = "gpuslice_pod_used_card_seconds_total"
UNMEASURED = "gpuslice_pod_unmeasured_card_seconds_total"
SINCE = "gpuslice_pod_counted_since_timestamp_seconds"
UNTIL = "gpuslice_pod_counted_until_timestamp_seconds"

DEFAULT_POD_LABELS = "team,project,app,app.kubernetes.io/name"

_LABEL_KEY = re.compile(r"([-.a-z0-9]{1,253}/)?[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", re.ASCII)


def metric_label(key: str) -> str:
    """The label of our metrics that has a pod's label `key`."""
    if not _LABEL_KEY.fullmatch(key):
        raise InputError(f"{key[:80]!r} is not the key of a label; write one like team or a.io/b")
    return "label_" + re.sub(r"\W", "_", key)


def distinct_keys(keys: Iterable[str]) -> tuple[str, ...]:
    found: dict[str, str] = {}
    for key in keys:
        if (other := found.setdefault(label := metric_label(key), key)) != key:
            raise InputError(f"the labels {other} and {key} would both be {label}; leave one out")
    return tuple(found.values())
