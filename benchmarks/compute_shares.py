"""What busy tenants get of a simulated card, and how soon an owner has lent time back.

Each case has a card of its own. A tenant's figure is the percent of the time that its kernels ran.
"""

import argparse
import ast
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpuslice.core.model.cards import Card, Node
from gpuslice.core.model.grants import Grant
from gpuslice.hardware.saved.smi import made_up_uuid
from gpuslice.limiter import neighbours
from gpuslice.limiter.files import LIMITS_VARIABLE, library, limits_text
from gpuslice.simulator.machine import SimulatedMachine

WORKLOAD = Path(__file__).parent.parent / "tests/native/support/workload.py"
CARD = Card(index=0, uuid=made_up_uuid("bench", 0), model="large", total_mib=1 << 16)
SETTLING_SECONDS = 4
WAKINGS = 5


class Tenant(NamedTuple):
    share: int = 0
    kernel_ms: float = 10
    processes: int = 1
    burst: bool = False
    depth: int | None = None  # it waits for its kernels after so many
    pause: float = 0  # and then rests for so many seconds


CASES = {
    "70, and three with no share": [Tenant(70), *[Tenant()] * 3],
    "The same, with 50 µs kernels": [Tenant(70, 0.05), *[Tenant(0, 0.05)] * 3],
    "The same, the owner waiting for each kernel": [Tenant(70, depth=1), *[Tenant()] * 3],
    "The same, the others with 200 ms kernels": [Tenant(70), *[Tenant(0, 200)] * 3],
    "The same, the others with 1, 10 and 100 ms": [
        Tenant(70),
        *(Tenant(0, 10**n) for n in range(3)),
    ],
    "70, and eight processes with no share": [Tenant(70), Tenant(processes=8)],
    "70, and 20 in six processes": [Tenant(70), Tenant(20, processes=6)],
    "70, and 10 bursting": [Tenant(70), Tenant(10, burst=True)],
    "70 and 10, both bursting": [Tenant(70, burst=True), Tenant(10, burst=True)],
    "50, 20, 10, and two with no share": [Tenant(50), Tenant(20), Tenant(10), Tenant(), Tenant()],
    "70, 30, and one with no share": [Tenant(70), Tenant(30), Tenant()],
    "100, and one with no share": [Tenant(100), Tenant()],
    "70 launching 1 ms in 20, and one with no share": [
        Tenant(70, 1, depth=1, pause=0.02),
        Tenant(),
    ],
}
LENDING = {
    "Three with no share": [Tenant()] * 3,
    "Three with no share, with 100 ms kernels": [Tenant(0, 100)] * 3,
    "10 bursting": [Tenant(10, burst=True)],
}


def _send(process: "subprocess.Popen[str]", expression: str) -> None:
    print(expression, file=process.stdin, flush=True)


def _receive(process: "subprocess.Popen[str]") -> Any:
    assert process.stdout is not None
    return ast.literal_eval(process.stdout.readline())


def _start(stack: ExitStack, tenants: list[Tenant]) -> list[list["subprocess.Popen[str]"]]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    bare = SimulatedMachine.create(folder, Node("bench", (CARD,))).environment(os.environ)
    started = []
    for name, tenant in enumerate(tenants):
        grant = Grant(container="c", uuid=CARD.uuid, index=0, memory_mib=8000, compute=tenant.share)
        limits, usage, activity = (folder / f"{name}.{k}" for k in ("limits", "usage", "activity"))
        usage.touch()
        limits.write_bytes(limits_text((grant,), usage, burst=tenant.burst))
        (folder / f"{name}.neighbours").symlink_to(folder)
        neighbours.ensure_activity(activity, 0o644)
        neighbours.enter(folder, str(name), activity, (grant,))
        env = bare | {"LD_PRELOAD": str(library()), LIMITS_VARIABLE: str(limits)}
        pipe, command = subprocess.PIPE, [sys.executable, str(WORKLOAD)]
        started.append(
            [
                subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)
                for _ in range(tenant.processes)
            ]
        )
    for process in (process for each in started for process in each):
        stack.enter_context(process)
        stack.callback(process.kill)
        with suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, process.pid, -15)
        _send(process, "retain()")
        assert _receive(process) > 0
    return started


def _shares(tenants: list[Tenant], seconds: float) -> list[float]:
    with ExitStack() as stack:
        started = _start(stack, tenants)
        start = time.time() + SETTLING_SECONDS
        for tenant, processes in zip(tenants, started, strict=True):
            work = f"{int(tenant.kernel_ms * 1e6)}, {start}, {start + seconds}"
            for process in processes:
                _send(process, f"share_between({work}, {tenant.depth}, {tenant.pause})")
        return [sum(map(_receive, processes)) for processes in started]


def _delays(borrowers: list[Tenant]) -> list[float]:
    """The seconds after each waking until an owner of 70 has its share for the next 200 ms."""
    with ExitStack() as stack:
        (owner,), *others = _start(stack, [Tenant(70), *borrowers])
        for tenant, (process,) in zip(borrowers, others, strict=True):
            _send(process, f"share_between({int(tenant.kernel_ms * 1e6)}, 0, time.time() + 999)")
        delays = []
        for at in range(WAKINGS):
            time.sleep(4 + at / 70)
            _send(owner, "seconds_until_share(5_000_000, 70)")
            delays.append(_receive(owner))
        return sorted(delays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    seconds = parser.parse_args().seconds
    with ThreadPoolExecutor(8) as pool:
        lending = [pool.submit(_delays, each) for each in LENDING.values()]
        found = list(pool.map(lambda tenants: _shares(tenants, seconds), CASES.values()))
    print("| Tenants | Percent of the card | Card busy |\n|---|---|---|")
    for label, shares in zip(CASES, found, strict=True):
        print(f"| {label} | {', '.join(f'{each:.1f}' for each in shares)} | {sum(shares):.1f} |")
    print("\n| Borrowers | Median | Longest |\n|---|---|---|")
    missed = abs(found[0][0] - 70) > 3 or sum(found[0]) < 95
    for (label, borrowers), waking in zip(LENDING.items(), lending, strict=True):
        delays = [each * 1000 for each in waking.result()]
        print(f"| {label} | {delays[WAKINGS // 2]:.0f} ms | {delays[-1]:.0f} ms |")
        missed |= delays[-1] > 200 + borrowers[0].kernel_ms
    if missed:
        raise SystemExit("a target was missed")


if __name__ == "__main__":
    main()
