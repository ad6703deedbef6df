"""The limiter on the simulated driver."""

import random
import subprocess
from pathlib import Path

import pytest

from gpuslice.simulator.machine import driver_library
from tests.builders import node

OUT_OF_MEMORY, INVALID_DEVICE, NOT_PERMITTED = -2, -101, 800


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


def test_cards_are_matched_by_uuid_and_others_are_closed(bench):
    bench.use(node(16000, 16000, 16000))
    process = bench.start({**bench.limited(0, 1000, 2000), "CUDA_VISIBLE_DEVICES": "2,0,1"})
    assert process("retain(0) and alloc(100 * MIB) and info()") == (514, 2000)
    assert process("retain(1), out('cuDeviceTotalMem_v2', 1)") == (INVALID_DEVICE, 0)
    assert process("nvml(0)[:2], nvml(1)[:2]") == ((0, 1000), (514, 2000))
    assert "not one of this workload's cards" in process.kill()


def test_a_whole_card_of_unknown_size_is_not_limited(bench):
    bench.use(node(None))
    assert bench.start(bench.limited(None))("retain() > 0 and alloc(100000 * MIB) > 0")


def test_a_forked_child_does_not_disturb_its_parents_account(bench):
    process = bench.start(bench.limited(1024))
    pointer = process("retain() and alloc(100 * MIB)")
    assert process(f"in_forked_child(lambda: (free({pointer}), nvml()[0]))") == "(3, 514.0)"
    assert process("info()") == (514, 1024)


def test_without_nvml_a_context_is_charged_by_estimate(bench):
    (bench.folder / "libnvidia-ml.so.1").write_text("not a library")
    environment = bench.limited(1024)
    environment["LD_LIBRARY_PATH"] = f"{bench.folder}:{environment['LD_LIBRARY_PATH']}"
    assert bench.start(environment)("retain() and alloc(100 * MIB) and info()") == (548, 1024)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: None,
        lambda text: "",
        lambda text: text.removesuffix("end\n"),
        lambda text: text + "card",
        lambda text: text.replace("limits 1", "limits 3"),
        lambda text: text.replace("1073741824", "1Gi"),
        lambda text: text.replace("1073741824", "-1"),
        lambda text: text.replace("1073741824", "9" * 30),
        lambda text: text.replace("workload.usage", "missing"),
    ],
)
def test_a_bad_limits_file_never_means_unlimited(bench, spoil):
    environment = bench.limited(1024)
    path = Path(environment["GPUSLICE_LIMITS"])
    spoiled = spoil(path.read_text())
    path.unlink() if spoiled is None else path.write_text(spoiled)
    process = bench.start(environment)
    assert process("cuda.cuInit(0), retain() < 0") == (NOT_PERMITTED, True)
    assert process.kill().count("gpuslice: no GPU can be used") == 1


@pytest.mark.parametrize("seed", range(3))
def test_usage_inside_equals_the_hosts_through_a_random_mix_with_kills(bench, seed):
    chance, environment = random.Random(seed), bench.limited(2500)
    host, watcher = bench.start(bench.bare()), bench.start(environment)
    held = {}
    refusals = 0
    for _ in range(400):
        if len(held) < 3:
            held[fresh := bench.start(environment)] = []
            fresh("retain()")
        process = chance.choice(list(held))
        size = chance.choice(
            [1, 70_000, 1 << 20, (1 << 20) + 1, 3 << 20, chance.randrange(300 << 20)]
        )
        roll = chance.random()
        if roll < 0.02:
            process.kill()
            del held[process]
        elif roll < 0.05:
            process("cuda.cuDevicePrimaryCtxReset_v2(0), retain()")
            held[process].clear()
        elif roll < 0.3 and held[process]:
            assert process(f"free({held[process].pop(chance.randrange(len(held[process])))})") == 0
        else:
            call = chance.choice(
                [f"alloc({size})", f"managed({size})", f"pitched({size // 7 + 1}, 7)"]
            )
            pointer = process(call)
            held[process] += [pointer] if pointer > 0 else []
            refusals += pointer == OUT_OF_MEMORY
        assert watcher("nvml()[0]") == host("nvml()[0]") <= 2500
    assert refusals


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


@pytest.mark.parametrize("race", ["last-block", "new-context", "reports"])
def test_races(bench, race):
    """races.c describes them."""
    bench.use(node(16000, 16000), context_mib=600)
    program = bench.compile("races.c", "races", driver_library("libcuda.so.1"), "-pthread")
    done = subprocess.run(
        [program, race], env=bench.limited(1300, 1300), capture_output=True, text=True, check=False
    )
    assert (done.stdout, done.stderr) == ("0 wrong\n", "")
