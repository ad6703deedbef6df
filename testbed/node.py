"""A node's files and cgroups: everything that node.sh needs."""

import json
import resource
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from testbed import tools
from testbed.host import CHECKOUT
from testbed.image import PAUSE_IMAGE
from testbed.layouts import NodeLayout

CPUS_PER_NUMA = 16
CDI_DIR = "/run/cdi"

_CGROUPS = Path("/sys/fs/cgroup")
_V1_CONTROLLERS = {
    "cpu",
    "cpuacct",
    "cpuset",
    "memory",
    "devices",
    "freezer",
    "blkio",
    "pids",
    "systemd",
}


def address_of(number: int) -> str:
    return f"10.200.0.{10 + number}"


def make_cgroups(name: str) -> Iterator[Path]:
    """With cgroup v1 they go below our own, which keeps the pods within our limits."""
    if (_CGROUPS / "cgroup.controllers").exists():
        (_CGROUPS / name).mkdir(exist_ok=True)
        yield _CGROUPS / name
        return
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.replace("name=", "").split(":", 2)
        if _V1_CONTROLLERS.isdisjoint(controllers.split(",")):
            continue
        group = _CGROUPS / controllers / own.lstrip("/") / name
        group.mkdir(exist_ok=True)
        for setting in ("cpuset.cpus", "cpuset.mems") if controllers == "cpuset" else ():
            (group / setting).write_text((group.parent / setting).read_text())
        yield group


def remove_cgroup(group: Path) -> bool:
    """False while the kernel is still ending its processes."""
    try:
        for folder in sorted(group.glob("**/"), key=lambda path: -len(path.parts)):
            folder.rmdir()
    except OSError:
        return False
    return True


def write_files(folder: Path, number: int, layout: NodeLayout, thrifty: bool) -> None:
    for part in ("lib", "log", "cni", "static"):
        (folder / part).mkdir(parents=True)
    address = address_of(number)
    (folder / "address").write_text(address)
    (folder / "root-dir").write_text(layout.kubelet_dir)
    config = _kubelet_config(folder, address) | (_fake_numa(folder) if layout.aligns_numa else {})
    # A container that is killed again and again would otherwise wait for up to five minutes.
    config["featureGates"] = dict.fromkeys(("KubeletCrashLoopBackOffMax", *layout.gates), True)
    (folder / "kubelet.json").write_text(json.dumps(config))
    (folder / "cni/10-testbed.conflist").write_text(json.dumps(_network_config(number)))
    uses_cdi = layout.handover == "cdi"
    runtime = (
        tools.program("runc")
        if uses_cdi and not layout.aligns_numa
        else _runtime(folder, "runc" if uses_cdi else "nvidia-container-runtime", thrifty)
    )
    # Without CAP_SYS_RESOURCE a sandbox dies at once unless restrict_oom_score_adj is set.
    (folder / "containerd.toml").write_text(f"""\
version = 2
disabled_plugins = [
  "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs",
]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
enable_cdi = {str(uses_cdi).lower()}
cdi_spec_dirs = ["{CDI_DIR}"]
cni = {{bin_dir = "{tools.CNI_PLUGINS}", conf_dir = "{folder}/cni"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{BinaryName = "{runtime}"}}
""")


def _runtime(folder: Path, name: str, thrifty: bool) -> str:
    runtime = shlex.quote(tools.program("crun" if thrifty else "runc"))
    edit = shlex.join([sys.executable, "-S", str(CHECKOUT / "testbed/edit_bundle.py")])
    wrapper = folder / name
    wrapper.write_text(f"""\
#!/bin/sh
for argument; do
    if [ "$argument" = update ]; then
        exec cat >/dev/null # kubelet moves containers between CPUs that are not there
    elif [ "$previous" = --bundle ] && grep -qE 'NVIDIA_VIS|"cpus"' "$argument/config.json"; then
        {edit} "$argument" {CDI_DIR}/gpuslice-simulated.json || exit
    fi
    previous=$argument
done
exec {runtime} "$@"
""")
    wrapper.chmod(0o755)
    return str(wrapper)


def _fake_numa(folder: Path) -> dict[str, object]:
    """Writes the sysfs files that node.sh mounts, and returns kubelet's settings."""
    files = {"cpus-online": f"0-{2 * CPUS_PER_NUMA - 1}", "nodes/online": "0-1"}
    for numa, distances in enumerate(("10 20", "20 10")):
        first, node = numa * CPUS_PER_NUMA, f"nodes/node{numa}"
        files[f"{node}/cpulist"] = f"{first}-{first + CPUS_PER_NUMA - 1}"
        files[f"{node}/distance"] = distances
        files[f"{node}/meminfo"] = f"Node {numa} MemTotal: 8000000 kB"
        for cpu in range(first, first + CPUS_PER_NUMA):
            files[f"{node}/cpu{cpu}/topology/core_id"] = str(cpu)
            files[f"{node}/cpu{cpu}/topology/physical_package_id"] = "0"
        (folder / "numa" / node / "hugepages").mkdir(parents=True)
    for name, text in files.items():
        (folder / "numa" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "numa" / name).write_text(f"{text}\n")
    return {
        "topologyManagerPolicy": "single-numa-node",
        "cpuManagerPolicy": "static",
        "reservedSystemCPUs": "0",
    }


def _kubelet_config(folder: Path, address: str) -> dict[str, object]:
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": address,
        "healthzPort": 0,
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "nodeStatusUpdateFrequency": "2s",
        "staticPodPath": str(folder / "static"),
        "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "resolvConf": "",
        "makeIPTablesUtilChains": False,
        "volumePluginDir": str(folder / "volume-plugins"),
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
        "imageGCLowThresholdPercent": 99,
    }


def _network_config(number: int) -> dict[str, object]:
    addresses = {
        "type": "host-local",
        "subnet": f"10.202.{number}.0/24",
        "routes": [{"dst": "10.200.0.0/24"}],
    }
    bridge = {"type": "bridge", "bridge": f"pods{number}", "isGateway": True, "ipam": addresses}
    return {"cniVersion": "1.0.0", "name": "testbed", "plugins": [bridge]}
