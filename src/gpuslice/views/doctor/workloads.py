"""The cards of gpuslice's nodes, and the pods on them."""

import re
from collections.abc import Iterator, Mapping, Sequence

from gpuslice.agent.checks.findings import Check, Finding
from gpuslice.agent.checks.kubelet import PLUGINS, STOP_OTHER_PLUGIN
from gpuslice.agent.checks.usage import UPGRADE_DRIVER, USAGE
from gpuslice.files import stored
from gpuslice.kube.annotations import USAGE_SOURCE, Inventory, UsageSources
from gpuslice.kube.objects import KubeNode, Pod
from gpuslice.limiter.usage import Source
from gpuslice.offline.audit import OTHER, audit
from gpuslice.offline.cluster import Cluster
from gpuslice.views.doctor.asking import CLUSTER
from gpuslice.views.doctor.nodes import AGENT
from gpuslice.views.doctor.report import About

HEALTH = Check("cards")
BOOKINGS = Check("bookings")

_AGENT_LABELS = {"app.kubernetes.io/name": "gpuslice", "app.kubernetes.io/component": "agent"}
_OPERATORS_CLIENT = "nvidia.com/gpu.deploy.client"
# The DaemonSets' names. NVIDIA's validator and MPS daemon start like its plugin's.
_PLUGIN_POD = re.compile(
    r"(nvidia|nvidia-gpu|hami|gpushare|volcano)-device-plugin(?!-validator|-mps)"
    r"|gpu-manager-daemonset"
)


def check_health(inventory: Inventory) -> Iterator[Finding]:
    if not inventory.cards:
        yield HEALTH.problem(
            "The agent finds no card.",
            "Check `nvidia-smi` on the node, and the Helm value agent.driverRoot.",
        )
    elif not any(card.fault or card.cordoned for card in inventory.cards):
        yield HEALTH.ok("Every card is healthy.")
    for card in inventory.cards:
        if card.fault:
            yield HEALTH.problem(
                f"Card {card.index} is unhealthy: {card.fault}.",
                "Look for Xid errors in the node's `dmesg`, and reset the card if it does not "
                "recover by itself.",
            )
        elif card.cordoned:
            yield HEALTH.warning(
                f"Card {card.index} is cordoned.", "Open it again with `gpuslice uncordon`."
            )


def check_bookings(nodes: Sequence[KubeNode], pods: Sequence[Pod]) -> Iterator[About]:
    cluster = Cluster(for_audit=True)
    cluster.fill(nodes, pods)
    found = audit(cluster)
    end_one = "`gpuslice audit --problems` lists its pods. Delete one, or end what else uses it."
    for card in found.cards:
        if card.excess:
            text = f"Card {card.state.card.index} is oversold {card.excess}."
            yield card.node, BOOKINGS.problem(text, end_one)
    for text in found.oversold_groups:
        yield CLUSTER, BOOKINGS.problem(text, end_one)
    for unplaced in found.unknown:
        if unplaced.system == OTHER and not cluster.cards_of(unplaced.node).cards:
            continue  # such as AMD's pods on AMD's nodes
        why = "`gpuslice audit` says why. If it lasts, delete the pod."
        yield unplaced.pod, BOOKINGS.unknown("Its card is not known.", why)
    doubted = {unplaced.node for unplaced in found.unknown}
    for name in {card.node for card in found.cards} - doubted:
        yield name, BOOKINGS.ok("No card is oversold.")


def check_plugin_pods(pods: Sequence[Pod]) -> Iterator[About]:
    for pod in pods:
        if plugin := _PLUGIN_POD.search(pod.name):
            found = f"A pod of {plugin[0]} in {pod.namespace} runs beside the agent."
            yield pod.spec.node_name, PLUGINS.problem(found, STOP_OTHER_PLUGIN)


def check_operator_waits(nodes: Mapping[str, KubeNode], pods: Sequence[Pod]) -> Iterator[About]:
    """The GPU Operator labels its nodes so from 26.7."""
    for pod in pods:
        selector, node = pod.spec.node_selector, nodes[pod.spec.node_name]
        if (
            pod.metadata.labels.items() >= _AGENT_LABELS.items()
            and _OPERATORS_CLIENT in node.metadata.labels.keys() - selector.keys()
        ):
            finding = AGENT.warning(
                "The GPU Operator does not wait for the agent to close the driver before it "
                f"replaces that, since the agent does not select {_OPERATORS_CLIENT}.",
                "Upgrade the chart with -f deploy/chart/profiles/gpu-operator-26.7.yaml.",
            )
            yield pod.spec.node_name, finding


def check_usage_sources(pods: Sequence[Pod]) -> Iterator[About]:
    for pod in pods:
        if (text := pod.metadata.annotations.get(USAGE_SOURCE)) is None:
            continue
        try:
            sources = stored.decode(text, UsageSources, f"Its {USAGE_SOURCE}").containers.values()
        except stored.UnreadableRecord as error:
            yield pod.full_name, USAGE.unknown(f"{error}.", "Use the agents' version of gpuslice.")
            continue
        if Source.ESTIMATE in sources:
            finding = USAGE.warning(
                "Its usage is an estimate, so it may hold more than its limit.",
                f"See that its node's agent answers and has hostPID. {UPGRADE_DRIVER}",
            )
            yield pod.full_name, finding
        elif sources:
            yield pod.full_name, USAGE.ok("Its usage is measured.")
