"""The checks that the agent makes of its own node."""

import json
import os
import shutil
from pathlib import Path

import pytest

from gpuslice.agent.checks import kubelet
from gpuslice.core.model.cards import TopologyPolicy
from gpuslice.files import stored
from tests.builders import mig_node
from tests.views.doctor.hosts import ACCEPT, CARDS, CONFIG, NVIDIA_CONFIG, V2, V3, with_nvidia

UUIDS = [card.uuid for card in CARDS]


def test_a_healthy_node_passes_every_check(host):
    assert {each.check: each.status for each in host.findings().findings} == dict.fromkeys(
        [
            *("usage-source", "runtime", "handover", "cdi-spec"),
            *("kubelet-policy", "device-plugins", "card-isolation"),
        ],
        "ok",
    )


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "config",
    [None, f"#{ACCEPT} = false", f"{ACCEPT} = true", f"[nvidia-container-cli]\n{ACCEPT} = false"],
)
def test_nvidia_plugin_87_an_image_can_take_every_card(host, version, config):
    host.write(CONFIG, with_nvidia(version=version))
    if config:
        host.write(NVIDIA_CONFIG, config)
    words = ("NVIDIA_VISIBLE_DEVICES=all", f"{ACCEPT} = false", NVIDIA_CONFIG)
    host.expect("card-isolation", "problem", *words)
    host.write(NVIDIA_CONFIG, f"{ACCEPT} = false\n[nvidia-container-cli]\n")
    host.expect("card-isolation", "ok", "ignores")


def test_nvidias_runtime_is_known_by_its_program_and_not_by_its_name(host):
    host.write(CONFIG, with_nvidia().replace("nvidia.", "runc.").replace('"nvidia"', '"runc"'))
    host.expect("card-isolation", "problem", "(runc)")
    host.write(CONFIG, with_nvidia(program="/usr/bin/runc"))
    host.expect("card-isolation", "ok")


def test_a_runtime_class_alone_is_a_warning(host):
    host.write(CONFIG, with_nvidia(default="runc"))
    host.expect("card-isolation", "warning", "RuntimeClass for nvidia", ACCEPT)
    host.expect("handover", "warning", "gpuPods.runtimeClassName", cdi_kind=None)


def test_the_operators_toolkit_has_a_config_of_its_own(host):
    its_config = "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml"
    host.write(CONFIG, with_nvidia(program="/usr/local/nvidia/toolkit/nvidia-container-runtime"))
    host.write(NVIDIA_CONFIG, f"{ACCEPT} = false")
    host.expect("card-isolation", "unknown", its_config)
    host.write(its_config, f"{ACCEPT} = true")
    host.expect("card-isolation", "problem", its_config, "toolkit.env", "WHEN_UNPRIVILEGED")
    host.write(its_config, f"{ACCEPT} = false")
    host.expect("card-isolation", "ok")


def test_the_env_handover_needs_the_very_setting_that_lets_images_take_cards(host):
    host.expect("handover", "problem", "--runtime=containerd", cdi_kind=None)
    host.write(CONFIG, with_nvidia())
    host.expect("handover", "ok", cdi_kind=None)
    host.expect("card-isolation", "problem", "First move to CDI", ACCEPT, cdi_kind=None)
    host.write(NVIDIA_CONFIG, f"{ACCEPT} = false")
    host.expect("handover", "problem", "agent.handover=cdi", cdi_kind=None)
    assert "cdi-spec" not in {each.check for each in host.findings(cdi_kind=None).findings}


@pytest.mark.parametrize(
    ("major", "config", "status", "table"),
    [
        (1, "version = 2", "problem", "io.containerd.grpc.v1.cri"),
        (1, "[plugins.cri]\nenable_cdi = true", "ok", ""),
        (1, f"[{V2}]\nenable_cdi = true", "problem", '[plugins."cri"]'),
        (2, "version = 2", "ok", ""),
        (None, "version = 2", "unknown", "io.containerd.grpc.v1.cri"),
        (None, "version = 3", "ok", ""),
        (None, f"version = 2\n[{V2}]\nenable_cdi = true", "ok", ""),
        (2, f"version = 3\n[{V3}]\nenable_cdi = false", "problem", "io.containerd.cri.v1.runtime"),
    ],
)
def test_whether_cdi_is_on_depends_on_containerds_version(host, major, config, status, table):
    host.containerd(major)
    host.write(CONFIG, config)
    host.expect("handover", status, table)


