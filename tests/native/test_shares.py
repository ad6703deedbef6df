"""The compute share on what real drivers offer: one pid a sample, and slow first launches."""

import itertools
import time

import pytest

from tests.builders import node

MS = 1_000_000
BUSY = f"share_of_card({10 * MS}, {{}}, {{}})"
# Turns are equal, so 70 can be had only beside a neighbour that has a cap too. 0 is none.
CASES = {
    "10": [(10, BUSY), (0, BUSY)],
    "30": [(30, BUSY), (0, BUSY)],
    "70": [(70, BUSY), (30, f"share_of_card({7 * MS}, {{}}, {{}})")],
    "30 alone": [(30, BUSY)],
    "30 of any length": [
        (30, f"share_with_kernels_of([{2 * MS}, {40 * MS}], {{}}, {{}})"),
        (0, BUSY),
    ],
    "half of 10": [(10, f"longest_wait({5 * MS}, 5, {{1}})"), (0, BUSY)],
    "half of 30": [(30, f"longest_wait({20 * MS}, 15, {{1}})"), (0, BUSY)],
}


def tenant(bench, card, cap, name="workload"):
    process = bench.start(bench.limited(*[0] * card, 2000, name=name, compute=cap))
    process.put_first()
    assert process("retain()") > 0
    return process


@pytest.mark.minute
def test_caps_hold_for_a_minute_beside_a_busy_neighbour_under_both_idle_rules(bench):
    """All at once, each on a card of its own, whose number seeds its samples."""
    tenants = {}
    for keeps, (card, case) in itertools.product((False, True), enumerate(CASES)):
        bench.use(node(*[16000] * len(CASES)), idle_keeps_owner=keeps)
        for at, (cap, _) in enumerate(CASES[case]):
            tenants[case, keeps, at] = tenant(bench, card, cap, f"t{len(tenants)}")
    start = time.time() + 2
    for (case, _, at), process in tenants.items():
        process.send(CASES[case][at][1].format(start, start + 60))
    found = {key: process.receive() for key, process in tenants.items()}
    print(found)
    waits = {key: found.pop(key) for key in tenants if key[0].startswith("half") and not key[2]}
    assert max(waits.values()) < 0.1, waits
    caps = {key: cap for key in found if (cap := CASES[key[0]][key[2]][0])}
    assert {key: found[key] for key in caps} == pytest.approx(caps, abs=3)


def seconds_for(process, work):
    return process(f"(began := time.monotonic(), {work}, sync(), time.monotonic() - began)[-1]")


def test_a_slow_first_launch_is_not_card_time(bench):
    bench.use(node(16000), first_launch_ms=3000)
    work = f"[launch() for launch in [launcher(function(), {MS})] * 100]"
    assert 3 < seconds_for(tenant(bench, 0, 10), work) <= 4


def test_launches_that_wait_for_their_kernels_are_card_time(bench):
    process = bench.start(bench.limited(2000, compute=20) | {"CUDA_LAUNCH_BLOCKING": "1"})
    start = time.time() + 2
    share = process(f"retain() and share_of_card({10 * MS}, {start}, {start + 3})")
    assert share == pytest.approx(20, abs=3)


def test_launches_in_a_green_contexts_stream_are_capped(bench):
    process, start = tenant(bench, 0, 20), time.time() + 2
    green, stream = process("(made := green()), out('cuGreenCtxStreamCreate', made, 1, 0)")
    share = process(f"share_of_card({10 * MS}, {start}, {start + 3}, stream={stream})")
    assert share == pytest.approx(20, abs=3)
    assert process(f"call('cuGreenCtxDestroy', {green}), launcher(function(), 1)()") == (0, 0)


def test_a_light_tenant_does_not_wait_however_its_pace_meets_the_samples(bench):
    """Three launches to a sample, so each tenant is named either far too often or never."""
    bench.use(node(*[16000] * 8))
    pairs = [
        (tenant(bench, card, 10, f"a{card}"), tenant(bench, card, 0, f"b{card}"))
        for card in range(8)
    ]
    start = time.time() + 1
    for at, (light, neighbour) in enumerate(pairs):
        neighbour.send(BUSY.format(start, start + 16))
        begin = f"time.sleep({start + at / 144} - time.time())"
        light.send(f"{begin} or longest_wait({3_222_222}, 5.8, {start + 16})")
    assert max(light.receive() for light, _ in pairs) < 0.1


@pytest.mark.long
def test_a_tenant_at_half_its_share_does_not_wait_at_any_phase_of_the_samples(bench):
    pairs = []
    for at in range(40):
        bench.use(node(*[16000] * 7, name=f"n{at}"))
        pairs.append((tenant(bench, 6, 30, f"a{at}"), tenant(bench, 6, 0, f"b{at}")))
    start = time.time() + 2
    for at, (light, neighbour) in enumerate(pairs):
        neighbour.send(BUSY.format(start, start + 60))
        light.send(f"time.sleep({at / 59}) or longest_wait({20 * MS}, 15, {start + 60})")
    assert max(light.receive() for light, _ in pairs) < 0.1
