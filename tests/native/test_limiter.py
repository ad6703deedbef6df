"""The limiter on the simulated driver."""

import random
import re
import subprocess
import time
import zlib
from pathlib import Path

import pytest

from gpuslice.simulator.machine import driver_library
from testbed.host import wait_for
from tests.builders import node
from tests.conformance.mix import COUNTED_WAYS, Mix
from tests.conftest import CHECKOUT
from tests.native.support.process import OUT_OF_MEMORY, Process

NOT_PERMITTED = 800


@pytest.mark.parametrize("take", ["alloc({} * MIB)", "managed({} * MIB)", "pitched(MIB - 100, {})"])
def test_the_limit_is_exact_and_a_refusal_leaves_the_process_healthy(bench, take):
    process = bench.start(bench.limited(1024))
    assert process("retain() and info()") == (414, 1024)
    assert process(take.format(611)) == OUT_OF_MEMORY
    pointer = process(take.format(610))
    assert process("info(), nvml()[:2], alloc(1)") == ((1024, 1024), (1024, 1024), OUT_OF_MEMORY)
    assert process(f"free({pointer}), info()") == (0, (414, 1024))
    assert process.kill() == ""


def test_absurd_sizes_and_unknown_pointers(bench):
    process = bench.start(bench.limited(1024))
    assert process("cuda.cuInit(0) or alloc(100)") == -201
    pointer = process("retain() and alloc(100 * MIB)")
    calls = "alloc(2**64 - 1), pitched(2**63, 4), pitched(2**33, 2**33), alloc(0)"
    assert process(calls) == (OUT_OF_MEMORY,) * 3 + (-1,)
    assert process(f"free({pointer + 8}), free(0), info()") == (1, 0, (514, 1024))
    assert process(f"free({pointer}), free({pointer}), info()") == (0, 1, (414, 1024))


def test_processes_share_one_limit_and_a_killed_one_frees_its_part(bench):
    environment = bench.limited(1024)
    first, second, third = (bench.start(environment) for _ in range(3))
    assert first("retain() > 0 and alloc(100 * MIB) > 0")
    assert second("retain() and info()") == (928, 1024)
    assert third("retain()") == OUT_OF_MEMORY
    first.kill()
    assert third("retain() and info()") == (828, 1024)


def test_a_neighbour_is_neither_counted_nor_harmed(bench):
    greedy, modest = (
        bench.start(bench.limited(1024)),
        bench.start(bench.limited(2048, name="other")),
    )
    assert greedy("retain() and alloc(10000 * MIB)") == OUT_OF_MEMORY
    assert modest("retain() and alloc(1634 * MIB) and info()") == (2048, 2048)
    assert greedy("info()") == (414, 1024)


def test_a_context_that_turns_out_too_large_is_undone(bench):
    bench.use(node(16000), context_mib=700)
    host = bench.start(bench.bare())
    for number, call in enumerate(["retain()", "create()"]):
        process = bench.start(bench.limited(600, name=f"w{number}"))
        assert process(call) == OUT_OF_MEMORY
        assert (process("nvml()[0]"), host("nvml()[0]")) == (0, 0)


def test_contexts_take_their_allocations_with_them(bench):
    process = bench.start(bench.limited(4096))
    process("retain(), retain(), alloc(100 * MIB), alloc(5)")
    extra = process("create()")
    assert process("alloc(200 * MIB), managed(50 * MIB), info()")[-1] == (1180, 4096)
    assert process(f"cuda.cuCtxDestroy_v2(handle({extra})), info()") == (0, (516, 4096))
    assert process("cuda.cuDevicePrimaryCtxRelease_v2(0), info()") == (0, (516, 4096))
    assert process("cuda.cuDevicePrimaryCtxReset_v2(0), nvml()[0]") == (0, 0)
    assert process("retain() and info()") == (414, 4096)


def test_a_whole_card_of_unknown_size_is_not_limited(bench):
    bench.use(node(None))
    assert bench.start(bench.limited(None))("retain() > 0 and alloc(100000 * MIB) > 0")


@pytest.mark.parametrize("fork", ["os.fork", "bare_clone"])
def test_a_child_cannot_free_its_parents_memory_in_the_account(bench, fork):
    process = bench.start(bench.limited(1024))
    pointer = process("retain() and managed(100 * MIB)")
    assert process(f"in_forked_child(lambda: free({pointer}) * 0 + nvml()[0], {fork})") == "514.0"
    assert process("info()") == (514, 1024)


def without_nvml(bench, environment):
    (bench.folder / "libnvidia-ml.so.1").write_text("not a library")
    path = f"{bench.folder}:{environment['LD_LIBRARY_PATH']}"
    return environment | {"LD_LIBRARY_PATH": path, "GPUSLICE_LIBRARY_PATH": path}


