"""Finds whatever looks like a request in an object, and follows it to the pods.

No kind has to say where a request may stand. The key of each is replaced by an equal string of
its own, and one that does not turn up in a pod template was written where nothing reads it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from gpuslice.core.model.errors import InputError
from gpuslice.dialects.stray import looks_like_request, nearest
from gpuslice.files.documents import parse_settings
from gpuslice.kube.objects import Pod

Path = tuple[str | int, ...]

_AMOUNT = re.compile(r"\s*([0-9]*\.?[0-9]+\s*[a-z%]{0,3}\s*$|\{\{|\$)", re.IGNORECASE)
_NOTHING = re.compile(r"\s*(0*\.?0*|false|none|no|off)\s*", re.IGNORECASE)
_COUNTS = ("count", "number", "num", "quantity", "amount", "limit", "memory", "value", "enabled")
_NAMES = ("name", "path", "resourceName")
_CLAIMS = re.compile(r"resourceclaim(template)?(name)?|deviceclassname", re.IGNORECASE)
_RESOURCES = re.compile(r"(limits?|requests?|resources?)$", re.IGNORECASE)
_ABOUT_NODES = re.compile(
    r"selectors?$|matchlabels|nodelabels|quotas?$|^(hard|capacity|allocatable)$", re.IGNORECASE
)
_UNWRITTEN = ("managedFields", "kubectl.kubernetes.io/last-applied-configuration")
_NODE_LABELS = "nvidia.com/gpu."
_HELM_VALUES = ("values", "valuesContent")
_IS_MANIFEST = re.compile(
    r"""(?<![\w.])(limits|requests|annotations)\\?["']?\s*[:=]|resources[./]limits|--limits"""
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.\\/~-])([a-z][\w.\\/~-]{2,200})["']?\s{0,9}[:=]\s{0,9}\\?["']?"""
    r"(?=[0.]*[1-9]|\{\{|\$)",
    re.IGNORECASE,
)
_SHORTEST_TEXT = len("gpu=1")
_WORD = re.compile(r"[\w./-]+")


class Sign(Enum):
    REQUEST = auto()
    HINT = auto()  # a bare word such as `gpus`, which may only repeat the request beside it
    COPY = auto()  # on the workload's own metadata, where it may repeat its template's
    UNKEYED = auto()  # in a list or a string, and not the key of a map
    CLAIM = auto()
    TEXT = auto()  # in a manifest inside a string, whose pods someone else will create


