"""The peak and the refusals that the limiter leaves in its usage file."""

import pytest

from gpuslice.core.model.grants import Grant
from gpuslice.limiter.usage import read_usage
from testbed.host import wait_for
from tests.conformance.mix import COUNTED_WAYS
from tests.native.support.process import OUT_OF_MEMORY


def told(bench, card=0):
    cards = bench.machine.cards
    grants = tuple(Grant(container="c", uuid=c.uuid, index=c.index, memory_mib=4000) for c in cards)
    found = read_usage(bench.folder / "workload.usage", grants)[cards[card].uuid]
    return found.peak_bytes >> 20, found.refusals


def test_the_peak_is_of_all_processes_at_once_and_outlives_them(bench):
    environment = bench.limited(4000, 4000)
    first, second, third = (bench.start(environment) for _ in range(3))
    first("retain()")
    assert told(bench) == (414, 0)
    first("free(alloc(1000 * MIB)), alloc(200 * MIB)")
    assert told(bench) == (1414, 0)
    second("retain() and free(managed(500 * MIB))")
    assert (told(bench), told(bench, 1)) == ((1528, 0), (0, 0))
    first.kill()
    second.kill()
    third("retain() and alloc(1000 * MIB)")
    assert told(bench) == (1528, 0)


@pytest.mark.parametrize("way", COUNTED_WAYS)
def test_each_way_of_allocating_counts_towards_the_peak_and_a_refusal_once(bench, way):
    process = bench.start(bench.limited(4000))
    process(f"retain() and take({way!r}, 1024 * MIB)")
    used = process("info()")[0]
    assert used > 1400
    assert told(bench) == (used, 0)
    assert process(f"take({way!r}, 3072 * MIB)") == OUT_OF_MEMORY
    assert told(bench) == (used, 1)


def test_a_refused_context_counts(bench):
    environment = bench.limited(600)
    bench.start(environment)("retain()")
    assert bench.start(environment)("retain()") == OUT_OF_MEMORY
    assert told(bench) == (414, 1)


def work(bench):
    card = bench.machine.cards[0]
    grants = (Grant(container="c", uuid=card.uuid, index=0, memory_mib=4000),)
    return read_usage(bench.folder / "workload.usage", grants)[card.uuid].work


@pytest.mark.parametrize("compute", [0, 50])
def test_every_launch_and_copy_counts_as_work_and_looking_does_not(bench, compute):
    environment = bench.limited(4000, compute=compute)
    process = bench.start(environment)
    pointer, kernel = process("retain() and alloc(MIB)"), process("function()")
    before = work(bench)
    assert before > 0
    process("info(), sync()")
    bench.start(environment)("nvml()")
    assert work(bench) == before
    process(f"(launch := launcher({kernel})) and 0")
    process(f"(graph := launcher({kernel}, way='cuGraphLaunch')) and 0")
    process("(text := packed('')) and 0")
    for step in (
        *["launch()", "graph()"] * 2,  # the second time it is routine
        f"call('cuMemsetD8_v2', {pointer}, 7, 8)",
        f"call('cuMemcpyHtoD_v2', {pointer}, b'work', 4)",
        f"call('cuMemcpyDtoH_v2', text, {pointer}, 8)",
    ):
        before = work(bench)
        assert process(step) == 0
        assert work(bench) != before, step
    assert process("text.value") == b"work\7\7\7\7"


def test_a_launch_that_waits_for_its_turn_goes_on_counting_as_work(bench):
    process = bench.start(bench.limited(4000, compute=1))
    process("retain() and (launch := launcher(function(), 3 * 10**8)) and (launch(), sync())")
    before = work(bench)
    process.send("[(launch(), sync()) for _ in range(3)]")
    # Each kernel costs half a minute of the budget, and a launch by itself counts once.
    wait_for(lambda: work(bench) > before + 10, "the count to move on", 20)
