"""Programs built on libcudart, which only a real driver can run."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.skipif(
    "GPUSLICE_TEST_CARD" not in os.environ, reason="needs a real card: make test-gpu"
)

LIMIT = 4096
ALLOCATORS = ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]
HERE = Path(__file__).parent


@pytest.fixture(scope="module", params=["legacy", "per-thread"])
def nvcc_program(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("nvcc") / "runtime"
    flags = ["-arch=native", f"--default-stream={request.param}"]
    subprocess.run(["nvcc", *flags, HERE / "runtime.cu", "-o", path], check=True)
    return path


@pytest.mark.parametrize("way", ["plain", "async", "array"])
def test_a_program_built_with_nvcc(rig, nvcc_program, way):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([nvcc_program, way], env=rig.limited(LIMIT), **pipes) as program:
        printed = program.stdout.readline()
        assert printed, program.wait()
        pieces, used, total = map(float, printed.split())
        assert (used, total) == (rig.host_mib(SimpleNamespace(popen=program)), LIMIT)
    assert LIMIT - 192 < used <= LIMIT
    assert pieces >= 20


def test_nvidia_smi_shows_the_limit_and_the_workloads_usage(rig):
    environment = rig.limited(LIMIT)
    process, neighbour = rig.with_context(environment), rig.with_context(rig.bare())
    assert min(process("alloc(500 * MIB)"), neighbour("alloc(1000 * MIB)")) > 0
    query = ["--query-gpu=memory.total,memory.used", "--format=csv,noheader,nounits"]
    printed = subprocess.check_output(["nvidia-smi", *query], env=environment, text=True)
    total, used = map(int, printed.split(","))
    assert total == LIMIT
    assert abs(used - rig.host_mib(process)) < 1


@pytest.mark.parametrize("share", ["", 50], ids=["uncapped", "capped"])
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_pytorch(rig, allocator, share):
    process = rig.start({**rig.limited(LIMIT, share), "PYTORCH_CUDA_ALLOC_CONF": allocator})
    process(
        f"sys.path.append({str(HERE)!r}) or globals().update(work=__import__('torch_workload'))"
    )
    assert process("work.product(), work.product(replays=10)") == (256, 2560)
    assert process("work.fill()") in range(LIMIT - 1536, LIMIT)
    assert process("work.seen()") == (rig.host_mib(process), LIMIT)
    assert rig.host_mib(process) <= LIMIT
    assert process("work.empty() or work.product()") == 256
    assert process("work.seen()")[0] == rig.host_mib(process) < 2048
