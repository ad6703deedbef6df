"""The columns of a trace, and what becomes of those that we do not read."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from gpuslice.core.model.errors import InputError

# Each column, with what other traces call it, in lower case and with letters only.
Columns = Mapping[str, str]

_CARD = "(gpu|card|device|accel|cuda)"
_CARD_MEMORY = f"{_CARD}.*(mem|ram|[mg]i?b$)|mem.*{_CARD}|vram|^hbm|framebuffer"
_CARD_MODEL = f"{_CARD}.*(type|model|spec|product|name)"
_WHEN = "(e|t?ed|ion|al)?(at|time.*)?$"
_HOST = {"cpu_milli": "cpu|^cores$", "memory_mib": "^(host|plan|req[a-z]*)?(mem|ram)"}

PODS: Columns = {
    "num_gpu": "",
    "gpu_memory_mib": _CARD_MEMORY,
    "gpu_milli": f"{_CARD}.*(mil|frac|share|percent|pct|ratio$|portion)|^(fraction|share)$",
    "gpu_compute": f"{_CARD}.*(compute|core|sm$)|^compute",
    "gpu_spec": _CARD_MODEL,
    **_HOST,
    "creation_time": f"^(creat|submit|submiss|arriv|start){_WHEN}",
    "deletion_time": f"^(delet|end|finish|stop|complet){_WHEN}|^(duration|lifetime)",
}
QUEUE: Columns = {
    "priority": "^prio",
    "qos": "^qos",
    "team": "^(namespace|tenant)$",
    "gang": "^(gang|podgroup)",
}
NODES: Columns = {
    "sn": "",
    "gpu": "",
    "gpu_memory_mib": _CARD_MEMORY,
    "model": _CARD_MODEL,
    **_HOST,
}
# In Alibaba's trace, and of no use to a replay.
_UNUSED = ("", "name", "pod_phase", "scheduled_time", *QUEUE)
_LIKENESS = 0.85


def unread_columns(header: Sequence[str], columns: Columns) -> list[str]:
    """Refuses one that seems to stand for a missing column, since the result would be wrong."""
    unread = [name for name in header if name not in columns and name not in _UNUSED]
    for name in unread:
        if (meant := _meant(name, columns)) and meant not in header:
            raise InputError(
                f"there is a column {name[:60]!r}; is it {meant}? Give it that name and unit, "
                "or remove it"
            )
    return unread


def _meant(name: str, columns: Columns) -> str | None:
    letters = re.sub("[^a-z]", "", name[:100])
    alike = get_close_matches(name[:100], columns, 1, _LIKENESS)
    called = (column for column, others in columns.items() if others and re.search(others, letters))
    return next(iter(alike), None) or next(called, None)