def test_an_import_replaces_the_table_in_containerd_1_and_adds_to_it_in_2(host):
    host.write(CONFIG, f'imports = ["conf.d/*.toml"]\n{with_nvidia()}')
    drop_in = "/etc/containerd/conf.d/10-pause.toml"
    host.write(drop_in, f'version = 2\nimports = ["../config.toml"]\n[{V2}]\nsandbox_image = "p"')
    host.expect("handover", "problem", drop_in)
    host.expect("card-isolation", "ok")
    host.containerd(2)
    host.expect("handover", "ok")
    host.expect("card-isolation", "problem")
    host.containerd(None)
    host.expect("card-isolation", "unknown", "differently")


def test_the_running_containerds_own_config_is_read_through_absolute_links(host):
    host.process(3, "containerd", "--config", "/in-a-pod.toml", mounts="pod")
    host.containerd(1, "--config", "/opt/link.toml")
    host.write("/store/real.toml", with_nvidia())
    host.path("/opt").mkdir()
    host.path("/opt/link.toml").symlink_to("/store/real.toml")
    host.expect("runtime", "ok", "/opt/link.toml")
    host.expect("card-isolation", "problem")


def test_k3s_is_told_from_dockers_containerd_and_its_fixes_name_the_template(host):
    config = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"
    host.kubelet("none", "none", ["/usr/local/bin/k3s server"])
    host.process(7, "containerd ")
    host.path("/proc/7/exe").symlink_to("/var/lib/rancher/k3s/data/0a/bin/containerd")
    host.write(config, f"version = 3\n[{V3}]\nenable_cdi = false")
    host.expect("runtime", "ok", config)
    host.expect("handover", "problem", "config-v3.toml.tmpl")
    host.expect("kubelet-policy", "unknown", "agent.topologyPolicy")
    host.expect("kubelet-policy", "ok", topology_policy=TopologyPolicy.NONE)


def test_crio_with_drop_ins_and_hooks(host):
    host.kubelet("none", "none", ["kubelet", "--container-runtime-endpoint=/run/crio/crio.sock"])
    host.process(7, "/usr/bin/crio")
    host.expect("handover", "ok", "CRI-O")
    host.expect("card-isolation", "ok")
    hook = "/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json"
    host.write(hook, json.dumps({"hook": {"path": "/usr/bin/nvidia-container-runtime-hook"}}))
    host.expect("card-isolation", "problem", hook)
    host.write(
        "/etc/crio/crio.conf",
        '[crio.runtime]\nhooks_dir = []\ndefault_runtime = "crun"\n'
        '[crio.runtime.runtimes.nvidia]\nruntime_path = "/usr/bin/nvidia-container-runtime"',
    )
    host.expect("card-isolation", "warning")
    host.write("/etc/crio/crio.conf.d/99-nvidia.conf", '[crio.runtime]\ndefault_runtime = "nvidia"')
    host.expect("card-isolation", "problem", "(nvidia)")


@pytest.mark.parametrize(
    "text",
    [b"[plugins", b"\xff\xfe\0", b"plugins = 3", b"imports = ['gone.toml']", b"a = " + b"[" * 5000],
    ids=["cut", "binary", "type", "import", "deep"],
)
def test_a_garbled_config_is_unknown_and_never_ok(host, text):
    host.write(CONFIG, text)
    for check in ("runtime", "handover", "card-isolation"):
        host.expect(check, "unknown", "/etc/containerd/", "Correct that file")
    host.expect("cdi-spec", "ok")


def test_a_default_runtime_that_is_not_defined_and_a_config_that_is_not_there(host):
    host.write(CONFIG, with_nvidia(default="NVIDIA"))
    host.expect("card-isolation", "unknown", "'NVIDIA'", "do not define")
    host.path(CONFIG).unlink()
    host.expect("handover", "problem", f"a new {CONFIG} that starts with version = 2")


def test_what_cannot_be_read_is_unknown(host):
    host.write(CONFIG, with_nvidia())
    host.write(NVIDIA_CONFIG, f'{ACCEPT} = "false"')
    host.expect("card-isolation", "unknown", "unquoted")
    host.path(CONFIG).unlink()
    os.mkfifo(host.path(CONFIG))
    host.expect("runtime", "unknown", "not a plain file")
    host.path(CONFIG).unlink()
    host.path(CONFIG).symlink_to(CONFIG)
    host.expect("runtime", "unknown", "symbolic links")
    shutil.rmtree(host.path("/proc/5"))
    host.expect("card-isolation", "unknown", "no containerd or CRI-O", "hostPID")
    nothing = host.findings(host_root=host.root / "absent", driver=0, cards=())
    assert {each.status for each in nothing.findings} == {"unknown"}