def test_without_nvml_a_context_is_charged_by_estimate(bench):
    environment = without_nvml(bench, bench.limited(1024))
    assert bench.start(environment)("retain() and alloc(100 * MIB) and info()") == (548, 1024)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: None,
        lambda text: "",
        lambda text: text.removesuffix("end\n"),
        lambda text: text + "card",
        lambda text: text.replace("limits 3", "limits 4"),
        lambda text: text.replace("1073741824", "1Gi"),
        lambda text: text.replace("1073741824", "-1"),
        lambda text: text.replace("1073741824", "9" * 30),
        lambda text: text.replace("workload.usage", "missing"),
        lambda text: re.sub("3\ncheck .*", "1", text).replace("1073741824", "1073741824 30"),
        *(
            lambda text, share=share: text.replace("824\n", f"824 {share}\n")
            for share in ("0", "100", "unknown", "30 30", "")
        ),
    ],
)
def test_a_bad_limits_file_never_means_unlimited(bench, spoil):
    environment = bench.limited(1024)
    path = Path(environment["GPUSLICE_LIMITS"])
    spoiled = spoil(path.read_text())
    path.unlink() if spoiled is None else path.write_text(checked_again(spoiled))
    process = bench.start(environment)
    assert process("cuda.cuInit(0), retain() < 0") == (NOT_PERMITTED, True)
    assert process.kill().count("gpuslice: no GPU can be used") == 1


def checked_again(text):
    body = text.split("\n", 2)[-1].encode()
    return re.sub("check .*", f"check {zlib.crc32(body):08x}", text)


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_the_stored_samples_of_the_limits_file_are_read(bench, version):
    environment = bench.limited(1)
    text = (CHECKOUT / f"tests/samples/{version}/limits").read_text()
    text = text.replace("/etc/gpuslice/usage", str(bench.folder / "workload.usage"))
    text = text.replace("GPU-00000000-0000-0000-0000-000000000001", bench.machine.cards[0].uuid)
    Path(environment["GPUSLICE_LIMITS"]).write_text(checked_again(text))
    assert bench.start(environment)("retain() and info()") == (414, 2000)


@pytest.mark.parametrize("seed", range(2))
def test_counting_alone_follows_the_host_through_a_random_mix_on_two_cards(bench, seed):
    """No measurement can cover a mistake here. The context is as large as its estimate."""
    bench.use(node(16000, 16000), context_mib=448)
    environment = without_nvml(bench, bench.limited(2500, 2500))
    host, watcher = bench.start(bench.bare()), bench.start(environment)
    assert watcher("retain(0), retain(1)") > (0, 0)
    mix = Mix(
        random.Random(seed),
        lambda: bench.start(environment),
        Process.kill,
        COUNTED_WAYS,
        [],
        cards=2,
    )
    for _ in range(500):
        mix.step()
        # Only its own process can tell that a pool has shrunk.
        [process("cuda.cuMemPoolTrimTo(None, 0)") for process in mix.held]
        for card in (0, 1):
            assert watcher(f"retain({card}) and info()[0]") == host(f"nvml({card})[0]") <= 2500
    assert {"killed", "refused", *COUNTED_WAYS} <= mix.outcomes


def test_hami_1662_none_of_300_starting_processes_waits_for_another(bench):
    """A context takes an hour here, and all must be in the middle of making theirs at once."""
    bench.use(node(141000), context_ms=3_600_000)
    environment = bench.limited(140000)
    program = bench.compile(
        "routes.c", "routes", driver_library("libcuda.so.1"), "-ldl", "-pthread"
    )
    watcher = bench.start(environment)
    processes = [subprocess.Popen([program], env=environment) for _ in range(300)]
    try:
        wait_for(lambda: watcher("nvml()[0]") == 300 * 448, "300 contexts to be under way")
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert watcher("nvml()[0]") == 0


def test_memory_is_charged_to_the_card_that_it_is_on_and_not_the_current_one(bench):
    process = bench.start(bench.limited(4000, 1000))
    stream = process("retain(1) and new_stream()")
    peer = process("retain(1)")
    assert process(f"retain(0) and call('cuCtxEnablePeerAccess', {peer}, 0)") == 0
    for take in (
        "physical({} * MIB, device=1)",
        "out('cuMemAllocFromPoolAsync', {} * MIB, new_pool(1), 0)",
        "out('cuMemAllocFromPoolAsync', {} * MIB, out('cuDeviceGetDefaultMemPool', 1), 0)",
        f"out('cuMemAllocAsync', {{}} * MIB, {stream})",
        "take('graph', {} * MIB, device=1)",
    ):
        assert process(take.format(1000)) == OUT_OF_MEMORY, take
        assert process(take.format(64)) != OUT_OF_MEMORY, take
    assert process("nvml(0)[0], nvml(1)[0]") == (414 + 4 + 2, 414 + 5 * 64)


