"""The four sources of usage, in containers, on each generation of the driver."""

import asyncio
import random
from contextlib import suppress

import pytest

from gpuslice.agent.container.edits import Containers
from gpuslice.agent.container.injection import ByVariable
from gpuslice.agent.usage.wakeups import Wakeups
from gpuslice.limiter import readings
from gpuslice.limiter.readings import ProcessReading
from gpuslice.limiter.usage import Source, read_usage
from testbed.host import wait_for
from tests.builders import node
from tests.conformance.mix import Mix
from tests.conformance.test_compute import LONG, seconds_for, shares
from tests.native.support.process import OUT_OF_MEMORY

EARLY_535, LATE_535, R550, R565, R570, R615 = (
    *("535.54.03", "535.183.01", "550.54.15"),
    *("565.57.01", "570.86.15", "615.20.01"),
)


def source(container):
    return next(iter(read_usage(container.files.usage, container.record.grants).values())).source


@pytest.mark.parametrize(
    ("driver", "own_pid", "memory", "own_samples"),
    [
        (EARLY_535, False, 414, False),
        (LATE_535, True, 0, False),
        (R550, True, 0, False),
        (R565, True, 414, False),
        (R570, True, 414, True),
    ],
)
def test_the_simulated_generations_differ_as_the_real_ones(
    on, driver, own_pid, memory, own_samples
):
    container = on(driver).container(2000)
    process = container.start_with_context()
    pid, listed = process("os.getpid(), nvml()[2]")
    assert (list(listed) == [pid], list(listed.values())) == (own_pid, [memory])
    assert container.host_mib() == 414
    sampled = process("launcher(function(), 400_000_000)() or sync() or samples()")
    assert (len(sampled), pid in sampled) == (1, own_samples)


@pytest.mark.parametrize(
    ("driver", "expected"),
    [
        (EARLY_535, Source.AGENT),
        (R550, Source.AGENT),
        (R565, Source.PROCESS_LIST),
        (R570, Source.PROCESS_LIST),
        (R615, Source.CGROUP),
    ],
)
def test_usage_inside_equals_the_hosts_through_a_random_mix_with_kills(on, driver, expected):
    machine = on(driver)
    container, neighbour = machine.container(2500, 2500), machine.container(2000)
    machine.start_agent()
    assert neighbour.start_with_context()("alloc(1000 * MIB)") > 0
    watcher = container.start()
    mix = Mix(random.Random(driver), container.start, container.kill, cards=2)
    for step in range(1, 161):
        granted = mix.step()
        hosts = [container.host_mib(card) + mix.managed_mib(card) for card in (0, 1)]
        assert granted is None or hosts[granted] <= 2500
        if expected is not Source.AGENT:
            assert step % 4 or watcher("[nvml(0)[0], nvml(1)[0]]") == hosts
        elif step % 8 == 0:
            wait_for(
                lambda h=hosts: watcher("[nvml(0)[0], nvml(1)[0]]") == h, "the next reading", 20
            )
    assert source(container) is expected
    assert len(mix.outcomes) > 12


def test_through_the_agent_a_context_is_measured_before_it_is_granted(on, bench):
    machine = on(R550)
    bench.use(node(16000), driver=R550, context_mib=700)
    container = machine.container(600)
    machine.start_agent()
    assert container.start()("retain()") == OUT_OF_MEMORY
    assert container.host_mib() == 0


def test_a_container_that_starts_before_the_agents_next_round_waits_for_it(on):
    machine = on(R550)
    machine.start_agent()
    with machine.agent_paused():
        container = machine.container(1000)
        process = container.start()
        process.send("retain() > 0")
        wait_for(lambda: source(container), "the limiter to choose its source", 20)
        assert source(container) is Source.AGENT


def test_a_limiter_that_waits_for_a_reading_rings_the_agent(on):
    container = on("550.54.15").container(1000)
    process, wakeups = container.start_with_context(), Wakeups()
    wakeups.listen_to([container.files.usage])

    async def rings_within(seconds):
        with suppress(TimeoutError):
            await asyncio.wait_for(wakeups.wait(3600), seconds)
            return True
        return False

    assert not asyncio.run(rings_within(0.1))
    readings.finish_round(
        container.files.readings, 9, [ProcessReading(0, process("os.getpid()"), 414 << 20, 0)], [0]
    )
    process("alloc(900 * MIB)")
    assert asyncio.run(rings_within(60))


def test_through_the_agent_the_next_allocation_waits_for_implicit_growth_to_be_measured(on):
    machine = on(R550)
    container = machine.container(1000)
    machine.start_agent()
    grower, sibling = container.start_with_context(), container.start_with_context()
    assert sibling("array(4096, 1, 100), free(alloc(2 * MIB))") == (OUT_OF_MEMORY, 0)
    assert grower("grow('module', 400 * MIB)") == 0
    assert sibling("alloc(2 * MIB)") == OUT_OF_MEMORY


