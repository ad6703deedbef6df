"""What 200 waiting jobs cost, how soon the first starts, and whether they keep their order.

Run: .venv/bin/python -m benchmarks.machine.waiters
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.support.verdicts import Verdicts
from testbed.host import all_pids, start_of

TARGET_PERCENT, TARGET_MIB, TARGET_MS = 5, 10, 200
_IDLE_SECONDS, _HANDOVERS = 60, 20
_MACHINE = {"nodes": [{"name": "m", "cards": [{"model": "Tesla T4", "memory": "16000Mi"}]}]}


class Queue:
    """Jobs for a machine's one card. Each notes its start, and ends when its input does."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.folder, self._cleanup = folder, cleanup
        self.jobs: list[subprocess.Popen[bytes]] = []
        (folder / "machine.json").write_text(json.dumps(_MACHINE))

    def add(self) -> None:
        run = ["run", "--simulate", "machine.json", "--wait", "--", "sh", "-c"]
        script = f"echo; echo {len(self.jobs)} >> order; exec cat"
        job = subprocess.Popen(
            [sys.executable, "-m", "gpuslice", *run, script],
            cwd=self.folder,
            env={**os.environ, "GPUSLICE_STATE_DIR": str(self.folder / "state")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._cleanup.callback(job.wait)
        self._cleanup.callback(job.terminate)
        self.jobs.append(job)
        _line_from(job)

    def planners(self) -> list[int]:
        title = f"gpuslice planner {self.folder}".encode()
        return [pid for pid in all_pids() if start_of(pid, "cmdline").startswith(title)]

    def hand_over(self, number: int) -> float:
        """Ends a job, and returns the seconds until the next one's first output."""
        began = time.monotonic()
        _end(self.jobs[number])
        _line_from(self.jobs[number + 1])
        return time.monotonic() - began


def _line_from(job: subprocess.Popen[bytes]) -> None:
    assert job.stdout is not None
    if not job.stdout.readline():
        sys.exit("a job ended before its turn")


def _end(job: subprocess.Popen[bytes]) -> None:
    assert job.stdin is not None
    job.stdin.close()


def _pss_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024


def _cpu_seconds(pids: Sequence[int]) -> float:
    """From the scheduler's count, since clock ticks are too coarse for so little."""
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def measure(count: int, cleanup: ExitStack, verdicts: Verdicts) -> None:
    queue = Queue(Path(cleanup.enter_context(tempfile.TemporaryDirectory())), cleanup)
    began = time.monotonic()
    queue.add()
    plain_ms = 1000 * (time.monotonic() - began)
    for _ in range(count):
        queue.add()

    waiters, (planner,) = [job.pid for job in queue.jobs[1:]], queue.planners()
    before = _cpu_seconds([*waiters, planner])
    time.sleep(_IDLE_SECONDS)
    percent = 100 * (_cpu_seconds([*waiters, planner]) - before) / _IDLE_SECONDS
    sizes, planner_mib = list(map(_pss_mib, waiters)), _pss_mib(planner)
    each_mib = max(sizes) + planner_mib / count
    print(
        f"{count} waiters and their planner: {percent:.2f}% of a core; "
        f"{verdicts.of(percent < TARGET_PERCENT, f'under {TARGET_PERCENT}%')}\n"
        f"PSS: {max(sizes):.1f} MiB for the largest waiter, {planner_mib:.1f} MiB for the planner; "
        f"{verdicts.of(each_mib < TARGET_MIB, f'under {TARGET_MIB} MiB each')}"
    )

    handovers = []
    for number in range(min(_HANDOVERS, count)):
        handovers.append(1000 * queue.hand_over(number))
        time.sleep(1.5)
    median, worst = statistics.median(handovers), max(handovers)
    print(
        f"from a job's end to the next one's start: median {median:.0f} ms, worst {worst:.0f} ms, "
        f"{median / plain_ms:.2f} of a start on an idle machine ({plain_ms:.0f} ms); "
        f"{verdicts.of(worst < TARGET_MS, f'under {TARGET_MS} ms')}"
    )

    for _ in range(4 * len(os.sched_getaffinity(0))):
        burner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        cleanup.callback(burner.wait)
        cleanup.callback(burner.kill)
    for job in queue.jobs[len(handovers) :]:
        _end(job)
    failed = sum(job.wait() != 0 for job in queue.jobs)
    order = list(map(int, (queue.folder / "order").read_text().split()))
    in_place = sum(number == at for at, number in enumerate(order[1:], 1))
    print(
        f"with four busy loops on each core: {in_place} of {count} started in their place; "
        f"{verdicts.of(in_place == count and not failed, 'all')}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiters", type=int, default=200)
    verdicts = Verdicts()
    with ExitStack() as cleanup:
        measure(parser.parse_args().waiters, cleanup, verdicts)
    sys.exit(verdicts.missed > 0)


if __name__ == "__main__":
    main()