def test_a_library_kernel_is_measured_again_in_each_context(bench):
    process = bench.start(bench.limited(1300))
    first, second = process("create(), create()")
    kernel = process("library_kernel(table=300 * MIB)")
    steps = f"launcher({kernel})(), launcher({kernel})(), free(alloc(MIB))"
    assert process(steps) == (0, 0, 0)
    assert process(f"call('cuCtxSetCurrent', {first}), launcher({kernel})(), alloc(MIB)") == (
        0,
        0,
        -2,
    )
    assert process(f"call('cuCtxDestroy_v2', {second}) or alloc(MIB)") > 0


def test_a_kernel_that_gets_an_unloaded_ones_handle_is_measured_too(bench):
    process = bench.start(bench.limited(600))
    load = "(m := module(local={})) and out('cuModuleGetFunction', m, b'hungry')"
    handles = set()
    for _ in range(20):
        handles.add(kernel := process(f"retain() and {load.format(1)}"))
        assert process(f"launcher({kernel})(), call('cuModuleUnload', m)") == (0, 0)
    kernel = process(load.format(6400))
    assert kernel in handles
    steps = f"free(alloc(MIB)), launcher({kernel})(), alloc(MIB)"
    assert process(steps) == (0, 0, OUT_OF_MEMORY)


def test_one_nvml_shutdown_too_many_does_not_end_measuring(bench):
    process = bench.start(bench.limited(1000))
    assert process("retain() and ctypes.CDLL('libnvidia-ml.so.1').nvmlShutdown()") == 0
    assert process("grow('module', 500 * MIB), alloc(500 * MIB)") == (0, OUT_OF_MEMORY)


def test_pools_that_shrink_in_two_processes_do_not_keep_them_measuring(bench):
    environment = bench.limited(4000)
    pair = [bench.start(environment) for _ in range(2)]
    assert all(each("retain() and run(take('async', MIB))") == [] for each in pair * 2)
    assert pair[0]("info()") == (828, 4000)
    assert all(each("run(take('async', MIB))") == [] for each in pair * 2)
    usage = bench.folder / "workload.usage"
    card_section = slice(256 + 1024 * 256, 256 + 1024 * 256 + 64)  # holds the last survey's time
    before = usage.read_bytes()[card_section]
    assert all(each("run(take('async', MIB))") == [] for each in pair * 20)
    assert usage.read_bytes()[card_section] == before != bytes(64)


def test_a_pool_is_not_undone_at_the_price_of_waiting_for_its_stream(bench):
    process = bench.start(bench.limited(820))
    pool, first, second = process("retain() and (new_pool(), new_stream(), new_stream())")
    allocate = f"out('cuMemAllocFromPoolAsync', 320 * MIB, {pool}, {{}})"
    assert process(f"call('cuMemFreeAsync', {allocate.format(first)}, {first})") == 0
    assert process(f"launcher(function(), 3600 * 10**9, {second})()") == 0
    assert process(f"{allocate.format(second)}, alloc(MIB)") == (OUT_OF_MEMORY, OUT_OF_MEMORY)


def test_an_array_that_turns_out_too_large_is_undone(bench):
    process = bench.start(bench.limited(500))
    assert process("retain() and array(4096, 1, 100), info()") == (OUT_OF_MEMORY, (414, 500))


def test_the_32_bit_calls_are_refused_with_a_message(bench):
    process = bench.start(bench.limited(1024))
    assert process("retain() and out('cuMemAlloc', 100)") == -801
    assert "call cuMemAlloc_v2" in process.kill()


def test_a_program_that_launches_once_and_exits_still_pays(bench):
    environment = bench.limited(1024, compute=10)
    once = bench.start(environment)
    assert once("retain() and launcher(function(), 300_000_000)() or sync()") == 0
    exited = time.monotonic()
    once.popen.communicate()
    assert bench.start(environment)("retain() and launcher(function(), 1)()") == 0
    assert time.monotonic() - exited > 1.9  # 3 s, less the second of credit


def test_racing_processes_never_pass_the_limit_together(bench):
    environment = bench.limited(5000)
    processes = [bench.start(environment) for _ in range(6)]
    assert all(process("retain()") > 0 for process in processes)
    for process in processes:
        process.send("sum(alloc(2 * MIB) > 0 for _ in range(1500))")
    assert sum(process.receive() for process in processes) == (5000 - 6 * 414) // 2
    assert bench.start(bench.bare())("nvml()[0]") == 5000


def test_a_process_that_has_closed_its_descriptors_still_shares_the_limit(bench):
    environment = bench.limited(1024)
    workers = [bench.start(environment) for _ in range(3)]
    started = [each("nvml() and daemonise() and retain()") > 0 for each in workers]
    assert started == [True, True, False]