def test_the_spec_must_name_every_card_once_and_its_files_must_exist(host):
    host.spec(UUIDS[:1])
    host.expect("cdi-spec", "problem", "card 1 ", "--output=/var/run/cdi/nvidia.yaml")
    host.spec(UUIDS, "/etc/cdi/other.yaml", kind="example.com/gpu")
    host.expect("cdi-spec", "problem", "agent.cdi.kind=example.com/gpu")
    host.expect("cdi-spec", "ok", cdi_kind="example.com/gpu")
    host.spec(UUIDS, "/etc/cdi/nvidia.yaml")
    host.expect("cdi-spec", "ok")
    host.spec(UUIDS, "/run/cdi/again.yaml")
    host.expect("cdi-spec", "problem", "again.yaml", "neither")
    host.path("/run/cdi/again.yaml").unlink()
    host.path("/usr/lib/libcuda.so.580").unlink()
    host.expect("cdi-spec", "problem", "libcuda.so.580", "nvidia-ctk cdi generate")


def test_a_spec_counts_only_if_it_is_valid_and_where_the_runtime_looks(host):
    host.write("/run/cdi/another-makers.json", "{")
    host.expect("cdi-spec", "ok")
    host.write("/run/cdi/another-makers.json", '{"cdiVersion": "1", "kind": "a/b", "devices": []}')
    host.write("/run/cdi/nvidia.yaml", "devices: [")
    host.expect("cdi-spec", "problem", "nvidia.yaml is not valid")
    host.spec(UUIDS)
    host.write(CONFIG, f'version = 2\n[{V2}]\nenable_cdi = true\ncdi_spec_dirs = ["/opt/cdi"]')
    host.expect("cdi-spec", "problem", "--output=/opt/cdi/nvidia.yaml")


def test_mig_needs_its_instances_named_and_a_folder_that_the_runtime_reads(host):
    fixed, dynamic = mig_node(["3g.20gb"]).cards, mig_node("dynamic").cards
    host.spec([fixed[0].uuid])
    host.expect("cdi-spec", "problem", cards=fixed)
    host.expect("cdi-spec", "ok", cards=dynamic)
    host.spec(fixed[0].instances[0].devices)
    host.expect("cdi-spec", "ok", cards=fixed)
    host.expect("handover", "ok", cards=dynamic, cdi_dirs=(Path("/run/cdi"),))
    host.expect("handover", "problem", "/opt/cdi", cards=dynamic, cdi_dirs=(Path("/opt/cdi"),))
    host.path("/run/cdi/nvidia.yaml").unlink()
    host.expect("cdi-spec", "problem", cards=dynamic)


def test_kubelets_two_policies_must_agree_with_each_other_and_with_the_agent(host):
    host.expect("kubelet-policy", "problem", "=auto", topology_policy=TopologyPolicy.RESTRICTED)
    host.kubelet("restricted", "none")
    host.expect("kubelet-policy", "warning", "cpuManagerPolicy: static")
    host.kubelet("none", "static")
    host.expect("kubelet-policy", "warning", "topologyManagerPolicy")
    host.path("/etc/kubelet.yaml").unlink()
    host.expect("kubelet-policy", "unknown", "/proc/PID/")
    shutil.rmtree(host.path("/sys/devices/system/node/node1"))
    host.expect("kubelet-policy", "ok", "one NUMA node")


def test_only_a_live_plugin_for_cards_competes(host):
    host.listen("nvidia.com_hostdev.sock")
    host.expect("device-plugins", "ok")
    host.listen("nvidia-gpu.sock")
    host.expect("device-plugins", "problem", "nvidia-gpu.sock", "gpu.deploy.device-plugin=false")
    host.sockets["nvidia-gpu.sock"].close()
    host.expect("device-plugins", "ok")


def test_the_usage_source_follows_the_driver(host):
    host.expect("usage-source", "warning", "`agent`", "565", driver=550)
    host.expect("usage-source", "ok", "`process-list`", driver=615)
    host.write("/sys/fs/cgroup/cgroup.controllers", "")
    host.expect("usage-source", "ok", "`cgroup`", driver=615)
    host.expect("usage-source", "ok", "`process-list`", driver=565)


def test_the_result_is_small_and_nothing_is_raised(host, monkeypatch):
    def fail(*_):
        raise KeyError("\udc80" * 100_000)

    monkeypatch.setattr(kubelet, "check_plugins", fail)
    config = "version = 2\n"
    for number in range(40):
        folder = f"/{number}/{'é' * 100}/toolkit"
        config += f"[{V2}.containerd.runtimes.{'n' * 900}{number}.options]\n"
        config += f'BinaryName = "{folder}/nvidia-container-runtime"\n'
        host.write(f"{folder}/.config/nvidia-container-runtime/config.toml", "")
    host.write(CONFIG, config)
    host.expect("device-plugins", "unknown", "KeyError")
    assert "card-isolation" in (text := stored.encode(host.findings()))
    assert len(text.encode()) < 16_000
