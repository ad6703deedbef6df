"""What looks like a request for an accelerator, whether or not a dialect reads it.

It errs towards yes: a false alarm costs a look, and a request passed over makes a number untrue.
"""

import difflib
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from gpuslice.core.model.units import is_zero
from gpuslice.dialects import native
from gpuslice.dialects.pods import FOREIGN, dialect_of, is_known
from gpuslice.kube.objects import Pod

_DIALECTS = (native.DIALECT, *FOREIGN)
_LIMITS = tuple(key for each in _DIALECTS for key in each.limits if key != native.CLAIMED_GPU)
_ASKING = tuple(key for each in _DIALECTS for key in each.asking_annotations)
_OPTIONS = (*native.ANNOTATIONS, *(key for each in FOREIGN for key in each.option_annotations))
_REQUESTS = (*_LIMITS, *_ASKING)
# Every key that may be a stray has one of these. The chart sends the webhook pods by the same text.
CLUES = (
    "gpu|gup|pgu|nvid|vidia|cuda|lice.io/|tencent.com/v|aliyun.com/g|sh/v?gp|com/priority|accel|"
    "koordinator.sh.{3,4}$|^.{1,5}(mem|frac)|/.{1,5}[-.](mem|num|core|shared)|"
    "(^|[^a-z])(v?[tnx]pus?|v?mlu|dcu|gcu|fpga|mig|aiu|cdi)([^a-z]|$)|"
    "_nps|neuron|ascend|qaic|spyre|habana|cambricon|hygon|mthreads|metax-|kunlunxin|enflame|biren|"
    "tenstorrent|xilinx|iluvatar|graphcore|furiosa|rebellions|vastaitech"
)
_CLUE = re.compile(CLUES)
_SYSTEMS = re.compile(
    r"([-\w]+\.)*(nvidia\.com|hami\.io|4pd\.io|volcano\.sh|koordinator\.sh|tencent\.com|"
    r"aliyun\.com|kai\.scheduler|run\.ai)"
)
_AMOUNT = re.compile(r"\s*(?=[0-9.]*[1-9])[0-9]{0,12}\.?[0-9]{1,12} ?([kmgt]i?b?|%)?\s*", re.I)
_MOST_EXAMINED = 100  # each costs a search for its nearest key
_OTHER_MAKERS = re.compile(
    r"(amd\.com/(gpu|[cdqst]px_nps)|(gpu|npu|fpga|accel)\.intel\.com/|habana\.ai/|google\.com/tpu|"
    r"cloud-tpus\.google\.com/|aws\.amazon\.com/neuron|huawei\.com/(ascend|npu)|"
    r"(cambricon|hygon|mthreads|metax-tech|kunlunxin|enflame|birentech|tenstorrent|xilinx)\.com/|"
    r"(vastaitech|dcu)\.com/|baidu\.com/xpu|"
    r"(iluvatar|graphcore|furiosa|rebellions)\.ai/|qualcomm\.com/qaic|ibm\.com/(spyre|aiu))"
)
# NVIDIA's other resources are cards under another name, such as nvidia.com/A100.
_NVIDIAS_NETWORK = re.compile(r"rdma|roce|sriov|hostdev|mlnx|nics?\b|\bib|net|bf\d?_|imex")
_ACCELERATOR = re.compile(
    r"gpu|cuda|\dg\.\d+gb|\b(v?[tnx]pus?|v?mlu|dcu|gcu|fpga|mig|accelerators?)\b"
)
# Without a domain, only these ask. `gpuType` or `gpu-operator` do not.
_BARE = re.compile(
    r"(num(berof)?|n|request(ed)?)?(nvidia(com)?)?v?gpus?"
    r"(count|num(ber)?|mem(ory)?(mi?b|gi?b)?|cores?|fraction|limits?|requests?|per[a-z]+)?"
)
_NOT_A_KEY = re.compile(r"\S\s+\S.*\s|\n")
_LONGEST_KEY = 320
_FOR_OPERANDS = "management.nvidia.com/gpu"  # the GPU Operator's own pods watch all cards by it
_VM_LABEL = "kubevirt.io/created-by"


class Stray(NamedTuple):
    """A key of a pod that seems to ask for an accelerator, and that no dialect reads there."""

    key: str
    place: str  # such as "the annotation"
    advice: str = ""
    is_resource: bool = False  # so a device plugin may have served it
    is_amount: bool = True  # and not an option
    is_passed_through: bool = False  # an NVIDIA device for a VM, which the driver does not see

    def __str__(self) -> str:
        return self.fact + self.advice

    @property
    def fact(self) -> str:
        return f"gpuslice does not read {self.place} {self.key}"

    @property
    def may_hold_our_cards(self) -> bool:
        is_other = self.is_passed_through or _OTHER_MAKERS.match(_plain(self.key))
        return self.is_resource and not is_other


def strays(pod: Pod) -> list[Stray]:
    """Not the misspelt limits that start like a dialect's, which `pod_request` refuses."""
    if not _may_have_strays(pod):
        return []
    return list(dict.fromkeys([*_of_resources(pod), *_of_annotations(pod), *_of_labels(pod)]))


def _may_have_strays(pod: Pod) -> bool:
    """A quick no for nearly every pod."""
    keys = [*pod.metadata.annotations]
    for container, _ in pod.containers():
        keys += container.resources.limits
        keys += container.resources.requests
    elsewhere = (*pod.spec.resources.limits, *pod.spec.resources.requests, *pod.metadata.labels)
    return any(map(_is_unknown, keys)) or any(map(_has_clue, elsewhere))


