"""What the limiter adds to the bare simulated driver. Both are timed by turns in the same run."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from gpuslice.core.model.cards import Card, Node
from gpuslice.core.model.grants import Grant
from gpuslice.hardware.saved.smi import made_up_uuid
from gpuslice.limiter import neighbours
from gpuslice.limiter.files import LIMITS_VARIABLE, library, limits_text
from gpuslice.simulator.machine import SimulatedMachine, driver_library

ROUNDS = 21
CARD = Card(index=0, uuid=made_up_uuid("bench", 0), model="large", total_mib=1 << 20)
BESIDE_OWNER = "The same, beside an idle owner"
# A label, the program's case, live allocations, and processes.
CASES = [
    ("Allocate and free, 1 live", "allocate", 1, 1),
    ("The same, 1,000 live", "allocate", 1000, 1),
    ("The same, 100,000 live", "allocate", 100_000, 1),
    ("The same, 8 processes", "allocate", 1, 8),
    ("The same, 32 processes", "allocate", 1, 32),
    ("The same, 512 bytes", "small", 1, 1),
    ("Replace one of 100,000 at random", "replace", 100_000, 1),
    ("Allocate and free from a pool", "pooled", 1, 1),
    ("Launch, uncapped", "launch", 1, 1),
    (BESIDE_OWNER, "launch", 1, 1),
]

_Environment = Mapping[str, str]
_Processes = list["subprocess.Popen[str]"]


def _environments(folder: Path, context_ms: int = 0, share: int = 0) -> list[_Environment]:
    """Bare and limited, each on a machine of its own. `share` is an idle neighbour's."""
    place = Path(tempfile.mkdtemp(dir=folder))
    bare, limited = (
        SimulatedMachine.create(place / name, Node("bench", (CARD,)), context_ms=context_ms)
        for name in ("bare", "limited")
    )
    grant = Grant(container="bench", uuid=CARD.uuid, index=0, memory_mib=1 << 19)
    (place / "usage").touch()
    (place / "limits").write_bytes(limits_text((grant,), place / "usage"))
    (place / neighbours.FOLDER_NAME).symlink_to(place)
    for name, booked in (
        (neighbours.ACTIVITY_NAME, grant),
        ("other", replace(grant, compute=share)),
    ):
        neighbours.ensure_activity(place / name, 0o644)
        neighbours.enter(place, name, place / name, (booked,))
    limiter = {"LD_PRELOAD": str(library()), LIMITS_VARIABLE: str(place / "limits")}
    return [bare.environment(os.environ), limited.environment(os.environ) | limiter]


def _line(process: "subprocess.Popen[str]") -> str:
    assert process.stdout is not None
    if not (line := process.stdout.readline()):
        raise SystemExit("the timed program failed")
    return str(line)


@contextmanager
def _started(command: list[str], environment: _Environment, count: int) -> Iterator[_Processes]:
    pipe = subprocess.PIPE
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)
            )
            for _ in range(count)
        ]
        for process in processes:
            _line(process)
        yield processes


def _round(processes: _Processes) -> float:
    for process in processes:
        print(file=process.stdin, flush=True)
    return statistics.fmean(float(_line(process)) for process in processes)


def _start_milliseconds(program: str, environment: _Environment) -> float:
    start = time.perf_counter()
    with _started([program, "start", "0"], environment, 32):
        return (time.perf_counter() - start) * 1000


def _report(label: str, pairs: list[tuple[float, float]], unit: str) -> None:
    bare = statistics.median(pair[0] for pair in pairs)
    added = statistics.median(pair[1] - pair[0] for pair in pairs)
    print(f"| {label} | {bare:.0f} {unit} | {added:+.0f} {unit} | {(bare + added) / bare:.2f} |")


def main() -> None:
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as name:
        folder, program = Path(name), f"{name}/program"
        flags = ["-O2", f"-I{source.parent.parent}/native/include", "-pthread", "-o", program]
        subprocess.run(["cc", source, driver_library("libcuda.so.1"), *flags], check=True)
        print("| Case | Bare | Added | Ratio |\n|---|---|---|---|")
        for label, case, live, count in CASES:
            both = _environments(folder, share=70 if label == BESIDE_OWNER else 0)
            bare, limited = (_started([program, case, str(live)], each, count) for each in both)
            with bare as without, limited as under:
                _report(label, [(_round(without), _round(under)) for _ in range(ROUNDS)], "ns")
        starts = []
        for _ in range(ROUNDS):
            times = [_start_milliseconds(program, each) for each in _environments(folder, 100)]
            starts.append((times[0], times[1]))
        _report("Slowest of 32 starts, 100 ms context", starts, "ms")


if __name__ == "__main__":
    main()
