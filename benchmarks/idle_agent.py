"""What an agent with 8 cards and 50 tenants costs while no pod comes or goes.

Run as root: .venv/bin/python -m benchmarks.idle_agent

The agent is the chart's pod on the real kubelet, with its probes, and is scraped every 15 s. The
baseline is that kubelet, over the same minute. On the older driver the agent also measures for each
container's limiter.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.support.verdicts import Verdicts
from testbed import tools
from testbed.deployment import Deployment
from testbed.host import cpu_seconds, resident_kib, wait_for
from testbed.image import IMAGE
from testbed.layouts import NodeLayout

TARGET_MB = 100
TARGET_PERCENT = 2
TENANTS = 50
DRIVERS = ("580.65.06", "550.54.15")
_NODE = "n1"
_CARDS = {"model": "NVIDIA L40S", "memory": "46068Mi", "reserved": "609Mi", "count": 4}
_SCRAPE_SECONDS = 15


def tenant(number: int) -> dict[str, object]:
    """Seven fit on a card, so every card has some."""
    limits = {"gpuslice.io/memory": "6Gi", "gpuslice.io/compute": "10"}
    container = {"name": "c", "image": IMAGE, "resources": {"limits": limits}}
    spec = {"containers": [container], "automountServiceAccountToken": False}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"t{number}"}, "spec": spec}


def measure(deployment: Deployment, seconds: int) -> list[tuple[float, float]]:
    """MB and percent of a core, of the agent and of kubelet."""
    cluster = deployment.cluster
    pods = {"apiVersion": "v1", "kind": "List", "items": list(map(tenant, range(TENANTS)))}
    cluster.kubectl("create", "--validate=false", "-f", "-", stdin=json.dumps(pods))
    measured = r"\ngpuslice_container_memory_used_bytes\{.*\} [1-9]"
    wait_for(
        lambda: len(re.findall(measured, deployment.metrics(_NODE))) == TENANTS, "tenants", 180
    )
    time.sleep(_SCRAPE_SECONDS)
    pids = deployment.agent(_NODE).pid(), cluster.kubelet_pid(_NODE)
    before, began = list(map(cpu_seconds, pids)), time.monotonic()
    while time.monotonic() - began < seconds:
        deployment.metrics(_NODE)
        time.sleep(_SCRAPE_SECONDS)
    took = time.monotonic() - began
    return [
        (resident_kib(pid) * 1024 / 1e6, 100 * (cpu_seconds(pid) - used) / took)
        for pid, used in zip(pids, before, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--driver", action="append", help=f"default: {' and '.join(DRIVERS)}")
    options, verdicts = parser.parse_args(), Verdicts()
    if reason := tools.missing():
        sys.exit(reason)
    with tempfile.NamedTemporaryFile("w", suffix=".json") as cards:
        halves = [{**_CARDS, "numa": numa} for numa in (0, 1)]
        print(json.dumps({"nodes": [{"name": _NODE, "cards": halves}]}), file=cards, flush=True)
        for driver in options.driver or DRIVERS:
            layout = {_NODE: NodeLayout(handover="cdi", driver=driver)}
            deployment = Deployment("benchmark", layout, Path(cards.name))
            deployment.cluster.down()
            try:
                deployment.up()
                (mb, percent), (its_mb, its_percent) = measure(deployment, options.seconds)
            finally:
                deployment.cluster.down()
            print(
                f"driver {driver}: {mb:.0f} MB, {mb / its_mb:.2f} of kubelet's; "
                f"{verdicts.of(mb < TARGET_MB, f'under {TARGET_MB} MB')}\n"
                f"driver {driver}: {percent:.2f}% of a core, {percent / its_percent:.2f} of "
                f"kubelet's; {verdicts.of(percent < TARGET_PERCENT, f'under {TARGET_PERCENT}%')}"
            )
    sys.exit(verdicts.missed > 0)


if __name__ == "__main__":
    main()
