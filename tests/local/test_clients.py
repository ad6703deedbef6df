"""Unmodified client libraries and tools under `gpuslice run --memory 1Gi`."""

import json
import sys

import pytest

from tests.conftest import CHECKOUT, gpuslice

WITH_A_CONTEXT = """
import subprocess, sys
from cuda.bindings import driver
assert driver.cuInit(0) == (0,)
error, device = driver.cuDeviceGet(0)
error, context = driver.cuCtxCreate(None, 0, device)
assert (error, driver.cuMemAlloc(100 << 20)[0]) == (0, 0)
assert driver.cuMemAlloc(600 << 20)[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
"""


@pytest.fixture
def run(machine):
    # Best fit takes the second card, so a tool that showed the host's first would be caught.
    machine.has(16000, 8000)

    def output(code):
        done = gpuslice(
            *machine.arguments("--memory 1Gi", sys.executable, "-c", WITH_A_CONTEXT + code)
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return output


def test_cuda_bindings(run):
    code = (
        "print(*(n >> 20 for n in (*driver.cuMemGetInfo()[1:], "
        "driver.cuDeviceTotalMem(device)[1])))"
    )
    assert run(code) == "510 1024 1024\n"


def test_nvidia_ml_py(run):
    code = """
import pynvml
pynvml.nvmlInit()
card = pynvml.nvmlDeviceGetHandleByIndex(0)
for version in (None, pynvml.nvmlMemory_v2):
    memory = pynvml.nvmlDeviceGetMemoryInfo(card, version)
    print(pynvml.nvmlDeviceGetCount(), memory.total >> 20, memory.used >> 20, memory.free >> 20)
"""
    assert run(code) == "1 1024 514 510\n" * 2


def test_nvitop(run):
    screen = run("subprocess.run([sys.executable, '-m', 'nvitop', '--once'], check=True)")
    assert "514.0MiB / 1024MiB" in screen


def test_gpustat(run):
    report = run("subprocess.run([sys.executable, '-m', 'gpustat', '--json'], check=True)")
    (card,) = json.loads(report)["gpus"]
    assert (card["index"], card["memory.total"], card["memory.used"]) == (0, 1024, 514)
    assert [process["gpu_memory_usage"] for process in card["processes"]] == [514]


def test_nvitop_lists_simulated_mig_instances():
    on_machine = ("simulate", CHECKOUT / "examples/topology.yaml", "--node", "sliced", "--")
    done = gpuslice(*on_machine, sys.executable, "-m", "nvitop", "--once")
    assert (done.returncode, "3g.20gb" in done.stdout, "19968MiB" in done.stdout) == (0, True, True)
