import os

import pytest

from gpuslice.core.model.grants import Grant
from gpuslice.hardware.driver.nvml import Reading
from gpuslice.hardware.unmanaged import with_unmanaged
from tests.builders import cards

TENANT, STRANGER, ENDED = os.getpid(), os.getppid(), 1 << 30


@pytest.mark.parametrize(
    ("used", "processes", "unmanaged"),
    [
        (3000, {TENANT: 3000}, 0),
        (3000, {TENANT: 500}, 0),  # the rest is managed memory, which the list leaves out
        (3500, {TENANT: 500, STRANGER: 3000}, 3000),
        (3000, {}, 3000),
        (9000, {TENANT: 4000}, 5000),
        (3000, {ENDED: 3000}, 0),
        (9000, {ENDED: 9000}, 5000),
    ],
)
def test_a_card_with_4000_mib_booked(used, processes, unmanaged):
    (card,) = cards(16000)
    grant = Grant(container="c", uuid=card.uuid, index=0, memory_mib=4000)
    reading = Reading(card, used << 20, {pid: mib << 20 for pid, mib in processes.items()})
    found = with_unmanaged(reading, {"ours": (grant,)}, {TENANT: "ours"}.get)
    assert found.unmanaged_mib == unmanaged


def test_a_tenants_excess_is_not_hidden_by_what_a_neighbour_leaves_unused():
    (card,) = cards(16000)
    grants = (Grant(container="c", uuid=card.uuid, index=0, memory_mib=4000),)
    reading = Reading(card, 5500 << 20, {TENANT: 5000 << 20, STRANGER: 500 << 20})
    found = with_unmanaged(reading, {"a": grants, "b": grants}, {TENANT: "a", STRANGER: "b"}.get)
    assert found.unmanaged_mib == 1000