@pytest.mark.parametrize("between", ["0", "function()"])
def test_a_pools_shrinking_is_not_taken_off_twice(on, between):
    machine = on(R550)
    container = machine.container(2000)
    machine.start_agent()
    process, watcher = container.start_with_context(), container.start()
    assert process("run(take('async', 1500 * MIB))") == []
    process(between)
    wait_for(lambda: watcher("nvml()[0]") < 500, "the agent's reading", 20)
    granted = process("take('async', MIB) and [alloc(500 * MIB) > 0 for _ in range(6)]")
    assert granted == [True] * 3 + [False] * 3


def test_an_agent_that_cannot_see_the_processes_is_not_taken_for_a_source(on):
    machine = on(R550)
    container = machine.container(1000)
    machine.start_agent("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
    assert container.start_with_context()("info()") == (448, 1000)
    assert source(container) is Source.ESTIMATE


def test_a_graphics_process_counts_for_its_container(on):
    container = on(R570).container(2000)
    drawing = container.start("env", "GPUSLICE_SIM_GRAPHICS=1")
    assert drawing("bypass_limiter() or retain() and alloc(500 * MIB)") > 0
    process = container.start_with_context()
    assert process("len(nvml()[2]), info()") == (1, (1328, 2000))


@pytest.mark.parametrize("driver", [EARLY_535, R550])
def test_without_an_agent_usage_is_an_estimate_and_never_a_strangers(on, driver):
    """On the early driver, a stranger's host pid is the same as our process's own."""
    machine = on(driver)
    container = machine.container(1000)
    process = container.start()
    strangers = [machine.bench.start(machine.bench.bare()) for _ in range(process("os.getpid()"))]
    assert all(each("retain() and alloc(100 * MIB)") > 0 for each in strangers)
    assert process("retain() and alloc(100 * MIB) and info()") == (548, 1000)
    assert source(container) is Source.ESTIMATE
    machine.start_agent()
    wait_for(lambda: process("info()") == (514, 1000), "the agent's reading", 20)
    machine.stop_agent()
    assert process("alloc(400 * MIB) > 0, alloc(100 * MIB), info()") == (True, -2, (914, 1000))


def test_containers_that_share_their_pids_do_not_count_each_other(on):
    machine = on(R570)
    ours, theirs = (machine.container(2000, own_pids=False) for _ in range(2))
    process, neighbour, unlimited = (
        ours.start_with_context(),
        theirs.start_with_context(),
        ours.start(),
    )
    assert neighbour("alloc(1000 * MIB)") > 0
    assert unlimited("bypass_limiter() or retain() and alloc(500 * MIB)") > 0
    assert len(process("nvml()[2]")) == 3
    assert process("info(), alloc(800 * MIB)") == ((1328, 2000), OUT_OF_MEMORY)


def test_hami_1112_an_empty_or_hostile_environment_keeps_the_limit(on, bench):
    container = on(R570).container(1000)
    needed = (
        'GPUSLICE_SIM_DIR="$GPUSLICE_SIM_DIR" LD_LIBRARY_PATH="$LD_LIBRARY_PATH"'  # by the driver
    )
    for more in ("", f"GPUSLICE_LIMITS={bench.limited(9000)['GPUSLICE_LIMITS']}"):
        process = container.start("sh", "-c", f'exec env -i {needed} {more} "$0" "$@"')
        assert process("retain() and alloc(2000 * MIB), info()[1]") == (OUT_OF_MEMORY, 1000)


@pytest.mark.parametrize(
    "agent",
    [pytest.param(True, marks=pytest.mark.minute), False],
    ids=["by the agent", "by events alone"],
)
def test_shares_on_a_driver_whose_samples_have_host_pids(on, agent):
    machine = on(R550)
    caps = [30, 70] if agent else [30]
    containers = [machine.container(2000, compute=cap) for cap in caps]
    if agent:
        machine.start_agent()
    tenants = [container.start_with_context() for container in containers]
    assert shares(tenants, LONG, seconds_for(tenants, LONG)) == pytest.approx(caps, abs=3)


@pytest.mark.parametrize("driver", [R550, R570])
def test_a_container_bursts_only_while_the_card_is_otherwise_idle(on, driver):
    machine = on(driver)
    machine.preparer = Containers(machine.state, machine.state, machine.store, ByVariable(), True)
    burster, neighbour = machine.container(2000, compute=20), machine.container(2000)
    machine.start_agent()
    tenants = [burster.start_with_context(), neighbour.start_with_context()]
    assert shares(tenants[:1], 2_000_000, 2, settling=1)[0] > 90
    assert shares(tenants, 2_000_000, 6)[0] == pytest.approx(20, abs=3)


def test_a_neighbour_whose_host_pid_equals_ours_is_not_charged_to_us(on):
    machine = on(R570)
    container = machine.container(2000, compute=30)
    tenant = container.start()
    pid = tenant("os.getpid()")
    strangers = [machine.bench.start(machine.bench.bare()) for _ in range(pid)]
    assert all(each("retain()") > 0 for each in (*strangers, tenant))
    assert strangers[-1]("launcher(function(), 3600 * 10**9)()") == 0
    assert tenant("time.sleep(0.5) or list(samples())") == [pid]
    machine.start_agent()
    assert shares([tenant], 10_000_000, 16, settling=8) == pytest.approx([30], abs=3)
