"""gpuslice on the test cluster: the chart, installed with Helm, and a pool for each node."""

import json
import sys
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from testbed import components, dockerfile, tools
from testbed.cluster import Cluster
from testbed.components import Component, Process
from testbed.host import CHART, CHECKOUT, ClusterError, Command, is_paused, run, wait_for
from testbed.layouts import SHARING, Layout, NodeLayout
from testbed.node import CDI_DIR

CARDS = CHECKOUT / "testbed/cards.yaml"
# The namespace whose pods stay with the system that they were written for.
LEFT_ALONE = "legacy"

_SIMULATION = "/var/lib/gpuslice-simulated"
_TRIAL_POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "trial"},
    "spec": {
        "containers": [
            {"name": "c", "image": "none", "resources": {"limits": {"gpuslice.io/gpu": 1}}}
        ]
    },
}


def webhook_answers(cluster: Cluster) -> bool:
    pod = cluster.ask("/api/v1/namespaces/default/pods?dryRun=All", _TRIAL_POD)
    return bool(pod["spec"]["schedulerName"] == "gpuslice-direct")


class Deployment:
    def __init__(
        self, name: str, layout: Layout = SHARING, cards: Path = CARDS, *, thrifty: bool = False
    ) -> None:
        self.cluster = Cluster(name, thrifty=thrifty)
        self.layout = layout
        self.scheduler = Component(self.cluster)
        self._cards = cards
        self._logs: dict[Path, str] = {}
        self._tag = ""

    def use_dockerfiles_image(self) -> None:
        """Before `up`. That image has no launcher in which a part could be held down."""
        self.cluster.more_images.append(dockerfile.ARCHIVE)
        self._tag = dockerfile.TAG

    def up(self, *settings: str) -> None:
        self.cluster.up(self.layout)
        self.install(*settings)
        self.ensure_running()

    def install(self, *settings: str) -> None:
        """Or upgrades. Each setting is one of Helm's, such as `policy=spread`."""
        values = {
            "image": {"tag": self._tag},
            "minReadySeconds": 0,
            "scheduler": {
                "namespaceDialects": {LEFT_ALONE: "none", "default": "all,volcano,koordinator"}
            },
            "pools": {name: self._pool(name, each) for name, each in self.layout.items()},
        }
        self.cluster.helm(
            *("upgrade", "--install", "gpuslice", CHART, "--namespace=gpuslice"),
            *("--create-namespace", "--values=-", *(f"--set={each}" for each in settings)),
            stdin=json.dumps(values),
        )

    def wait_for_rollout(self) -> None:
        names = ["deployment/gpuslice-scheduler", *(f"ds/gpuslice-agent-{n}" for n in self.layout)]
        for name in names:
            self.cluster.kubectl("-n=gpuslice", "rollout", "status", name, "--timeout=120s")
        self.ensure_running()

    def agent(self, node: str) -> Component:
        return Component(self.cluster, node)

    def kube_schedulers(self) -> list[Process]:
        return list(components.processes(self.cluster, components.KUBE_SCHEDULER))

    def leader(self) -> Process | None:
        return next(filter(self.leads, self.scheduler.running()), None)

    def leads(self, replica: Process) -> bool:
        with suppress(ClusterError):
            if not is_paused(replica.pid):
                return "\ngpuslice_scheduler_leading 1" in self.metrics_of(replica)
        return False

    def ensure_running(self, replicas: int = 2) -> None:
        """Lets go whatever part of gpuslice is held down, and waits until all of it works."""
        # A killed agent's Lease looks healthy for a while, so a new agent must renew it first.
        down = [node for node in self.layout if not self.agent(node).running()]
        since = datetime.now(UTC)

        def all_run() -> bool:
            components.release(self.cluster)
            agents_run = all(self.agent(node).running() for node in self.layout)
            return agents_run and len(self.scheduler.running()) >= replicas and bool(self.leader())

        where = f"see {self.cluster.folder}/*/log/pods"
        wait_for(all_run, f"the agents and a leader; {where}")
        for node in self.layout:
            earliest = since if node in down else datetime.min.replace(tzinfo=UTC)
            wait_for(partial(self._serves, node, earliest), f"the slots of {node}; {where}")
        wait_for(lambda: all_run() and webhook_answers(self.cluster), f"the webhook; {where}")

    def metrics(self, name: str) -> str:
        """Of "scheduler", which is the leader, or of a node's agent."""
        process = (
            self.leader() if name == "scheduler" else next(iter(self.agent(name).running()), None)
        )
        if process is None:
            raise ClusterError(f"{name} is not running")
        return self.metrics_of(process)

    def metrics_of(self, process: Process) -> str:
        port = 9481 if "NODE_NAME" in process.variables else 9480
        url = f"http://{process.variables['POD_IP']}:{port}/metrics"
        fetch = ("timeout", "3", tools.program("busybox"), "wget", "-Y", "off", "-qO-", url)
        return run(*self.cluster.in_network(*fetch))

    def logs(self) -> dict[Path, str]:
        """Of our containers. Those that kubelet has removed are kept as they were last seen."""
        for path in self.cluster.folder.glob("*/log/pods/gpuslice_*/[ag]*/*.log"):
            with suppress(OSError):
                self._logs[path] = path.read_text(errors="replace")
        return dict(self._logs)

    def simulation(self, node: str) -> Path:
        """The folder of the node's simulated machine."""
        (folder,) = (self.cluster.folder / node / "lib/gpuslice-simulated").glob("simulated-*")
        return folder

    def on_host(self, node: str, *command: str | Path) -> Command:
        """Runs on the node with its cards, outside any container."""
        return self.cluster.on_node(
            node,
            *("env", f"GPUSLICE_STATE_DIR={_SIMULATION}", sys.executable, "-m", "gpuslice"),
            *("simulate", self._cards, "--node", node, "--driver", self.layout[node].driver),
            *("--", *command),
        )

    def _pool(self, name: str, layout: NodeLayout) -> dict[str, Any]:
        described = yaml.safe_load(self._cards.read_text())["nodes"]
        (cards,) = (node["cards"] for node in described if node["name"] == name)
        return {
            "nodeSelector": {"kubernetes.io/hostname": name},
            "handover": layout.handover,
            "kubeletDir": layout.kubelet_dir,
            "cdi": {"dirs": [CDI_DIR]},  # the nodes share this machine's /etc
            "extraArgs": list(layout.agent_flags),
            "simulated": {"cards": cards, "driver": layout.driver},
        }

    def _serves(self, node: str, since: datetime) -> bool:
        found = self.cluster.ask(f"/api/v1/nodes/{node}")
        inventory = json.loads(found["metadata"]["annotations"].get("gpuslice.io/inventory", "{}"))
        lease = self.cluster.ask(f"/apis/coordination.k8s.io/v1/namespaces/gpuslice/leases/{node}")
        return bool(
            lease["spec"].get("holderIdentity")
            and datetime.fromisoformat(lease["spec"]["renewTime"]) > since
            and found["status"]["allocatable"].get("gpuslice.io/gpu", "0") != "0"
            and inventory.get("claims", False) == (self.layout[node].handover == "cdi")
        )
