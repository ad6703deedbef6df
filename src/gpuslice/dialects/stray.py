"""What looks like a request for an accelerator, whether or not a dialect reads it.

It errs towards yes: a false alarm costs a look, and a request passed over makes a number untrue.
"""

import difflib
import re
import unicodedata
from functools import lru_cache

from gpuslice.dialects import native
from gpuslice.dialects.pods import FOREIGN

_REQUESTS = tuple(
    key
    for dialect in (native.DIALECT, *FOREIGN)
    for key in (*dialect.limits, *dialect.asking_annotations)
    if key != native.CLAIMED_GPU
)
_OTHER_MAKERS = re.compile(
    r"(amd\.com/(gpu|[cdqst]px_nps)|(gpu|npu|fpga|accel)\.intel\.com/|habana\.ai/|google\.com/tpu|"
    r"cloud-tpus\.google\.com/|aws\.amazon\.com/neuron|huawei\.com/(ascend|npu)|"
    r"(cambricon|hygon|mthreads|metax-tech|kunlunxin|enflame|birentech|tenstorrent|xilinx)\.com/|"
    r"(iluvatar|graphcore|furiosa|rebellions)\.ai/|qualcomm\.com/qaic|ibm\.com/(spyre|aiu))"
)
# NVIDIA's other resources are cards under another name, such as nvidia.com/A100.
_NVIDIAS_NETWORK = re.compile(r"rdma|roce|sriov|hostdev|mlnx|nics?\b|\bib|net|bf\d?_|imex")
_ACCELERATOR = re.compile(r"gpu|cuda|\b(v?[tnx]pus?|v?mlu|dcu|gcu|fpga|mig|accelerators?)\b")
# Without a domain, only these ask. `gpuType` or `gpu-operator` do not.
_BARE = re.compile(
    r"(num|n)?(nvidia(com)?)?v?gpus?(count|num(ber)?|mem(ory)?(mi?b|gi?b)?|cores?|fraction|limit)?"
)
_NOT_A_KEY = re.compile(r"\S\s+\S.*\s|\n")
_LONGEST_KEY = 320


@lru_cache(maxsize=4096)
def looks_like_request(key: str) -> bool:
    """By the key alone. Whoever asks knows whether it stands where a selector or a quota would."""
    if len(key) > _LONGEST_KEY or _NOT_A_KEY.search(key):
        return False
    plain = _plain(key)
    domain, _, name = plain.rpartition("/")
    if nearest(key) or _OTHER_MAKERS.match(plain):
        return True
    if not domain:
        return bool(_BARE.fullmatch(_letters(name)))
    if domain == "nvidia.com":
        return not _NVIDIAS_NETWORK.search(name) or "gpu" in name
    return bool(_ACCELERATOR.search(name.replace("_", "-")))


@lru_cache(maxsize=4096)
def nearest(key: str) -> str | None:
    """The request that this key is, or is a slip of the hand away from."""
    by_letters = {_letters(each): each for each in _REQUESTS}
    close = difflib.get_close_matches(_letters(_plain(key)), by_letters, n=1, cutoff=0.84)
    return by_letters[close[0]] if close else None


def _plain(key: str) -> str:
    return unicodedata.normalize("NFKC", key).strip().lower()


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text)
