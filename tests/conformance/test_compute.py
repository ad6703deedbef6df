"""The compute share. A tenant's share is how long its kernels ran, over a stretch of real time."""

import time

import pytest

SHORT, LONG = 10_000, 200_000_000
SETTLING_SECONDS = 4


def shares(tenants, nanoseconds, seconds, unit=None, settling=SETTLING_SECONDS):
    start = time.time() + settling
    for tenant in tenants:
        tenant.send(f"share_of_card({nanoseconds}, {start}, {start + seconds}, unit={unit})")
    found = [tenant.receive() for tenant in tenants]
    print("shares:", *(f"{share:.1f}" for share in found))
    return found


def seconds_for(tenants, nanoseconds):
    """A sample names one tenant, so it takes a minute of them to tell long kernels apart."""
    return 6 if nanoseconds != LONG else 16 if len(tenants) == 1 else 60


def capped(rig, share, name="workload", **options):
    tenant = rig.with_context(rig.listed(name, share, **options))
    tenant.put_first()
    return tenant


def measure(rig, tenants, nanoseconds):
    # A real card adds a gap to each kernel, which is card time too.
    unit = rig.with_context(rig.bare())(f"kernel_nanoseconds({nanoseconds})") if rig.real else None
    return shares(tenants, nanoseconds, seconds_for(tenants, nanoseconds), unit)


@pytest.mark.parametrize("nanoseconds", [SHORT, pytest.param(LONG, marks=pytest.mark.minute)])
@pytest.mark.parametrize("caps", [[30], [30, 70]], ids=str)
def test_hami_core_274_and_314_busy_tenants_get_their_shares(rig, caps, nanoseconds):
    tenants = [capped(rig, cap, f"tenant{cap}") for cap in caps]
    assert measure(rig, tenants, nanoseconds) == pytest.approx(caps, abs=3)


def test_hami_1445_graphs_and_every_other_launch_draw_on_one_budget(rig):
    ways = ["cuGraphLaunch", "cuLaunchKernelEx", "cuLaunchCooperativeKernel", "cuLaunchKernel_ptsz"]
    environment = rig.limited(4096, 30)
    workers = [rig.with_context(environment) for _ in ways]
    start = time.time() + SETTLING_SECONDS
    for worker, way in zip(workers, ways, strict=True):
        worker.send(f"share_of_card(2_000_000, {start}, {start + 8}, {way!r})")
    found = [worker.receive() for worker in workers]
    assert sum(found) == pytest.approx(30, abs=3), found
    assert min(found) > 1


def test_a_tenant_may_burst_only_while_the_card_is_otherwise_idle(rig):
    burster = capped(rig, 30, burst=True)
    assert measure(rig, [burster], 2_000_000)[0] > 90
    together = [burster, capped(rig, 70, "neighbour")]
    # By events, since their queues are so deep that waiting for them would shift the stretch.
    start = time.time() + SETTLING_SECONDS
    for each in together:
        each.send(f"share_between(2_000_000, {start}, {start + 6})")
    assert [each.receive() for each in together] == pytest.approx([30, 70], abs=3)


def test_timing_kernels_does_not_spoil_a_capture(rig):
    process = capped(rig, 50)
    kernel, stream, other = process("function(), new_stream(), new_stream()")
    work = f"[launcher({kernel}, 1_000_000, each)() for each in [{stream}, {other}] * 20]"
    graph = process(f"captured({stream}, lambda: {work})")
    assert process(f"call('cuGraphLaunch', {graph}, {stream}), sync()") == (0, 0)


def test_timing_kernels_survives_the_end_of_their_context(rig):
    process = capped(rig, 50)
    for _ in range(3):
        assert (
            process("retain() and [launcher(k, 1000)() for k in [function()] * 200]") == [0] * 200
        )
        assert process("call('cuDevicePrimaryCtxReset_v2', 0)") == 0
