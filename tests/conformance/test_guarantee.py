"""The compute share as a guarantee, among tenants that have activity files."""

import time

import pytest

from tests.conformance.test_compute import capped

MS = 1_000_000


def test_an_owner_gets_its_share_beside_three_busy_tenants_that_have_none(rig):
    # A real card adds a gap to each kernel, which is card time too.
    unit = rig.with_context(rig.bare())(f"kernel_nanoseconds({10 * MS})") if rig.real else 10 * MS
    tenants = [capped(rig, 70), *(capped(rig, 0, name) for name in "abc")]
    start = time.time() + 4
    for each in tenants:
        each.send(f"share_between({10 * MS}, {start}, {start + 8})")
    found = [each.receive() * unit / (10 * MS) for each in tenants]
    print("shares:", *(f"{share:.1f}" for share in found))
    assert found == pytest.approx([70, 10, 10, 10], abs=3)
    assert sum(found) >= 95


@pytest.mark.parametrize("borrowers", [[0, 0, 0], [10]], ids=["no share", "bursting"])
def test_an_idle_owners_time_is_lent_and_comes_back_within_200_ms_and_a_kernel(rig, borrowers):
    owner = capped(rig, 70)
    others = [capped(rig, share, f"t{at}", burst=True) for at, share in enumerate(borrowers)]
    start = time.time() + 1
    for each in others:
        each.send(f"share_between({10 * MS}, {start}, {start + 2})")
    assert sum(each.receive() for each in others) > 90
    for each in others:
        each.send(f"share_between({10 * MS}, 0, time.time() + 60)")
    time.sleep(1)
    delay = owner(f"seconds_until_share({5 * MS}, 70)")
    print(f"back after {delay * 1000:.0f} ms")
    assert delay <= 0.21