def has_accelerator_limit(pod: Pod) -> bool:
    """Whether a dialect reads it or not."""
    limits = (item for each, _ in pod.containers() for item in each.resources.limits.items())
    return any(
        (dialect_of(key) or looks_like_request(key)) and not is_zero(value) for key, value in limits
    )


def idle_options(pod: Pod) -> list[str]:
    """For a pod that asks for no card, the annotations that suggest that it meant to."""
    return [key for key in pod.metadata.annotations if key in _OPTIONS]


@lru_cache(maxsize=4096)
def looks_like_request(key: str) -> bool:
    """By the key alone. Whoever asks knows whether it stands where a selector or a quota would."""
    if not _has_clue(key):
        return False
    plain = _plain(key)
    domain, _, name = plain.rpartition("/")
    if nearest(key) or _OTHER_MAKERS.match(plain):
        return True
    if not domain:
        lacks_slash = re.match(r"nvidia\.com.", name) and _names_accelerator(name)
        return bool(lacks_slash or _BARE.fullmatch(_letters(name)))
    if domain == "nvidia.com":
        return not _NVIDIAS_NETWORK.search(name) or "gpu" in name
    return _names_accelerator(name) or domain.startswith("gpu.")


@lru_cache(maxsize=4096)
def nearest(key: str, among: tuple[str, ...] = _REQUESTS) -> str | None:
    """The known key that this one is, or is a slip of the hand away from."""
    letters = _letters(_plain(key))
    if not _has_clue(key) or letters.startswith("cpu"):
        return None
    by_letters = {_letters(each): each for each in among}
    close = difflib.get_close_matches(letters, by_letters, n=1, cutoff=0.84)
    return by_letters[close[0]] if close else None


def _of_resources(pod: Pod) -> Iterator[Stray]:
    for key in (*pod.spec.resources.limits, *pod.spec.resources.requests)[:_MOST_EXAMINED]:
        if looks_like_request(key):
            yield Stray(
                key, "the pod-level resource", "; move it to a container's resources.limits"
            )
    keys = (
        key
        for container, _ in pod.containers()
        for asked in (container.resources.limits, container.resources.requests)
        for key, value in asked.items()
        if _is_unknown(key) and dialect_of(key) is None and not is_zero(value)
    )
    for key in islice(keys, _MOST_EXAMINED):
        if _OTHER_MAKERS.match(_plain(key)):
            yield Stray(key, "the resource", ", which is another maker's accelerator", True)
        elif not (looks_like_request(key) or _names_accelerator(_plain(key))):
            continue
        elif _VM_LABEL in pod.metadata.labels:
            yield Stray(key, "the resource", ", which is a VM's", True, is_passed_through=True)
        else:
            yield Stray(key, "the resource", _advice(key, _LIMITS), True)


def _of_annotations(pod: Pod) -> Iterator[Stray]:
    annotations = pod.metadata.annotations
    keys = (key for key in annotations if _is_unknown(key) and not key.startswith(native.PREFIX))
    for key in islice(keys, _MOST_EXAMINED):
        (domain, _, name), text = _plain(key).rpartition("/"), annotations[key]
        if domain.endswith("cdi.k8s.io") and not _AMOUNT.fullmatch(text):
            # The container runtime gives the devices that it names.
            if "gpu" in text.replace(_FOR_OPERANDS, ""):
                yield Stray(key, "the annotation", "; ask for the card with a limit")
        elif _AMOUNT.fullmatch(text) and _says_amount(key):
            yield Stray(key, "the annotation", _advice(key, _ASKING))
        elif nearest(key, (*_REQUESTS, *_OPTIONS)) or (
            _SYSTEMS.fullmatch(domain) and _names_accelerator(name)
        ):
            advice = _advice(key, (*_ASKING, *_OPTIONS))
            yield Stray(key, "the annotation", advice, is_amount=False)


def _of_labels(pod: Pod) -> Iterator[Stray]:
    """Labels such as `gpu: "true"` are common, so only one that spells a request counts."""
    labels = pod.metadata.labels
    keys = (key for key, text in labels.items() if _AMOUNT.fullmatch(text) and _has_clue(key))
    for key in islice(keys, _MOST_EXAMINED):
        if nearest(key) or ("/" in key and _says_amount(key) and is_known(key)):
            yield Stray(key, "the label", _advice(key, ()))


def _says_amount(key: str) -> bool:
    """NVIDIA's operators have annotations of their own, so its domain alone is not enough here."""
    return looks_like_request(key) and bool(
        nearest(key) or _names_accelerator(_plain(key)) or _OTHER_MAKERS.match(_plain(key))
    )


def _advice(key: str, read_here: tuple[str, ...]) -> str:
    if meant := nearest(key, read_here) or nearest(key.rpartition("/")[2], read_here):
        return f"; did you mean {meant}?"
    if meant := nearest(key):
        where = "the pod's annotations" if meant in _ASKING else "a container's resources.limits"
        return f"; did you mean {meant}, in {where}?"
    return f"; ask with a limit such as {native.MEMORY}: 8Gi or {native.GPU}: 1"


@lru_cache(maxsize=4096)
def _is_unknown(key: str) -> bool:
    return _has_clue(key) and not is_known(key)


@lru_cache(maxsize=4096)
def _has_clue(key: str) -> bool:
    is_key = len(key) <= _LONGEST_KEY and not _NOT_A_KEY.search(key)
    return is_key and _CLUE.search(_plain(key)) is not None


def _names_accelerator(name: str) -> bool:
    return _ACCELERATOR.search(name.replace("_", "-")) is not None


def _plain(key: str) -> str:
    return unicodedata.normalize("NFKC", key).strip().lower()


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text)
