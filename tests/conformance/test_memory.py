"""Every way of taking memory. Tests named after a report reproduce it."""

import random

import pytest

from tests.conformance.mix import GROWTHS, WAYS, Mix
from tests.native.support.process import OUT_OF_MEMORY


@pytest.mark.parametrize("way", WAYS)
def test_2_gib_are_refused_under_1_gib_and_less_is_counted_and_given_back(rig, way):
    """For pools and arrays, HAMi-core allows it. Also HAMi-core 217."""
    process = rig.with_context(rig.limited(1024))
    before = process("info()")[0]
    assert process(f"take({way!r}, 2048 * MIB)") == OUT_OF_MEMORY
    assert rig.host_mib(process) < before + 64

    undo = process(f"take({way!r}, 192 * MIB)")
    used = rig.host_mib(process) + (192 if way == "managed" else 0)
    assert process("info(), nvml()[:2]") == ((used, 1024), (used, 1024))
    assert used >= before + 190
    assert process(f"run({undo})") == []
    assert process("info()")[0] == rig.host_mib(process) < before + 64
    assert process.kill() == ""


@pytest.mark.parametrize("way", WAYS)
def test_small_pieces_stop_at_the_limit(rig, way):
    process = rig.with_context(rig.limited(1024))
    kept = "graph_kept" if way.startswith("graph") else way
    if kept != way:  # such graphs share their memory, so something else must fill the card
        process("[take('alloc', 70 * MIB) for _ in range(15)]")
    results = process(f"[take({way!r}, 70 * MIB) for _ in range(15)]")
    assert results[-1] == OUT_OF_MEMORY
    granted = sum(result != OUT_OF_MEMORY for result in results)
    assert 1024 - 128 < rig.host_mib(process) + (70 * granted if way == "managed" else 0) <= 1024


@pytest.mark.parametrize("way", GROWTHS)
def test_implicit_growth_past_the_limit_refuses_even_a_siblings_next_allocation(rig, way):
    environment = rig.limited(2 * rig.context_mib + 200)
    grower, sibling = rig.with_context(environment), rig.with_context(environment)
    assert sibling("[free(alloc(4 * MIB)) for _ in range(3)]") == [0, 0, 0]
    assert grower(f"grow({way!r}, 400 * MIB)") == 0
    assert sibling("alloc(2 * MIB)") == grower("take('async', MIB)") == OUT_OF_MEMORY
    assert sibling("nvml()[0]") == rig.host_mib(grower, sibling) > 2 * rig.context_mib + 200
    rig.kill(grower)
    assert sibling("alloc(2 * MIB)") > 0


def test_hamis_952_1196_and_409_contexts_modules_and_async_allocations(rig):
    process = rig.with_context(rig.limited(3 * rig.context_mib + 500))
    for call in (
        "create()",
        "function(table=50 * MIB)",
        "create()",
        "out('cuMemAllocAsync', MIB, 0)",
    ):
        assert process(call) > 0
        assert process("info()")[0] == rig.host_mib(process)
    assert rig.host_mib(process) >= 3 * rig.context_mib + 40
    assert process("alloc(200 * MIB) > 0 and create()") == OUT_OF_MEMORY


def test_hami_1181_and_core_96_repeated_async_allocation_does_not_drift(rig):
    process = rig.with_context(rig.limited(rig.context_mib + 400))
    sizes = [random.Random(n).randrange(1, 300 << 20) for n in range(300)]
    assert process(f"[run(take('async', size)) for size in {sizes}]") == [[]] * 300
    used = rig.host_mib(process)
    assert process(f"alloc({int(rig.context_mib + 400 - used) + 2} * MIB)") == OUT_OF_MEMORY
    assert process("info()")[0] == used < rig.context_mib + 64


