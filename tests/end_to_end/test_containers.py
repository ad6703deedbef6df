"""What real runtimes make of the agent's answer and of the webhook's patch."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from gpuslice.agent.container.edits import Containers
from gpuslice.agent.container.injection import ByVariable
from gpuslice.agent.grants.records import Record, RecordStore
from gpuslice.core.model.grants import Grant
from gpuslice.simulator.machine import SimulatedMachine
from testbed import tools
from testbed.host import CHECKOUT, run
from testbed.image import IMAGE
from tests.builders import container, manifest, node
from tests.end_to_end.api import PODS

ON_N2 = {"nodeSelector": {"kubernetes.io/hostname": "n2"}}
GIVEN = "import glob; print('{\"given\": %d}' % len(glob.glob('/dev/gpuslice-sim/visible/G*')))"
EVERY_CARD = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}


def test_no_container_of_a_gpu_pod_gets_cards_that_it_did_not_ask_for(kube):
    """n2's runtime obeys the variable."""
    data = {"metadata": {"name": "every-card"}, "data": {EVERY_CARD["name"]: "all"}}
    kube.http.post("/api/v1/namespaces/default/configmaps", json=data)
    by_map, by_env = {"envFrom": [{"configMapRef": data["metadata"]}]}, {"env": [EVERY_CARD]}
    look = ["python", "-c", GIVEN]
    kube.create(
        manifest(
            "p",
            container(memory=1000, fields=by_map),
            container("own", 1000, command=look, fields=by_env),
            container("sidecar", command=look, fields=by_map),
            init=[container("init", command=look, fields=by_env)],
            restartPolicy="Never",
            **ON_N2,
        )
    )
    assert kube.limits_seen("p") == [1000]
    for name in ("debug", "again"):
        added = {"name": name, "image": IMAGE, "command": look, **by_env}
        kube.http.patch(
            f"{PODS}/p/ephemeralcontainers",
            json={"spec": {"ephemeralContainers": [added]}},
            headers={"Content-Type": "application/strategic-merge-patch+json"},
        ).raise_for_status()
    names = ("own", "sidecar", "init", "debug", "again")
    assert [kube.report("p", name)["given"] for name in names] == [1, 0, 0, 0, 0]


def test_a_container_cannot_fill_its_nodes_disk_or_change_the_list_of_neighbours(kube):
    def shell(command):
        return kube.cluster.kubectl("exec", "p", "--", "busybox", "sh", "-c", f"{command} 2>&1; :")

    kube.create(manifest("p", container(memory=1000), **ON_N2))
    kube.report("p")
    for name in ("usage", "activity"):
        assert "No space left" in shell(f"dd if=/dev/zero of=/etc/gpuslice/{name} bs=1M count=200")
    assert "Read-only" in shell("rm /etc/gpuslice/neighbours/gpuslice-tenant.*")
    kube.clear()
    assert "/gpuslice/pods/" not in run(*kube.cluster.on_node("n2", "cat", "/proc/mounts"))


def test_containerd_starts_no_container_whose_mount_is_a_link_to_a_wiped_file(kube):
    """As a volume, since kubelet gives the runtime those and the agent's mounts in one list."""
    (kube.cluster.folder / "n2/lib/dangling").symlink_to("/var/lib/wiped")
    mounted = {"volumeMounts": [{"name": "v", "mountPath": "/etc/ld.so.preload"}]}
    volumes = [{"name": "v", "hostPath": {"path": "/var/lib/dangling"}}]
    kube.create(manifest("p", container(fields=mounted), volumes=volumes, **ON_N2))
    assert "file exists" in kube.event("p", "/var/lib/dangling")


def test_a_container_with_its_own_users_starts_and_is_limited(running_cluster):
    """With runc itself, since kubelet takes `hostUsers: false` only from containerd 2."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        machine, store = SimulatedMachine.create(folder, node(8000)), RecordStore(folder / "state")
        grant = Grant(container="main", uuid=machine.cards[0].uuid, index=0, memory_mib=1000)
        record = Record(uid="u", pod="default/p", grants=(grant,))
        containers = Containers(folder / "state", folder / "kubelet", store, ByVariable())
        try:
            containers.prepare(record)
            write_bundle(folder, machine, containers.describe(record, "main", {}))
            runc = [tools.program("runc"), f"--root={folder}/runc", "run", f"--bundle={folder}"]
            asked = "retain() and alloc(600 * MIB), info(), open('/proc/self/uid_map').read()\n"
            done = subprocess.run(
                [*runc, folder.name], input=asked, capture_output=True, text=True, check=False
            )
        finally:
            store.remove("u")
    assert done.stdout.startswith("(-2, (414.0, 1000.0), "), done.stderr
    assert " 100000 " in done.stdout


def write_bundle(folder, machine, handover):
    """As containerd would, with this machine's programs for an image."""
    (folder / "rootfs").mkdir()
    run("chown", "100000:100000", folder / "rootfs")
    python = Path(sys.executable).resolve()
    shared = {"/usr", "/lib", "/lib64", sys.base_prefix, str(CHECKOUT), str(machine.folder)}
    binds = [(path, path, "rw") for path in sorted(shared) if Path(path).exists()]
    binds += [
        (each.host_path, each.container_path, "ro" if each.read_only else "rw")
        for each in handover.mounts
    ]
    mounts = [
        {"destination": "/proc", "type": "proc", "source": "proc"},
        {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
        *(
            {"source": str(Path(source).resolve()), "destination": to, "options": ["rbind", mode]}
            for source, to, mode in binds
        ),
    ]
    users = [{"containerID": 0, "hostID": 100000, "size": 65536}]
    config = {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {
            "cwd": "/",
            "args": [str(python), str(CHECKOUT / "tests/native/support/workload.py")],
            "env": [f"{key}={value}" for key, value in machine.environment({}).items()],
        },
        "mounts": mounts,
        "linux": {
            "namespaces": [{"type": kind} for kind in ("user", "mount", "pid", "network")],
            "uidMappings": users,
            "gidMappings": users,
            "devices": [
                {"path": each, "type": "c", "major": 1, "minor": 3} for each in handover.devices
            ],
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
