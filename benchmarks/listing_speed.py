"""`gpuslice show-gpus`, start to finish, with 10 MB of made-up catalog in its cache.

Run: .venv/bin/python -m benchmarks.listing_speed
"""

import csv
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.support.verdicts import Verdicts
from gpuslice.catalog.built_in import built_in

GPUSLICE = [sys.executable, "-m", "gpuslice"]
QUERY = [*GPUSLICE, "show-gpus", "A100:8", "--cloud", "aws"]
CLOUD_BYTES = {"aws": 4_000_000, "azure": 3_000_000, "gcp": 2_000_000, "runpod": 1_000_000}
HEADER = (
    "InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Price,SpotPrice,Region,"
    "AvailabilityZone"
)


def rows(cloud: str) -> Iterator[list[object]]:
    """Every row has a GPU, which is more work than the real files, where most have none."""
    chance = random.Random(0)
    for zone, m in itertools.product(range(10_000), (built_in(cloud) or built_in("aws")).values()):
        gpus = [{"Name": m.gpu, "MemoryInfo": {"SizeInMiB": m.device_memory_mib}}]
        sizes = [m.quantity, m.vcpus, (m.host_memory_mib or 0) / 1024, {"Gpus": gpus}]
        prices = [round(chance.uniform(1, 99), 4) for _ in range(2)]
        yield [m.instance_type, m.gpu, *sizes, *prices, f"region-{zone // 3}", f"zone-{zone}"]


def write_catalog(folder: Path) -> list[Path]:
    for cloud, size in CLOUD_BYTES.items():
        (folder / cloud).mkdir(parents=True)
        with (folder / cloud / "vms.csv").open("w") as file:
            written, writer, left = file.write(HEADER + "\n"), csv.writer(file), rows(cloud)
            while written < size:
                written += writer.writerow(next(left))
    return list(folder.glob("*/vms.csv"))


def write_kubeconfig(path: Path, port: int) -> None:
    config = {
        "current-context": "it",
        "clusters": [{"name": "it", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "users": [{"name": "it", "user": {"token": "none"}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(config))


def main(home: Path) -> int:
    files = write_catalog(home / ".cache/gpuslice/catalog")
    environment = {"HOME": str(home), "GPUSLICE_STATE_DIR": str(home / "state")}
    verdicts = Verdicts()

    def timed(command: list[str], shows: str, runs: int, before: Callable[[], None]) -> list[float]:
        times = []
        for _ in range(runs):
            before()
            start = perf_counter()
            done = subprocess.run(command, env=environment, capture_output=True, check=True)
            times.append(perf_counter() - start)
            assert shows.encode() in done.stdout
        return times

    def report(
        label: str,
        command: list[str],
        shows: str,
        target: float | None = None,
        runs: int = 11,
        before: Callable[[], None] = lambda: None,
    ) -> None:
        times = timed(command, shows, runs, before)
        seconds = median(times)
        line = f"{label}: {seconds:.3f} s ({seconds / baseline:.0f}x), at most {max(times):.3f} s"
        verdict = f"; {verdicts.of(seconds < target, f'under {target:g} s')}" if target else ""
        print(line + verdict, flush=True)

    def change_files() -> None:
        for path in files:
            path.touch()

    baseline = median(timed([sys.executable, "-c", ""], "", 21, lambda: None))
    size = sum(path.stat().st_size for path in files) / 1e6
    print(f"Python starts in {baseline:.3f} s; {size:.1f} MB cached; load {os.getloadavg()[0]:.1f}")
    bare, priced = [*GPUSLICE, "show-gpus"], "Prices are in"
    report("gpuslice --help", [*GPUSLICE, "--help"], "show-gpus", 0.2)
    report("show-gpus --help", [*bare, "--help"], "DEVICE_MEM", 0.2)
    report("A100:8 --cloud aws, files changed", QUERY, priced, runs=3, before=change_files)
    report("show-gpus, files changed", bare, priced, runs=3, before=change_files)
    report("A100:8 --cloud aws", QUERY, priced, 0.4)
    report("A100:8 --cloud aws -o json", [*QUERY, "-o", "json"], "region-")
    report("show-gpus", bare, priced)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        write_kubeconfig(home / ".kube/config", server.getsockname()[1])
        report("A100:8 --cloud aws, the cluster refuses", QUERY, priced, 3, runs=3)
        server.listen()
        report("A100:8 --cloud aws, the cluster is silent", QUERY, priced, 3, runs=3)
    return verdicts.missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)) > 0)