def test_what_a_pool_keeps_is_counted_and_reused_and_given_up_when_needed(rig):
    process = rig.with_context(rig.limited(rig.context_mib + 400))
    pool = process("new_pool()")
    cycle = f"call('cuMemFreeAsync', out('cuMemAllocFromPoolAsync', 320 * MIB, {pool}, 0), 0)"
    assert process(f"{cycle}, {cycle}, sync()") == (0, 0, 0)
    assert process("info()")[0] == rig.host_mib(process) >= rig.context_mib + 320
    assert process("alloc(300 * MIB)") > 0
    assert rig.host_mib(process) <= rig.context_mib + 400


def test_a_pool_that_cannot_reuse_what_is_idle_does_not_stay_past_the_limit(rig):
    process = rig.with_context(rig.limited(rig.context_mib + 400))
    pool, first, second = process("new_pool(), new_stream(), new_stream()")
    allocate = f"out('cuMemAllocFromPoolAsync', 320 * MIB, {pool}, {{}})"
    assert process(f"call('cuMemFreeAsync', {allocate.format(first)}, {first})") == 0
    assert process(allocate.format(second)) >= OUT_OF_MEMORY
    assert rig.host_mib(process) <= rig.context_mib + 400


def test_hami_core_257_a_free_of_an_unknown_pointer_is_forwarded(rig):
    bare, process = rig.with_context(rig.bare()), rig.with_context(rig.limited(1024))
    assert process("free(0x1000)") == bare("free(0x1000)") != 0
    assert process("free(out('cuMemAllocAsync', 100 * MIB, 0)), sync()") == (0, 0)
    assert process("call('cuMemFreeAsync', alloc(100 * MIB), 0), sync()") == (0, 0)
    assert process("info()")[0] == rig.host_mib(process) < rig.context_mib + 64


def test_hami_core_187_and_169_physical_memory_on_the_host_or_without_a_context(rig):
    process = rig.start(rig.limited(1024))
    assert process("cuda.cuInit(0), physical(2048 * MIB)") == (0, OUT_OF_MEMORY)
    assert process("physical(100 * MIB) > 0 and nvml()[0]") >= 100
    before = process("retain() and info()")
    on_host = "physical(1200 * MIB, place=HOST_NUMA) > 0"
    assert process(f"{on_host}, info()") == (rig.with_context(rig.bare())(on_host), before)


def test_physical_memory_is_charged_once_and_until_it_is_unmapped_and_released(rig):
    process = rig.with_context(rig.limited(rig.context_mib + 300))
    first, second = process("physical(100 * MIB), physical(100 * MIB)")
    start = process(f"mapped(100 * MIB, {first}, {second}, {first})")
    again = process(f"out('cuMemRetainAllocationHandle', {start})")
    assert process(f"call('cuMemRelease', {first}), call('cuMemRelease', {second})") == (0, 0)
    assert process("physical(150 * MIB)") == OUT_OF_MEMORY
    assert process(f"call('cuMemUnmap', {start}, 300 * MIB), physical(250 * MIB)") == (
        0,
        OUT_OF_MEMORY,
    )
    assert process(f"call('cuMemRelease', {again}) or physical(250 * MIB)") > 0
    assert process("info()")[0] == rig.host_mib(process)


def test_shared_memory_is_not_charged_twice(rig):
    environment = rig.limited(2 * rig.context_mib + 500)
    owner, guest = rig.with_context(environment), rig.with_context(environment)
    name = owner("export_pointer(alloc(200 * MIB))")
    assert guest(f"import_pointer({name!r})") > 0
    memory, channel = owner("physical(200 * MIB, shareable=1)"), str(rig.folder / "s")
    guest(f"import_physical({channel!r})")
    owner(f"export_physical({memory}, {channel!r})")
    assert guest(f"mapped(200 * MIB, {guest.receive()})") > 0
    assert guest("info()")[0] == rig.host_mib(owner, guest) < 2 * rig.context_mib + 500
    assert owner(f"call('cuMemRelease', {memory})") == 0
    room = 2 * rig.context_mib + 500 - rig.host_mib(owner, guest)
    assert (owner("alloc(200 * MIB)") > 0) == (room >= 200)


