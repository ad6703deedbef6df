"""One walk through the product, which `make test-image` takes on the Dockerfile's image.

Its cluster is an unusual one: kubelet has k0s's root, and DeviceClasses can claim limits, as they
can by default from Kubernetes 1.36.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from testbed.host import wait_for
from testbed.layouts import SHARING
from tests.builders import asking, manifest
from tests.end_to_end.api import PODS
from tests.end_to_end.claims import DRA

ROOT = "/var/lib/k0s/kubelet"
GATE = "DRAExtendedResource"
UNUSUAL = {name: replace(each, kubelet_dir=ROOT, gates=(GATE,)) for name, each in SHARING.items()}
SPREAD = {"maxSkew": 9, "topologyKey": "kubernetes.io/hostname"}

pytestmark = [
    pytest.mark.long,
    pytest.mark.parametrize("running_cluster", [UNUSUAL], ids=["unusual"], indirect=True),
]


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node}}


def test_shares_run_by_claim_and_by_device_plugin_and_the_agents_can_be_read(kube):
    for node in UNUSUAL:
        assert (kube.cluster.folder / node / "lib/k0s/kubelet/pods").is_dir()
        usual = kube.cluster.folder / node / "lib/kubelet"
        assert {each.name for each in usual.iterdir()} == {"device-plugins", "pki"}
    kube.create(manifest("claim", 1000, **on("n1")), manifest("plugin", 2000, **on("n2")))
    assert [kube.limits_seen(name) for name in ("claim", "plugin")] == [[1000], [2000]]
    assert ["resourceClaims" in kube.pod(n)["spec"] for n in ("claim", "plugin")] == [True, False]
    assert 'pod="plugin"' in kube.deployment.metrics("n2")
    inside = ("-n=gpuslice", "exec", "ds/gpuslice-agent-n1", "--", "sh", "-c")
    doctor = "gpuslice doctor --simulate /tmp/cards.json -o json || true"
    findings = json.loads(kube.cluster.kubectl(*inside, doctor))["findings"]
    statuses = {each["check"]: each["status"] for each in findings}
    assert [statuses[name] for name in ("limiter", "runtime", "device-plugins")] == ["ok"] * 3
    for replica in kube.deployment.scheduler.running():
        assert "\nUid:\t65532\t" in Path(f"/proc/{replica.pid}/status").read_text()


def test_nvidias_device_class_keeps_no_pod_off_our_nodes(kube):
    unusual = {"topologySpreadConstraints": [{**SPREAD, "whenUnsatisfiable": "DoNotSchedule"}]}
    gated = {"schedulingGates": [{"name": "later"}]} | on("n2") | unusual
    kube.create(manifest("earlier", asking({"nvidia.com/gpu": 1}), **gated))
    flag = {"path": "/spec/template/spec/containers/1/command/-", "op": "add"}
    patch = json.dumps([flag | {"value": f"--feature-gates={GATE}=true"}])
    kube.cluster.kubectl(
        "-n=gpuslice", "patch", "deployment/gpuslice-scheduler", "--type=json", "-p", patch
    )
    nvidias = {
        "metadata": {"name": "gpu.nvidia.com"},
        "spec": {
            "selectors": [{"cel": {"expression": "device.driver == 'gpu.nvidia.com'"}}],
            "extendedResourceName": "nvidia.com/gpu",
        },
    }
    kube.http.post(f"{DRA}/deviceclasses", json=nvidias).raise_for_status()
    kube.deployment.wait_for_rollout()
    wait_for(lambda: len(kube.deployment.scheduler.running()) == 2, "the old replicas to end")
    ways = {
        "direct": on("n2"),
        "by-plugin": on("n2") | unusual,
        "by-claim": on("n1") | unusual,
    }
    for name, spec in ways.items():
        kube.create(manifest(name, asking({"nvidia.com/gpu": 1}), **spec))
    assert [len(kube.limits_seen(name)) for name in ways] == [1, 1, 1]
    # A pod from before the class meets the DRA plugin, which shows what the others were spared.
    kube.patch(f"{PODS}/earlier", {"spec": {"schedulingGates": None}}).raise_for_status()
    kube.event("earlier", "cannot allocate all claims")
