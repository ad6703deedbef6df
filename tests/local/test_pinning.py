"""`run` on a machine whose CPUs 0 and 1 are said to be on NUMA nodes 0 and 1."""

import os
import sys
from pathlib import Path

import pytest

from gpuslice.hardware.saved.smi import made_up_uuid
from tests.conftest import GPUSLICE, assert_one_clear_error, gpuslice

CPUS = sorted(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(
    len(CPUS) < 2 or not Path("/proc/self/numa_maps").exists(), reason="needs two CPUs and NUMA"
)
LOOK = """
import os
print(sorted(os.sched_getaffinity(0)), open("/proc/self/numa_maps").readline().split()[1])
"""


@pytest.fixture
def run(machine, tmp_path):
    machine.has(4096, 4096)
    assert gpuslice(*machine.arguments("", "true")).returncode == 0
    (system,) = tmp_path.glob("state/simulated-*/sys/devices/system")
    system.unlink()
    for numa in (0, 1):
        (system / f"node/node{numa}").mkdir(parents=True)
        (system / f"node/node{numa}/cpulist").write_text(f"{CPUS[numa]},9000-9001\n")

    def command(flags, cpus=CPUS, variable=None, cards="0,1"):
        program = ("printenv", variable) if variable else (sys.executable, "-c", LOOK)
        inside = ("env", f"CUDA_VISIBLE_DEVICES={cards}", *GPUSLICE, "run", *flags.split())
        arguments = ("simulate", machine.file, "--", *inside, "--", *program)
        return gpuslice(*arguments, preexec_fn=lambda: os.sched_setaffinity(0, cpus))

    return command


@pytest.mark.parametrize(
    ("flags", "cpus", "memory"),
    [
        ("--memory 1Gi", CPUS[:1], "prefer:0"),
        ("--numa strict", CPUS[:1], "bind:0"),
        ("--numa none", CPUS, "default"),
        ("--gpus 2", CPUS, "default"),
    ],
)
def test_a_command_stays_on_its_cards_cpus_and_memory(run, flags, cpus, memory):
    assert run(flags).stdout == f"{cpus} {memory}\n"


def test_the_card_is_taken_near_the_cpus_that_the_user_has_chosen(run):
    assert run("", CPUS[1:], "GPUSLICE_CARDS").stdout == f"{made_up_uuid('m', 1)}\n"
    assert_one_clear_error(run("--numa strict --gpus 2", CPUS[1:]), "1 ruled out", status=75)
    assert run("", CPUS[1:], cards="0").stdout == f"{CPUS[1:]} default\n"
    assert_one_clear_error(run("--numa strict", CPUS[1:], cards="0"), "no CPU of any card's")


def test_strict_takes_no_cards_from_two_numa_nodes(run):
    assert_one_clear_error(run("--numa strict --gpus 2"), "on one NUMA node", status=75)
