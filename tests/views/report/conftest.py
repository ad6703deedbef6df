"""A real Prometheus, with four hours of what real agents exported on a clock of our own."""

import socket
import subprocess
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime

import httpx2 as httpx
import pytest

from gpuslice.core.model.cards import Node
from testbed.host import wait_for
from tests.builders import cards, container, pod
from tests.monitoring.scrapes import MeteredAgent, Scrape, need, promtool
from tests.scheduler.harness import Scheduler

MIDNIGHT = datetime(2024, 3, 1, tzinfo=UTC).timestamp()
SCRAPE_MINUTES = 5
A100, T4 = "NVIDIA A100-SXM4-80GB", "Tesla T4"
# By model: each pod's name, team, MiB of 8000 booked and used, and its first and last minute.
PODS = {
    A100: [
        ("ml/long", "vision", 4000, 2000, -600, 999),  # older than Prometheus's data
        ("ml/twin", "007", 2000, 1000, 30, 90),
        ("ml/twin", "007", 2000, 2000, 100, 160),
    ],
    T4: [
        ("web/short", None, 8000, 4000, 61, 62),  # between two scrapes
        ("web/steady", "vision", 2000, 2000, 110, 230),
    ],
}
UNSCRAPED = range(115, 141)  # and then the agents have other addresses


def history(folder, model):
    """Each sample of one node's agent, with its minute."""
    agent, running = MeteredAgent(folder, 8000), {}
    agent.guard.cards = cards(8000, model=model)
    for minute in (-600, *range(241)):
        agent.now = MIDNIGHT + 60 * minute
        for entry in PODS[model]:
            name, team, booked, _, first, last = entry
            if minute == first:
                made = pod(name.split("/")[1], container(memory=booked))
                made.metadata.namespace = name.split("/")[0]
                made.metadata.labels = {"team": team} if team else {}
                running[entry] = agent.see(Scheduler(Node("a", agent.guard.cards)).run(made))
            elif minute == last:
                agent.guard.forget_pod(running.pop(entry))
                agent.settle()
        agent.accountant.count()
        agent.measure(*((each, 0, entry[3]) for entry, each in running.items()))
        if minute >= 0 and minute % SCRAPE_MINUTES == 0 and minute not in UNSCRAPED:
            agent.count()
            yield from ((minute, each) for each in Scrape.of(agent.metrics).samples)


@pytest.fixture(scope="package")
def prometheus(tmp_path_factory):
    program, folder = need("prometheus"), tmp_path_factory.mktemp("prometheus")
    lines = defaultdict(list)
    for model in PODS:
        for minute, sample in history(tmp_path_factory.mktemp("agent"), model):
            labels = {**sample.labels, "instance": f"{model} {minute > UNSCRAPED[0]}"}
            if model == T4 and "pod" in labels:  # as if it were scraped without honor_labels
                labels |= {f"exported_{key}": labels[key] for key in ("namespace", "pod")}
                labels |= {"namespace": "gpuslice", "pod": "agent"}
            text = ",".join(f'{key}="{value}"' for key, value in labels.items())
            at = MIDNIGHT + 60 * minute + 1
            lines[sample.name].append(f"{sample.name}{{{text}}} {sample.value} {at}\n")
    (folder / "samples").write_text("".join(map("".join, lines.values())) + "# EOF\n")
    promtool("tsdb", "create-blocks-from", "openmetrics", folder / "samples", folder / "data")
    (folder / "prometheus.yml").touch()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]

    def is_ready():
        with suppress(httpx.HTTPError):
            return httpx.get(f"http://{address}/-/ready", trust_env=False).is_success

    command = [program, *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(is_ready, "Prometheus")
            yield f"http://{address}"
        finally:
            server.kill()


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("GPUSLICE_PROMETHEUS", "GPUSLICE_PROMETHEUS_TOKEN"):
        monkeypatch.delenv(name, raising=False)
