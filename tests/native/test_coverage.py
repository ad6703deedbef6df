"""Every call in NVIDIA's cuda.h is either hooked or passed on for a reason that is written down."""

import re
import tomllib

from gpuslice.limiter.files import library
from tests.conftest import CHECKOUT
from tests.native.conftest import nvidia_header, output

PASSED_ON = tomllib.loads((CHECKOUT / "native/limiter/hooks/passed_on.toml").read_text())["calls"]


def declared_calls():
    header = nvidia_header("nvidia-cuda-runtime", "cuda.h")
    text = output("cc", "-E", "-P", "-D__CUDA_API_VERSION_INTERNAL", "-xc", header)
    return set(re.findall(r"\bCUresult\s+(cu\w+)\s*\(", text))


def hooked_calls():
    return set(re.findall(r" T (cu\w+)", output("nm", "-D", "--defined-only", library())))


def base_name(call):
    return re.sub(r"(_v\d+)?(_pt[sd][zs])?$", "", call)


def test_no_call_is_overlooked():
    declared, hooked = declared_calls(), hooked_calls()
    assert len(declared) > 600
    listed = [f"cu{name}" for group in PASSED_ON for name in group["names"].split()]
    assert all(len(group["reason"]) > 20 for group in PASSED_ON)
    assert len(listed) == len(set(listed))
    # A name stands for all its forms, unless one of them is hooked: then each must be named.
    whole_families = set(listed) - set(map(base_name, hooked))
    overlooked = {c for c in declared - hooked - set(listed) if base_name(c) not in whole_families}
    assert sorted(overlooked) == []
    assert sorted(set(listed) & hooked) == []


def test_every_hook_is_found_by_every_route():
    table = (
        (CHECKOUT / "native/limiter/hooks/calls.h").read_text().partition("#define OTHER_CALLS")[0]
    )
    assert set(re.findall(r"X\((cu\w+)\)", table)) == hooked_calls() <= declared_calls()
