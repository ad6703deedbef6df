"""kubelet's policies, and the other device plugins that it has."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from gpuslice.agent.checks.findings import Check, Finding, few
from gpuslice.agent.checks.host import Host, Process, parsing
from gpuslice.agent.checks.settings import NodeSettings
from gpuslice.agent.kubelet_files import cpu_state, topology_settings
from gpuslice.core.model.cards import TopologyPolicy
from gpuslice.core.model.errors import InputError

POLICY = Check("kubelet-policy")
PLUGINS = Check("device-plugins")

STOP_OTHER_PLUGIN = (
    "Stop it on this node: under the GPU Operator, label the node "
    "nvidia.com/gpu.deploy.device-plugin=false; docs/migrating.md has the other systems. Or keep "
    "the agent off the node with the Helm value agent.nodeSelector."
)
# Not just "nvidia", which its network plugins are named too.
_FOR_CARDS = re.compile(
    r"nvidia(\.sock|-?gpu|-mig|-device-plugin)|vcuda|vcore|vmemory|gpushare|gpu-manager", re.I
)
_AFTER_CPU_CHANGE = "drain the node, remove cpu_manager_state and restart kubelet"


def check_policy(host: Host, kubelet: Process | None, settings: NodeSettings) -> Iterator[Finding]:
    if len(host.glob(PurePath("/sys/devices/system/node/node[0-9]*"))) == 1:
        yield POLICY.ok("The machine has one NUMA node, so there is nothing to align.")
        return
    stated = settings.topology_policy
    try:
        if kubelet is None:
            raise InputError("no running kubelet can be seen")
        policy = topology_settings(kubelet.folder).policy
    except InputError as error:
        if stated is None:
            cause = str(error).replace(str(kubelet.folder), "/proc/PID") if kubelet else error
            yield POLICY.unknown(
                f"kubelet's topology manager policy cannot be read: {cause}. An agent that cannot "
                "read it assumes best-effort.",
                "State it with the Helm value agent.topologyPolicy (--topology-policy).",
            )
            return
        policy = stated
    if stated not in (None, policy):
        yield POLICY.problem(
            f"The agent is told that the topology manager policy is {stated}, but it is {policy}.",
            "Set the Helm value agent.topologyPolicy=auto (--topology-policy auto).",
        )
    else:
        yield _judge(policy, _cpu_policy(host, settings.kubelet_dir / "cpu_manager_state"))


def _cpu_policy(host: Host, state: PurePath) -> str | None:
    data = host.read(state)
    with parsing(state):
        return None if data is None else cpu_state(data).policy_name


def _judge(policy: TopologyPolicy, cpu_policy: str | None) -> Finding:
    if cpu_policy is None:
        return POLICY.unknown(
            f"The topology manager policy is {policy}, and kubelet has no cpu_manager_state.",
            "Set the Helm value agent.kubeletDir (--kubelet-dir) to kubelet's --root-dir.",
        )
    found = f"The topology manager policy is {policy} and the CPU manager policy is {cpu_policy}"
    aligns, pins = policy is not TopologyPolicy.NONE, cpu_policy == "static"
    if pins and not aligns:
        return POLICY.warning(
            f"{found}, so a pod's own CPUs may be far from its cards.",
            "Set topologyManagerPolicy: best-effort, or a stricter one, in kubelet's config file.",
        )
    if aligns and not pins:
        return POLICY.warning(
            f"{found}, so no pod gets CPUs of its own near its cards.",
            f"Set cpuManagerPolicy: static and reservedSystemCPUs in kubelet's config file; then "
            f"{_AFTER_CPU_CHANGE}.",
        )
    return POLICY.ok(f"{found}.")


def check_plugins(host: Host, folder: PurePath) -> Iterator[Finding]:
    if not host.exists(folder):
        yield PLUGINS.unknown(
            f"{folder} does not exist.",
            "Set the Helm value agent.devicePluginDir (--device-plugin-dir).",
        )
        return
    rivals = []
    for name in host.names(folder):
        if name.startswith(("kubelet", "gpuslice")) or not host.locate(folder / name).is_socket():
            continue
        if (pid := host.listener(folder / name)) is not None:
            process = host.process(pid)
            if _FOR_CARDS.search(f"{name} {process.name if process else ''}"):
                rivals.append(name)
    if rivals:
        yield PLUGINS.problem(
            f"Another plugin gives out these cards, through {few(rivals)}, and does not count "
            "gpuslice's pods.",
            STOP_OTHER_PLUGIN,
        )
    else:
        yield PLUGINS.ok("No other GPU device plugin is listening.")
