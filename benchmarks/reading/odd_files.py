"""How soon 30 MB that are no manifest are refused, and what the text `&base` costs a dump.

Run: .venv/bin/python -m benchmarks.reading.odd_files
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.audit_dump import WRITE
from benchmarks.support.verdicts import Verdicts

SIZE, DUMP_NODES, ROUNDS = 30_000_000, 500, 3
# The start, the part that is repeated, and the end.
SHAPES = {
    "YAML numbers": ("", "- 1\n", ""),
    "YAML numbers, flow style": ("[", "1, ", "1]"),
    "YAML numbers under items": ("items:\n", "- 1\n", "kind: List\n"),
    "YAML numbers under items, flow style": ("kind: List\nitems: [", "1,", "1]"),
    "YAML numbers under nodes": ("nodes:\n", "- 1\n", ""),
    "YAML rows of numbers": ("", "- [1, 2, 3]\n", ""),
    "YAML small maps": ("", "- a: 1\n", ""),
    "YAML documents of a number": ("", "--- 1\n", ""),
    "JSON numbers": ("[", "1,", "1]"),
    "JSON numbers under items": ('{"kind": "List", "items": [', "1,", "1]}"),
    "JSON long numbers under items": ('{"kind": "List", "items": [', "1234567890,", "1]}"),
    "JSON empty lists under a key": ('{"a": [', "[],", "[]]}"),
    "JSON empty documents": ("", "{}\n", ""),
}
CLUSTER = Path(__file__).parents[2] / "examples/cluster.yaml"
_BASELINE = (
    "import sys, yaml, itertools; "
    "all(itertools.islice(yaml.parse(open(sys.argv[1], 'rb'), yaml.CSafeLoader), 10**6))"
)


def measure(*arguments: str | Path) -> tuple[float, float, int]:
    """CPU seconds, MB at the peak, and the exit status."""
    quiet = subprocess.DEVNULL
    with subprocess.Popen([sys.executable, *arguments], stdout=quiet, stderr=quiet) as child:
        _, status, usage = os.wait4(child.pid, 0)
    seconds = usage.ru_utime + usage.ru_stime
    return seconds, usage.ru_maxrss * 1024 / 1e6, os.waitstatus_to_exitcode(status)


def write(path: Path, start: str, part: str, end: str) -> None:
    with path.open("w") as file:
        file.write(start)
        file.writelines(part * (SIZE // 100 // len(part)) for _ in range(100))
        file.write(end)


def refusals(path: Path, verdicts: Verdicts) -> None:
    write(path, *SHAPES["YAML numbers"])
    baseline, _, _ = measure("-c", _BASELINE, path)
    print(f"libyaml gives Python a million events in {baseline:.1f} s")
    for name, shape in SHAPES.items():
        write(path, *shape)
        runs = [
            measure("-m", "gpuslice", "plan", "--cluster", *files)
            for files in ((CLUSTER, path), (path,))
        ]
        seconds, megabytes, _ = map(max, zip(*runs, strict=True))
        met = seconds < 5 and megabytes < 1000 and all(status == 2 for *_, status in runs)
        print(
            f"{name}: {seconds:.1f} s ({seconds / baseline:.1f}x), {megabytes:.0f} MB; "
            + verdicts.of(met, "refused in 5 s and 1 GB"),
            flush=True,
        )


def ampersand(folder: Path, verdicts: Verdicts) -> None:
    plain, marked = folder / "plain.yaml", folder / "marked.yaml"
    subprocess.run([sys.executable, "-c", WRITE.format("yaml", DUMP_NODES), plain], check=True)
    marked.write_bytes(plain.read_bytes().replace(b"value-3", b"copy &base now", 1))
    rounds = [
        [measure("-m", "gpuslice", "audit", "--cluster", dump) for dump in (plain, marked)]
        for _ in range(ROUNDS)
    ]
    without, with_it = map(min, zip(*rounds, strict=True))
    time, memory = with_it[0] / without[0], with_it[1] / without[1]
    print(
        f"with &base: {with_it[0]:.1f} s ({time:.2f}x), {with_it[1]:.0f} MB ({memory:.2f}x); "
        + verdicts.of(max(time, memory) < 1.1 and with_it[2] == without[2], "under 1.1x")
    )


def main(folder: Path) -> int:
    verdicts = Verdicts()
    refusals(folder / "odd.txt", verdicts)
    ampersand(folder, verdicts)
    return verdicts.missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)) > 0)
