"""When the meter measures again, on a driver whose limiters depend on it."""

import asyncio

import pytest

from gpuslice.agent.doorbell import Doorbell
from gpuslice.agent.meter import Meter, Tenant
from gpuslice.agent.records import Record, RecordStore
from gpuslice.core.errors import InputError
from gpuslice.core.grants import Grant
from gpuslice.hardware import activity
from tests.builders import node

(CARD,) = node(8000).cards
GRANT = Grant(container="main", uuid=CARD.uuid, index=0, memory_mib=1000)
TENANTS = {"u": Tenant(Record(uid="u", pod="default/p", grants=(GRANT,)), {})}


def stay(card):
    card.bytes, card.busy_nanoseconds = {1: 100}, {1: 0}


def grow(card):
    card.bytes = {1: 200}


def work(card):
    card.busy_nanoseconds = {1: 5}


def fail(card):
    raise InputError("the card is lost")


@pytest.mark.parametrize(
    ("tenants", "meanwhile", "rung", "seconds"),
    [
        (TENANTS, stay, False, 2),
        (TENANTS, stay, True, 1),
        (TENANTS, grow, False, 1),
        (TENANTS, work, False, 1),
        (TENANTS, fail, False, 1),
        ({}, stay, False, 1),
    ],
)
def test_a_round_is_put_off_only_if_it_would_tell_nothing_new(
    monkeypatch, tmp_path, tenants, meanwhile, rung, seconds
):
    waits = []

    async def wait(_, at_most):
        waits.append(at_most)
        return rung

    monkeypatch.setattr(Doorbell, "wait", wait)
    monkeypatch.setattr(activity, "driver_major", lambda: 550)
    monkeypatch.setattr(activity.CardActivity, "refresh", stay)
    meter = Meter(RecordStore(tmp_path))
    meter.measure(tenants, [CARD])
    monkeypatch.setattr(activity.CardActivity, "refresh", meanwhile)
    asyncio.run(meter.until_due())
    assert sum(waits) == seconds
