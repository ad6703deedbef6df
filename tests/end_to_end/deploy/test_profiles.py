"""The chart as each platform renders it."""

import pytest
import typer.main

from gpuslice.cli.app import app
from testbed.host import CHART, ClusterError
from tests.end_to_end.deploy.conftest import pods_of

DEPLOY = "nvidia.com/gpu.deploy."
PLUGINS = "/var/lib/kubelet/device-plugins"


def agents_flags(pod):
    (container,) = pod["spec"]["containers"]
    agent = typer.main.get_command(app).commands["agent"]
    return agent.make_context("agent", list(container["args"])).params


@pytest.mark.parametrize(
    ("version", "tag"),
    [("1.34", "v1.34.0"), ("1.33.5", "v1.33.5"), ("v1.32.4+k0s", "v1.32.4")],
)
def test_kube_scheduler_has_a_tag_however_the_version_is_written(render, version, tag):
    pod = pods_of(render(f"--kube-version={version}"))["gpuslice-scheduler"]
    assert pod["spec"]["containers"][1]["image"].endswith(f"/kube-scheduler:{tag}")


@pytest.mark.parametrize("root", ["/var/lib/kubelet", "/var/lib/k0s/kubelet", "/var/lib/kube"])
def test_the_agent_has_kubelets_root_and_its_plugins_folder(render, root):
    spec = pods_of(render(f"--set=agent.kubeletDir={root}", reused=True))["gpuslice-agent"]["spec"]
    (container,) = spec["containers"]
    on_host = {each["name"]: each.get("hostPath", {}).get("path") for each in spec["volumes"]}
    same = {
        m["mountPath"] for m in container["volumeMounts"] if on_host[m["name"]] == m["mountPath"]
    }
    assert root in same
    assert len(same & {PLUGINS, "/var/lib/kubelet"}) == 1
    assert {"name": "GPUSLICE_DEVICE_PLUGIN_DIR", "value": PLUGINS} in container["env"]


@pytest.mark.parametrize("name", ["gpu-operator-legacy", "gpu-operator", "gpu-operator-26.7"])
def test_under_the_gpu_operator_each_kind_of_node_gets_its_one_agent(render, name):
    profile = f"--values={CHART}/profiles/{name}.yaml"
    pods = pods_of(render(profile, "--set=passthroughNodes.enabled=true"))
    sharing, passing = pods["gpuslice-agent"], pods["gpuslice-agent-passthrough"]
    # The Operator's labels for each workload. Only from 26.7 does it set the last.
    client = ["client"] if name.endswith("26.7") else []

    def agents_on(*operands):
        labels = {"kubernetes.io/os": "linux"} | {DEPLOY + each: "true" for each in operands}
        return [
            p for p in (sharing, passing) if p["spec"]["nodeSelector"].items() <= labels.items()
        ]

    assert agents_on("driver", "gpu-feature-discovery", *client) == [sharing]
    assert agents_on("vfio-manager", "sandbox-device-plugin", *client) == [passing]
    assert agents_on("vgpu-manager", "sandbox-device-plugin", *client) == [passing]
    for pod in (sharing, passing):
        assert (DEPLOY + "client" in pod["spec"]["nodeSelector"]) == bool(client)
        assert str(agents_flags(pod)["wait_for"]) == "/run/nvidia/validations/toolkit-ready"
        assert agents_flags(pod)["passthrough"] == (pod is passing)
    assert "gpuslice-agent-passthrough" not in pods_of(render(profile))


@pytest.mark.parametrize(
    "values",
    [
        {"passthroughNodes": {"enabled": True}, "agent": {"nodeSelector": {"a": "b"}}},
        {"passthroughNodes": {"enabled": True, "nodeSelector": {"a": "b"}}},
    ],
)
def test_passthrough_nodes_that_would_get_two_agents_are_refused(render, values):
    with pytest.raises(ClusterError, match="no node gets two agents"):
        render(values=values)
