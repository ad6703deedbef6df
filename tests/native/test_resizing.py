"""A running process follows its limits file when that is rewritten."""

from pathlib import Path

import pytest

from gpuslice.core.model.grants import Grant
from gpuslice.core.model.units import MIB
from gpuslice.limiter.usage import most_held, read_usage
from tests.native.support.process import OUT_OF_MEMORY


def test_growth_shows_in_cuda_and_nvml_and_can_be_allocated(bench):
    process = bench.start(bench.limited(2048))
    assert process(f"retain() and alloc({4096 * MIB})") == OUT_OF_MEMORY
    bench.resize(12000)
    assert process(f"alloc({4096 * MIB})") > 0
    assert process("info()") == (4510, 12000)
    bench.resize(5000)  # a shorter text
    assert process("nvml()[:2]") == (4510, 5000)


@pytest.mark.parametrize("way", ["alloc", "managed", "async", "virtual", "pool", "graph", "array"])
def test_a_cut_stops_what_the_process_has_been_allowed_before(bench, way):
    process = bench.start(bench.limited(6000))
    assert process(f"retain() and run(take({way!r}, {4000 * MIB}))") == []
    bench.resize(2000)
    assert process(f"take({way!r}, {2000 * MIB})") == OUT_OF_MEMORY
    assert process(f"run(take({way!r}, {1000 * MIB}))") == []


def test_a_process_above_its_cut_keeps_its_memory_and_goes_on_working(bench):
    process = bench.start(bench.limited(6000))
    pointer = process(f"retain() and alloc({4000 * MIB})")
    bench.resize(2000)
    assert process(f"launcher(function(), 1000)(), sync(), alloc({MIB})") == (0, 0, OUT_OF_MEMORY)
    assert process(f"free({pointer}) or alloc({1000 * MIB})") > 0


def test_a_kernel_that_was_routine_is_timed_once_there_is_a_share(bench):
    process = bench.start(bench.limited(2000))
    assert process("retain() and (launch := launcher(function(), 10**8))() or launch()") == 0
    bench.resize(2000, compute=10)
    # Beyond its second of credit, each of these must wait for nine times its length.
    assert process("sync() or seconds_of(lambda: sum(launch() or sync() for _ in range(4)))") > 1
    bench.resize(2000)
    assert process("launch(), sync()") == (0, 0)


def test_a_file_that_fails_its_check_allows_nothing_until_it_is_mended(bench):
    environment = bench.limited(2000)
    process = bench.start(environment)
    assert process(f"retain() and free(alloc({MIB}))") == 0
    with Path(environment["GPUSLICE_LIMITS"]).open("r+b") as file:
        file.write(b"gpuslice-limits 3\ncheck 01234567")
    assert process(f"alloc({MIB})") == OUT_OF_MEMORY
    bench.resize(3000)
    assert process(f"alloc({2000 * MIB})") > 0
    assert process.kill().count("its check line does not match") == 1


@pytest.mark.parametrize("card", [0, 1])
def test_python_adds_up_what_the_limiter_does(bench, card):
    """A context is counted at an estimate, which a measurement then corrects."""
    environment = bench.limited(3000, 3000)
    for process in (bench.start(environment), bench.start(environment)):
        assert process(f"retain({card}) and alloc({500 * MIB}) and managed({100 * MIB})") > 0
    assert process("info()")[0] == 2028
    assert most_held(bench.folder / "workload.usage", card) == (2028 * MIB, 200 * MIB)
    grants = tuple(Grant(container="c", uuid=str(n), index=n, memory_mib=3000) for n in range(2))
    assert read_usage(bench.folder / "workload.usage", grants)[str(card)].peak_bytes == 2028 * MIB
