"""A healthy node's files, processes and sockets in a folder, for a test to spoil."""

import json
import os
import socket
from contextlib import chdir
from pathlib import Path

from gpuslice.agent.checks.node import node_findings
from gpuslice.agent.checks.settings import NodeSettings
from tests.builders import cards

CARDS = cards(16000, 16000)
CONFIG = "/etc/containerd/config.toml"
NVIDIA_CONFIG = "/etc/nvidia-container-runtime/config.toml"
ACCEPT = "accept-nvidia-visible-devices-envvar-when-unprivileged"
V2 = 'plugins."io.containerd.grpc.v1.cri"'
V3 = "plugins.'io.containerd.cri.v1.runtime'"
PROGRAMS = {
    1: "\0github.com/containerd/containerd/services/server.New\0",
    2: "\0github.com/containerd/containerd/v2/cmd/containerd/server.New\0",
}


def with_nvidia(default="nvidia", program="/usr/bin/nvidia-container-runtime", version=2):
    table = V2 if version == 2 else V3
    return f"""\
version = {version}
[{table}]
enable_cdi = true
[{table}.containerd]
default_runtime_name = "{default}"
[{table}.containerd.runtimes.nvidia.options]
BinaryName = "{program}"
"""


class FakeHost:
    def __init__(self, root):
        self.root, self.sockets = root, {}
        self.process(1, "/sbin/init")
        self.containerd(1)
        self.write(CONFIG, f"version = 2\n[{V2}]\nenable_cdi = true\n")
        self.write("/usr/lib/libcuda.so.580", "")
        self.spec([card.uuid for card in CARDS])
        self.path("/var").mkdir()
        self.path("/var/run").symlink_to("/run")
        for number in (0, 1):
            self.write(f"/sys/devices/system/node/node{number}/cpulist", "")
        self.kubelet("single-numa-node", "static")
        self.listen("kubelet.sock")
        self.listen("gpuslice.sock")

    def path(self, name):
        return self.root / name.lstrip("/")

    def write(self, name, text):
        self.path(name).parent.mkdir(parents=True, exist_ok=True)
        self.path(name).write_bytes(text if isinstance(text, bytes) else text.encode())

    def process(self, pid, *arguments, mounts="host"):
        self.write(f"/proc/{pid}/cmdline", "\0".join(arguments) + "\0")
        self.path(f"/proc/{pid}/ns").mkdir(exist_ok=True)
        for name, target in (("ns/mnt", mounts), ("root", self.root)):
            self.path(f"/proc/{pid}/{name}").unlink(missing_ok=True)
            self.path(f"/proc/{pid}/{name}").symlink_to(target)

    def containerd(self, major, *arguments):
        self.process(5, "/usr/bin/containerd", *arguments)
        self.write("/proc/5/exe", "." * (major or 0) + PROGRAMS.get(major, ""))
        os.utime(self.path("/proc/5/exe"), (0, major or 0))

    def kubelet(self, topology, cpus, command=("/usr/bin/kubelet", "--config=/etc/kubelet.yaml")):
        """It has our own pid, since we listen on its socket."""
        self.process(os.getpid(), *command)
        self.write("/etc/kubelet.yaml", f"topologyManagerPolicy: {topology}\n")
        self.write(
            "/var/lib/kubelet/cpu_manager_state",
            json.dumps({"policyName": cpus, "defaultCpuSet": ""}),
        )

    def spec(self, names, path="/run/cdi/nvidia.yaml", kind="nvidia.com/gpu"):
        devices = "".join(f"- name: {name}\n" for name in [0, *names, "all"])
        edits = "containerEdits:\n  mounts:\n  - hostPath: /usr/lib/libcuda.so.580\n"
        self.write(path, f"---\ncdiVersion: 0.5.0\nkind: {kind}\ndevices:\n{devices}{edits}")

    def listen(self, name):
        folder = self.path("/var/lib/kubelet/device-plugins")
        folder.mkdir(parents=True, exist_ok=True)
        self.sockets[name] = socket.socket(socket.AF_UNIX)
        with chdir(folder):  # the whole path is too long for a socket
            self.sockets[name].bind(name)
        self.sockets[name].listen(128)

    def findings(self, **changes):
        settings = {
            "cards": CARDS,
            "driver": 580,
            "cdi_kind": "nvidia.com/gpu",
            "cdi_dirs": (Path("/etc/cdi"), Path("/var/run/cdi")),
            "kubelet_dir": Path("/var/lib/kubelet"),
            "host_root": self.root,
        }
        return node_findings(NodeSettings(**settings | changes))

    def expect(self, check, status, *words, **changes):
        expect(self.findings(**changes).findings, check, status, *words)


def expect(findings, check, status, *words):
    """The check has one finding of that status, and unless that is `ok` it comes with a fix."""
    of_check = [each for each in findings if each.check == check]
    matching = [each for each in of_check if each.status == status]
    assert len(matching) == 1, of_check
    (finding,) = matching
    assert (finding.fix is None) == (status == "ok")
    for word in words:
        assert word in f"{finding.found} {finding.fix}"
    return finding
