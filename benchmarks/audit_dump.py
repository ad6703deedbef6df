"""Time and memory of `gpuslice audit` on large dumps, beside Python's json.load of the same file.

Run: .venv/bin/python -m benchmarks.audit_dump [--yaml]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.support import dumps

NODE_COUNTS = (1250, 2500, 5000)
ROUNDS = 3
_BASELINE = "import json, sys; json.load(open(sys.argv[1]))"
# In a process of its own: a child's peak memory starts from its parent's.
WRITE = (
    "import sys, pathlib, benchmarks.support.dumps as d; d.write_{}(pathlib.Path(sys.argv[1]), {})"
)


def measure(arguments: list[str | Path], output: Path) -> tuple[float, float]:
    """Seconds, and MB at the peak."""
    start = time.perf_counter()
    with (
        output.open("w") as file,
        subprocess.Popen([sys.executable, *arguments], stdout=file) as child,
    ):
        _, _, usage = os.wait4(child.pid, 0)
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def report(folder: Path, nodes: int, kind: str, rounds: int) -> None:
    dump, twin, output = folder / f"dump.{kind}", folder / "dump.json", folder / "output"
    for each in {kind, "json"}:
        writing = WRITE.format(each, nodes)
        subprocess.run([sys.executable, "-c", writing, folder / f"dump.{each}"], check=True)
    baselines, audits = [], []
    for _ in range(rounds):
        baselines.append(measure(["-c", _BASELINE, twin], output))
        audits.append(measure(["-m", "gpuslice", "audit", "--cluster", dump], output))
    with output.open("rb") as file:
        file.seek(-100, os.SEEK_END)
        summary = file.read().decode().splitlines()[-1]
    expected = f"Oversold: {dumps.oversold_cards(nodes)} of {nodes * dumps.CARDS_PER_NODE} cards."
    if summary != expected:
        sys.exit(f"the audit said {summary!r}, and not {expected!r}")
    seconds, megabytes = (statistics.median(each) for each in zip(*audits, strict=True))
    base_seconds, base_megabytes = (
        statistics.median(each) for each in zip(*baselines, strict=True)
    )
    pods = nodes * dumps.PODS_PER_NODE
    print(
        f"{kind} {dump.stat().st_size / 1e6:4.0f} MB, {nodes} nodes, {pods} pods: "
        f"{seconds:5.1f} s ({seconds / base_seconds:.2f}x), {seconds / pods * 1e6:.0f} µs a pod, "
        f"{megabytes:4.0f} MB ({megabytes / base_megabytes:.2f}x)",
        flush=True,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for nodes in NODE_COUNTS:
            report(Path(folder), nodes, "json", ROUNDS)
        if "--yaml" in sys.argv:
            report(Path(folder), NODE_COUNTS[-1], "yaml", 1)


if __name__ == "__main__":
    main()