class Found(NamedTuple):
    mark: str  # told apart from equal strings by its identity
    key: str
    path: Path
    sign: Sign = Sign.REQUEST

    @property
    def where(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        return "".join(steps).removeprefix(".") or "the top level"


class _Key(Enum):
    PLAIN = auto()
    REQUEST = auto()
    RESOURCES = auto()
    LABELS = auto()
    ANNOTATIONS = auto()
    ABOUT_NODES = auto()
    CLAIM = auto()
    UNWRITTEN = auto()


_PLAIN, _REQUEST = _Key.PLAIN, _Key.REQUEST
_MAPS = (_Key.RESOURCES, _Key.LABELS, _Key.ANNOTATIONS)


def marked(value: Any, found: list[Found], path: Path = (), under: _Key = _PLAIN) -> Any:
    """A copy in which each request has a mark, which is added to `found`."""
    if isinstance(value, list):
        return [marked(item, found, (*path, at), under) for at, item in enumerate(value)]
    if isinstance(value, str) and len(value) >= _SHORTEST_TEXT:
        _search_text(value, found, path, under)
    if not isinstance(value, dict):
        return value
    copy = {}
    for key, item in value.items():
        sort, before = _sort_of(key), len(found)
        if item == "" and under is _Key.RESOURCES:  # as YAML reads `{nvidia.com/gpu:1}`
            _search_text(key, found, path, under)
        if sort is _REQUEST and (sign := _sign_of(key, item, path, under)):
            found.append(Found(mark := _fresh(key), key, path, sign))
            if not isinstance(item, dict | list):  # or else it is no amount, and must not arrive
                copy[mark] = item
        elif sort is _Key.CLAIM and isinstance(item, str) and under is not _Key.ANNOTATIONS:
            copy[key] = _fresh(item)
            found.append(Found(copy[key], f"{key} {item}", path, Sign.CLAIM))
        elif sort is _Key.UNWRITTEN or (key == "status" and not path):
            copy[key] = item
        else:
            copy[key] = marked(item, found, (*path, key), sort)
            if len(found) > before and sort in _MAPS and not isinstance(item, dict):
                del copy[key]  # without it, the pod can be read and shown as invalid
    if path and isinstance(path[-1], int):
        _search_pair(value, found, path, under)
    return copy


def marks_in(pod: Pod) -> Iterator[str]:
    """The strings in the places where a pod's requests are read, or refused by name."""
    yield from pod.metadata.annotations
    yield from pod.metadata.labels
    for container, _ in pod.containers():
        yield from container.resources.limits
        yield from container.resources.requests
    for claim in pod.spec.resource_claims:
        yield from (claim.resource_claim_name, claim.resource_claim_template_name)


def _fresh(text: str) -> str:
    return f"{text} "[:-1]


@lru_cache(maxsize=4096)
def _sort_of(key: object) -> _Key:
    if not isinstance(key, str):
        return _PLAIN
    if key in _UNWRITTEN:
        return _Key.UNWRITTEN
    if looks_like_request(key):
        return _REQUEST
    if _ABOUT_NODES.search(key):
        return _Key.ABOUT_NODES
    if _CLAIMS.fullmatch(key):
        return _Key.CLAIM
    if _RESOURCES.search(key):
        return _Key.RESOURCES
    if key.lower().endswith("labels"):
        return _Key.LABELS
    return _Key.ANNOTATIONS if key.lower().endswith("annotations") else _PLAIN


def _sign_of(key: str, value: Any, path: Path, under: _Key) -> Sign | None:
    if under is _Key.ABOUT_NODES or not _is_something(value):
        return None
    if under is _Key.LABELS and key.startswith(_NODE_LABELS):
        return None
    is_bare = "/" not in key and not nearest(key)
    if under is _Key.RESOURCES:
        return Sign.HINT if is_bare and path[-1] == "resources" else Sign.REQUEST
    is_amount = isinstance(value, dict | list) or _AMOUNT.match(str(value))
    if under is _Key.LABELS or under is _Key.ANNOTATIONS:
        is_meant = nearest(key) or (under is _Key.ANNOTATIONS and not is_bare)
        return Sign.COPY if is_amount and is_meant else None
    if is_bare:
        return Sign.HINT if is_amount or re.search("[1-9]|True|^all$", str(value)) else None
    return Sign.REQUEST if is_amount else None


def _is_something(value: Any) -> bool:
    if isinstance(value, dict):
        counts = (value[key] for key in _COUNTS if key in value)
        return value.get("enabled") is not False and any(map(_is_something, counts))
    return bool(value) and not _NOTHING.fullmatch(str(value))


def _search_text(text: str, found: list[Found], path: Path, under: _Key) -> None:
    if under is _Key.RESOURCES:
        # Alone in a list, a name selects a resource. Only `limits` could mean to ask for it.
        if re.search(r"[:=\s]", text) or str(path[-1 - isinstance(path[-1], int)]) != "resources":
            words = (each for each in _WORD.findall(text) if looks_like_request(each))
            found += [Found(_fresh(word), word, path, Sign.UNKEYED) for word in words][:1]
    elif path and path[-1] in _HELM_VALUES:
        with suppress(InputError):
            for values in parse_settings(text.encode(errors="replace"), ""):
                if isinstance(values, dict):
                    marked(values, found, path)
            return
    if _IS_MANIFEST.search(text):
        names = (_unescaped(each[1]) for each in _ASSIGNMENT.finditer(text))
        keys = (name for name in names if looks_like_request(name))
        key = next((each for each in keys if "/" in each or nearest(each) == each), None)
        if key:
            found.append(Found(text, key, path, Sign.TEXT))
    if claim := re.search(r"""resourceClaim(Template)?Name(?=\\?["']?\s*:)""", text):
        found.append(Found(text, claim[0], path, Sign.TEXT))


def _search_pair(pair: dict[Any, Any], found: list[Found], path: Path, under: _Key) -> None:
    """An item of a list may give a key and its value, as Helm's parameters and patches do."""
    if "value" not in pair and "quantity" not in pair and "count" not in pair:
        return
    name = _unescaped(next((str(pair[key]) for key in _NAMES if key in pair), ""))
    names = [name] if "/" in name else name.split(".") if "helm" in path else []
    value = next(str(pair[key]) for key in ("value", "quantity", "count") if key in pair)
    is_amount = _is_something(value) and (_AMOUNT.match(value) or value == "true")
    if is_amount and under is not _Key.ABOUT_NODES and any(map(looks_like_request, names)):
        found.append(Found(_fresh(name), name, path, Sign.UNKEYED))


def _unescaped(name: str) -> str:
    return name.replace("\\", "").replace("~1", "/")
