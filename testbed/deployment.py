"""gpuslice on the test cluster, from the files in deploy/ and under their service accounts."""

import base64
import json
import sys
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from string import Template

from testbed.cluster import ADDRESS, Cluster
from testbed.host import CHECKOUT, Command, run, wait_for
from testbed.layouts import SHARING, Layout
from testbed.node import address_of

CARDS = CHECKOUT / "testbed/cards.yaml"
# The namespace whose pods stay with the system that they were written for.
LEFT_ALONE = "legacy"

_GPUSLICE = (sys.executable, "-m", "gpuslice")
_WEBHOOK = f"{ADDRESS}:8443"
# Unlike urllib, http.client follows no proxy setting.
_FETCH_METRICS = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], timeout=10)
connection.request("GET", "/metrics")
reply = connection.getresponse()
sys.stdout.buffer.write(reply.read())
sys.exit(None if reply.status == 200 else f"status {reply.status}")
"""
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


class Deployment:
    def __init__(self, name: str, layout: Layout = SHARING) -> None:
        self.cluster = Cluster(name)
        self.layout = layout
        self._folder = self.cluster.folder

    def up(self) -> None:
        self.cluster.up(self.layout)
        self.make_accounts()
        self.install_admission()
        self.start_kube_scheduler()
        self.ensure_running()

    def make_accounts(self) -> None:
        cluster = self.cluster
        self._apply("rbac.yaml")
        self._apply("evict-over-limit.yaml")
        for account in ("scheduler", "agent"):
            token = cluster.kubectl(
                "-n", "gpuslice", "create", "token", account, "--duration=8760h"
            )
            cluster.write_kubeconfig(self.kubeconfig(account), token.strip())
        run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "365"),
            *("-subj", "/CN=gpuslice", "-addext", f"subjectAltName=IP:{ADDRESS}"),
            *("-keyout", self._folder / "webhook.key", "-out", self._folder / "webhook.crt"),
        )

    def install_admission(self) -> None:
        self.protect_assignments()
        self._apply("webhook.yaml")

    def remove_admission(self) -> None:
        for name in ("protect-assignments.yaml", "webhook.yaml"):
            self.cluster.kubectl("delete", "-f", "-", stdin=self._filled_in(name))

    def start_kube_scheduler(self) -> None:
        config = self._folder / "kube-scheduler.yaml"
        config.write_text(self._filled_in("kube-scheduler.yaml"))
        flags: dict[str, object] = {
            "config": config,
            "secure-port": 0,
            "pod-max-in-unschedulable-pods-duration": "20s",
        }
        self.cluster.start_program("gpuslice-kube-scheduler", "kube-scheduler", flags)

    def protect_assignments(self) -> None:
        self._apply("protect-assignments.yaml")

    def ensure_running(self) -> None:
        """Starts whatever part of gpuslice is down, and waits until all of it works."""
        if self.cluster.daemon("gpuslice-scheduler").pid() is None:
            self.start_scheduler()
        # A killed agent's Lease looks healthy for a while, so a new agent must renew it first.
        renewed_after = dict.fromkeys(self.layout, datetime.min.replace(tzinfo=UTC))
        for node in self.layout:
            if self.cluster.daemon(f"agent-{node}").pid() is None:
                renewed_after[node] = datetime.now(UTC)
                self.start_agent(node)
        wait_for(self._webhook_answers, f"the webhook; see {self._folder}/gpuslice-scheduler.log")
        for node, since in renewed_after.items():
            wait_for(
                partial(self._serves, node, since), f"slots; see {self._folder}/agent-{node}.log"
            )

    def start_scheduler(self) -> None:
        command = self.cluster.in_network(
            *(*_GPUSLICE, "scheduler", "--webhook-address", _WEBHOOK),
            *("--namespace-dialects", f"{LEFT_ALONE}=none"),
            *("--metrics-address", self._metrics_address("scheduler")),
            *(
                "--tls-cert",
                self._folder / "webhook.crt",
                "--tls-key",
                self._folder / "webhook.key",
            ),
        )
        self.cluster.start(
            "gpuslice-scheduler", command, KUBECONFIG=str(self.kubeconfig("scheduler"))
        )

    def start_agent(self, node: str, *more_flags: str) -> None:
        layout = self.layout[node]
        flags = ["--handover", layout.handover, "--over-limit-grace", "3", *layout.agent_flags]
        flags += ["--metrics-address", self._metrics_address(node)]
        flags += ["--cdi-dir", str(self._folder / node / "cdi"), *more_flags]
        command = self.on_host(node, *_GPUSLICE, "agent", *flags)
        self.cluster.start(f"agent-{node}", command, KUBECONFIG=str(self.kubeconfig("agent")))

    def metrics(self, name: str) -> str:
        """Of "scheduler", or of a node's agent."""
        fetch = (sys.executable, "-c", _FETCH_METRICS, self._metrics_address(name))
        return run(*self.cluster.in_network(*fetch))

    def on_host(self, node: str, *command: str | Path) -> Command:
        """Runs on the node with its cards, outside any container."""
        return self.cluster.on_node(
            node,
            *("env", f"GPUSLICE_STATE_DIR={self._folder / node / 'driver'}"),
            *(*_GPUSLICE, "simulate", CARDS, "--node", node, "--driver", self.layout[node].driver),
            *("--cdi-dir", self._folder / node / "cdi", "--", *command),
        )

    def kubeconfig(self, account: str) -> Path:
        return self._folder / f"{account}.kubeconfig"

    def _metrics_address(self, name: str) -> str:
        if name == "scheduler":
            return f"{ADDRESS}:9480"
        return f"{address_of(list(self.layout).index(name) + 1)}:9481"

    def _filled_in(self, name: str) -> str:
        certificate = self._folder / "webhook.crt"
        authority = certificate.read_bytes() if certificate.exists() else b""
        return Template((CHECKOUT / "deploy" / name).read_text()).substitute(
            WEBHOOK_ADDRESS=_WEBHOOK,
            WEBHOOK_CA_BASE64=base64.b64encode(authority).decode(),
            SCHEDULER_KUBECONFIG=self.kubeconfig("scheduler"),
        )

    def _apply(self, name: str) -> None:
        self.cluster.kubectl("apply", "-f", "-", stdin=self._filled_in(name))

    def _webhook_answers(self) -> bool:
        create = ("create", "--dry-run=server", "--validate=false", "-o", "json", "-f", "-")
        pod = json.loads(self.cluster.kubectl(*create, stdin=json.dumps(_TRIAL_POD)))
        return bool(pod["spec"]["schedulerName"] == "gpuslice")

    def _serves(self, node: str, since: datetime) -> bool:
        wanted = ("get", "-n", "gpuslice", f"node/{node}", f"lease/{node}", "-o", "json")
        found, lease = json.loads(self.cluster.kubectl(*wanted))["items"]
        return bool(
            lease["spec"].get("holderIdentity")
            and datetime.fromisoformat(lease["spec"]["renewTime"]) > since
            and found["status"]["allocatable"].get("gpuslice.io/gpu", "0") != "0"
        )
