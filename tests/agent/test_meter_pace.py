"""When the meter measures again."""

import asyncio
import os
import time
from types import SimpleNamespace

import pynvml
import pytest

from gpuslice.agent import processes
from gpuslice.agent.grants.records import Record, RecordStore
from gpuslice.agent.usage import meter as metering
from gpuslice.agent.usage.meter import Meter, Tenant
from gpuslice.agent.usage.wakeups import Wakeups
from gpuslice.core.model.grants import Grant
from gpuslice.hardware.driver import activity
from tests.builders import node

(CARD,) = node(8000).cards
NO_PID = 2**22 + 1  # above the kernel's limit
GRANT = Grant(container="main", uuid=CARD.uuid, index=0, memory_mib=1000, compute=30)
TENANTS = {"u": Tenant(Record(uid="u", pod="default/p", grants=(GRANT,)), {})}


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(bytes={1: 100}, gpu=0, samples=[], whole=[], lost=False, rung=False)

    def handle(_):
        if card.lost:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    monkeypatch.setattr(activity, "driver_major", lambda: 550)
    monkeypatch.setattr(activity, "process_bytes", lambda _: card.bytes)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda _: card)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetProcessUtilization", lambda *_: card.samples)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetSamples", lambda *_: (1, card.whole))
    return card


@pytest.mark.parametrize(
    ("tenants", "at_first", "later", "expected"),
    [
        (TENANTS, {}, {}, [1, "unchanged", 1]),
        (TENANTS, {}, {"rung": True}, [1]),
        (TENANTS, {}, {"bytes": {1: 200}}, [1]),
        (TENANTS, {}, {"gpu": 40}, [1]),
        (TENANTS, {}, {"lost": True}, [1]),
        (TENANTS, {"gpu": 40}, {}, [0.25]),
        ({}, {}, {}, [1]),
    ],
)
def test_a_round_is_put_off_only_if_it_would_tell_nothing_new(
    monkeypatch, tmp_path, card, tenants, at_first, later, expected
):
    steps = []

    async def wait(_, seconds):
        steps.append(seconds)
        return card.rung

    monkeypatch.setattr(Wakeups, "wait", wait)
    monkeypatch.setattr(metering, "_QUICK_ROUND_SECONDS", 3600)
    meter = Meter(RecordStore(tmp_path))
    vars(card).update(at_first)
    meter.measure(tenants, [CARD])
    vars(card).update(later)
    asyncio.run(meter.until_due(lambda: steps.append("unchanged")))
    assert steps == expected


@pytest.mark.parametrize(
    ("driver", "starts", "process_lives", "expected"),
    [
        (580, False, True, 2),
        (580, True, True, 0.5),
        (580, False, False, 0.5),
        (550, True, True, 0.25),
    ],
)
def test_a_round_comes_sooner_when_a_pod_starts_or_a_process_ends(
    monkeypatch, tmp_path, card, driver, starts, process_lives, expected
):
    waits = []

    async def wait(*arguments):
        waits.append(arguments[-1])

    card.bytes = {os.getpid() if process_lives else NO_PID: 100}
    member = SimpleNamespace(pod="u", container_id=None)
    monkeypatch.setattr(processes, "membership", lambda *_: member)
    monkeypatch.setattr(activity, "driver_major", lambda: driver)
    monkeypatch.setattr(metering, "_QUICK_ROUND_SECONDS", 3600)
    monkeypatch.setattr(Wakeups, "wait", wait)
    meter = Meter(RecordStore(tmp_path), lambda: starts)
    meter.measure(TENANTS, [CARD])
    if driver == 580:
        monkeypatch.setattr(asyncio, "sleep", wait)
    asyncio.run(meter.until_due())
    assert sum(waits) == expected


def test_a_look_leaves_a_burst_that_is_over_for_the_next_round(card):
    seen = activity.CardActivity(CARD.uuid)
    seen.refresh()
    card.samples = [SimpleNamespace(pid=1, smUtil=30, timeStamp=time.time_ns() // 1000)]
    card.whole = [SimpleNamespace(sampleValue=SimpleNamespace(uiVal=n)) for n in (60, 0)]
    assert seen.has_changed()
    seen.refresh()
    assert seen.percent_of({1}) == 30


def test_the_cards_time_is_divided_as_its_samples_are_though_idle_ones_name_nobody(card):
    seen, now = activity.CardActivity(CARD.uuid), time.time_ns() // 1000 - 1000
    card.samples = [SimpleNamespace(pid=p, smUtil=n, timeStamp=now) for p, n in [(1, 4), (2, 12)]]
    card.whole = [SimpleNamespace(sampleValue=SimpleNamespace(uiVal=40))] * 12
    seen.refresh()
    assert (seen.percent_of({1}), seen.percent_besides({1})) == (10, 30)


def test_a_doorbell_that_cannot_listen_takes_a_limiter_to_be_waiting(tmp_path):
    wakeups = Wakeups()
    wakeups.listen_to([tmp_path])
    assert not asyncio.run(wakeups.wait(0))
    wakeups.listen_to([tmp_path, tmp_path / "missing"])
    assert asyncio.run(wakeups.wait(0))
