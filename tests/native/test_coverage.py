"""Every call in NVIDIA's cuda.h is either hooked or passed on for a reason that is written down."""

import re
import tomllib

from gpuslice.limiter.files import library
from tests.conftest import CHECKOUT
from tests.native.conftest import nvidia_header, output

PASSED_ON = tomllib.loads((CHECKOUT / "native/limiter/hooks/passed_on.toml").read_text())["calls"]
COPIES = dict(
    re.findall(r"X\((cu\w+), (\d)\)", (CHECKOUT / "native/limiter/hooks/copies.h").read_text())
)


def cuda_h():
    header = nvidia_header("nvidia-cuda-runtime", "cuda.h")
    return output("cc", "-E", "-P", "-D__CUDA_API_VERSION_INTERNAL", "-xc", header)


def declared_calls():
    return set(re.findall(r"\bCUresult\s+(cu\w+)\s*\(", cuda_h()))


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
    assert {*re.findall(r"X\((cu\w+)\)", table), *COPIES} == hooked_calls() <= declared_calls()


def test_a_copy_is_passed_on_with_all_its_arguments():
    declared = dict(re.findall(r"\bCUresult\s+(cu\w+)\s*\(([^;]*)\)\s*;", cuda_h()))
    word = r".*\*.*|(unsigned( \w+)*|size_t|CU(deviceptr|array|context|stream)) \w+"
    for call, words in COPIES.items():
        parameters = [each.strip() for each in declared[call].split(",")]
        assert int(words) == max(6, len(parameters)), call
        assert all(re.fullmatch(word, each) for each in parameters), call
