"""Compute shares among the jobs of one machine."""

import sys
import time

import pytest

from tests.conftest import CHECKOUT

WORKLOAD = sys.executable, CHECKOUT / "tests/native/support/workload.py"


def test_a_job_that_was_there_first_yields_to_an_owner(machine):
    def job(flags):
        started = machine.start(f"--memory 1Gi {flags}", *WORKLOAD)
        print("retain() and launcher(function(), 1)()", file=started.stdin)
        assert started.stdout.readline() == "0\n"
        return started

    jobs = [job(""), job("--compute 70")]
    start = time.time() + 4
    # What the first queues before it has noticed the owner runs first, so it must not be seconds.
    for each, depth in zip(jobs, (10, None), strict=True):
        print(f"share_between(20_000_000, {start}, {start + 5}, {depth})", file=each.stdin)
    assert [float(each.stdout.readline()) for each in jobs] == pytest.approx([30, 70], abs=3)