def test_a_graph_needs_only_what_it_holds_at_one_time(rig):
    process = rig.with_context(rig.limited(rig.context_mib + 400))
    graph = process("out('cuGraphInstantiateWithFlags', graph_of(300 * MIB, times=5)[0], 0)")
    assert process(f"[call('cuGraphLaunch', {graph}, 0) for _ in range(5)], sync()") == ([0] * 5, 0)
    assert process("info()")[0] == rig.host_mib(process) >= rig.context_mib + 300
    assert process("alloc(300 * MIB)") > 0
    assert process(f"call('cuGraphLaunch', {graph}, 0)") == OUT_OF_MEMORY


def test_graphs_that_run_one_after_another_share_their_memory(rig):
    process = rig.with_context(rig.limited(rig.context_mib + 1000))
    graphs = process("[busy_graph(600 * MIB, 500_000_000) for _ in range(2)]")
    assert process(f"[call('cuGraphLaunch', graph, 0) for graph in {graphs}], sync()") == (
        [0, 0],
        0,
    )
    assert rig.host_mib(process) <= rig.context_mib + 1000


def test_a_graph_that_frees_on_launch_keeps_its_memory_through_a_trim(rig):
    process = rig.with_context(rig.limited(rig.context_mib + 1200))
    make = "out('cuGraphInstantiateWithFlags', graph_of({} * MIB, frees={})[0], {})"
    large, small = process(make.format(900, False, 1)), process(make.format(100, True, 0))
    steps = [("cuGraphLaunch", graph, 0) for graph in (large, large, small)]
    steps += [("cuCtxSynchronize",), ("cuDeviceGraphMemTrim", 0), ("cuGraphLaunch", large, 0)]
    assert process(f"run({steps})") == []


def test_a_captured_allocation_is_charged_when_its_graph_runs(rig):
    process = rig.with_context(rig.limited(1024))
    stream = process("new_stream()")
    graph = process(f"captured({stream}, lambda: out('cuMemAllocAsync', 2048 * MIB, {stream}))")
    assert graph > 0
    assert process(f"call('cuGraphLaunch', {graph}, {stream})") == OUT_OF_MEMORY


def test_a_green_context_brings_the_primary_one_into_the_limit(rig):
    assert rig.start(rig.limited(200, name="small"))("green()") == OUT_OF_MEMORY
    process = rig.start(rig.limited(2048))
    green = process("green()")
    assert process("nvml()[0]") == rig.host_mib(process) >= rig.context_mib
    assert process(f"call('cuGreenCtxDestroy', {green}), nvml()[0]") == (0, rig.host_mib(process))
    assert process("retain() and info()")[0] == rig.host_mib(process)


@pytest.mark.parametrize("seed", range(2))
def test_usage_inside_equals_the_hosts_through_a_random_mix_with_kills(rig, seed):
    limit = 3 * rig.context_mib + 1500
    environment = rig.limited(limit)
    watcher = rig.start(environment)
    mix = Mix(random.Random(seed), lambda: rig.start(environment), rig.kill)
    for _ in range(400):
        granted = mix.step() is not None
        host = rig.host_mib(*mix.held) + mix.managed_mib()
        assert not (granted and host > limit)
        # Not at every step, since a report measures, and so would hide a wrong count.
        if mix.chance.random() < 0.3:
            assert watcher("nvml()[0]") == host
    assert {"killed", "refused"} < mix.outcomes


def test_a_green_contexts_stream_allocates_within_the_limit(rig):
    process = rig.with_context(rig.limited(rig.context_mib + 500))
    allocate = f"out('cuMemAllocAsync', {{}} * MIB, {process('green_stream()')})"
    assert process(allocate.format(600)) == OUT_OF_MEMORY
    assert process(allocate.format(200)) > 0
    assert process("info()")[0] == rig.host_mib(process)
