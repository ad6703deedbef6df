"""What looks like a request is read or named: at the webhook, in `plan` and in `audit`."""

import json
import random
import re
import string

import msgspec
import pytest

from gpuslice.core.model.errors import InvalidRequest
from gpuslice.dialects import native
from gpuslice.dialects.pods import FOREIGN, is_known
from gpuslice.dialects.stray import CLUES, strays
from gpuslice.kube.objects import KubeNode
from gpuslice.offline.cluster import Cluster
from gpuslice.views.doctor.workloads import check_bookings
from gpuslice.views.overview.lineup import waiting_pods
from testbed.host import CHART
from tests.builders import kube_node, node
from tests.conftest import in_process
from tests.dialects.others import admitted, nvidia, running, their_node, typed, written

LABELLED = their_node(capacity={"nvidia.com/gpu": 1}, labels={"count": 1, "memory": 23034})


def labelled(key, text):
    raw = written("p")
    raw["metadata"]["labels"] = {key: text}
    return raw


def noted(key, text, limits=None):
    return written("p", limits, {key: text})


UNREAD = [
    (written("p", {"nvida.com/gpu": 1}), "did you mean nvidia.com/gpu?"),
    (written("p", {"NVIDIA.com/GPU": 1}), "did you mean nvidia.com/gpu?"),
    (written("p", {"gpuslice.com/memory": "1Gi"}), "did you mean gpuslice.io/memory?"),
    (written("p", {"nvidia.com/A100": 1}), "nvidia.com/A100"),
    (written("p", {"example.com/vgpu": 1}), "example.com/vgpu"),
    (written("p", {"gpu": 1}), "the resource gpu"),
    *(
        (written("p", {key: 1}), f"{key}, which is another maker's")
        for key in ("amd.com/gpu", "google.com/tpu", "habana.ai/gaudi", "huawei.com/Ascend910")
    ),
    *((written("p", {key: 1}), "another maker") for key in ("vastaitech.com/va", "dcu.com/gpu")),
    (written("p", {"nvidia.com/gpu": 1, "aws.amazon.com/neuron": 1}), "aws.amazon.com/neuron"),
    (noted("nvidia.com/gpu.memory", "6000Mi"), "did you mean gpu-memory?"),
    (noted("gpu_fraction", "0.5"), "did you mean gpu-fraction?"),
    (noted("amd.com/gpu", "1"), "the annotation amd.com/gpu"),
    (noted("cdi.k8s.io/cards", "nvidia.com/gpu=all"), "cdi.k8s.io/cards"),
    (noted("nvidia.cdi.k8s.io/main.gpu-memory.request", "8Gi"), "main.gpu-memory.request"),
    (noted("nvidia.com/use-gputypes", "T4", {"nvidia.com/gpu": 1}), "nvidia.com/use-gputype?"),
    (noted("hami.io/gpu-colour", "red", {"nvidia.com/gpu": 1}), "hami.io/gpu-colour"),
    (labelled("gpu-fraction", "0.5"), "gpu-fraction, in the pod's annotations"),
    (labelled("nvidia.com/gpu", "1"), "in a container's resources.limits"),
    (labelled("nvidia.com/mig-1g.5gb", "1"), "the label nvidia.com/mig-1g.5gb"),
    (written("p", resources={"limits": {"nvidia.com/gpu": 1}}), "move it to a container's"),
]
HARMLESS = [
    written("p", {"cpu": 1, "memory": "1Gi", "hugepages-2Mi": "2Mi", "ephemeral-storage": "1Gi"}),
    written("p", {"nvidia.com/hostdev": 1, "rdma/ib": 1, "vpc.amazonaws.com/efa": 4}),
    written("p", {"amd.com/gpu": 0}),
    noted("nvidia.com/last-applied-hash", "3735928559"),
    noted("checksum/gpu-config", "9f86d081"),
    noted("container.apparmor.security.beta.kubernetes.io/gpu-job", "unconfined"),
    noted("sidecar.istio.io/proxyMemory", "128Mi"),
    noted("example.com/migration", "3"),
    noted("4pd.io/vgpu-time", "1690000000"),
    noted("scheduling.koordinator.sh/gpu-minors", "1"),
    noted("nvidia.cdi.k8s.io/container.main", "management.nvidia.com/gpu=all"),
    noted("cpu-fraction", "0.5"),
    labelled("gpu", "1"),
    labelled("nvidia.com/gpu", "true"),
    labelled("nvidia.com/gpu.deploy.client", "true"),
]


@pytest.fixture
def run(tmp_path):
    def command(name, cluster, *pods):
        files = []
        for items in (cluster, pods):
            files.append(tmp_path / f"{len(files)}.json")
            files[-1].write_text(json.dumps({"kind": "List", "items": list(items)}))
        done = in_process(name, "--cluster", *files[: 2 if pods else 1], "-o", "json")
        return done.returncode, json.loads(done.stdout), done.stderr

    return command


@pytest.mark.parametrize(("raw", "words"), UNREAD)
def test_the_webhook_warns_and_plan_refuses(run, raw, words):
    assert any(words in warning for warning in admitted(raw)[1])
    status, report, _ = run("plan", [LABELLED], raw)
    (pod,) = report["pods"]
    assert (status, pod["status"]) == (1, "invalid")
    assert words in pod["reason"]


@pytest.mark.parametrize(
    "raw", [raw for raw, words in UNREAD if "gputype" not in words and "colour" not in words]
)
def test_audit_marks_the_node_of_such_a_pod(run, raw):
    _, report, _ = run("audit", [LABELLED, running(raw, labels=raw["metadata"].get("labels"))])
    assert [card["status"] for card in report["cards"]] == ["unsure"]
    (unknown,) = report["unknown"]
    assert strays(typed(raw))[0].key in unknown["reason"]


@pytest.mark.parametrize("raw", HARMLESS)
def test_what_asks_for_nothing_raises_no_alarm(raw):
    assert admitted(raw) == (raw, [])


def test_audit_names_such_a_pod_on_a_node_with_no_known_card(run):
    _, report, _ = run("audit", [their_node(), running(written("p", {"amd.com/gpu": 1}))])
    assert [each["pod"] for each in report["unknown"]] == ["default/p"]


@pytest.mark.parametrize(
    ("key", "wanted"), [("nvidia.com/L4", "waiting"), ("gpu.intel.com/i915", "placed")]
)
@pytest.mark.parametrize("fields", [{}, {"priorityClassName": "system-node-critical"}])
def test_a_card_that_may_be_held_under_another_name_is_not_planned_on(run, key, wanted, fields):
    holder = running(written("holder", {key: 1}, **fields))
    _, report, notes = run("plan", [LABELLED, holder], nvidia("new"))
    assert report["pods"][0]["status"] == wanted
    assert "default/holder" in notes


def test_where_our_agent_measures_a_tenant_cannot_close_a_node_by_a_made_up_name(run):
    ours = {"kind": "Node", **msgspec.to_builtins(kube_node(node(9000)))}
    holder = running(written("holder", {"example.com/gpu": 1}))
    _, report, notes = run("plan", [ours, holder], written("new", {"gpuslice.io/memory": "1Gi"}))
    assert report["pods"][0]["status"] == "placed"
    assert "default/holder" in notes


def test_an_option_without_a_request_is_pointed_out(run):
    raw = noted("gpuslice.io/models", "L4")
    assert "gpuslice.io/models has no effect" in admitted(raw)[1][0]
    assert "but pod default/p asks for none" in run("plan", [LABELLED], raw)[2]


def slips(key, chance):
    at, letter = chance.randrange(len(key) - 1), chance.choice(string.ascii_letters + "._-")
    head, tail = key[:at], key[at + 1 :]
    return [head + tail, head + letter + tail, head + tail[0] + key[at] + tail[1:], key.upper()]


def test_no_slip_of_the_hand_passes_the_chart_and_the_webhook_in_silence():
    assert f"key.matches('(?i){CLUES}')" in (CHART / "templates/_helpers.tpl").read_text()
    chance = random.Random(23)
    for dialect in (native.DIALECT, *FOREIGN):
        for key in (*dialect.limits, *dialect.asking_annotations):
            for slip in (each for _ in range(12) for each in slips(key, chance)):
                if is_known(slip):
                    continue
                assert re.search(CLUES, slip, re.IGNORECASE), slip
                raw = written("p", {slip: 1}) if key in dialect.limits else noted(slip, "1")
                try:
                    said = admitted(raw)[1]
                except InvalidRequest as refusal:
                    said = [str(refusal)]
                assert any(slip in each for each in said), slip


@pytest.mark.parametrize(
    "key", ["workflows.argoproj.io/outputs", "example.com/migration", "volcano.sh/queue-name"]
)
def test_an_ordinary_key_does_not_send_a_pod_to_the_webhook(key):
    assert not re.search(CLUES, key, re.IGNORECASE)


def test_plan_needs_no_opting_in_and_says_so(run):
    share = {"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-memory": 12000}
    _, report, notes = run("plan", [LABELLED], written("p", share), written("q", share))
    assert [pod["status"] for pod in report["pods"]] == ["placed", "waiting"]
    assert "default/p and 1 more only once scheduler.dialects names volcano" in notes


def passed_through(**options):
    raw = written("vm", {"nvidia.com/GA106_RTX_A2000_12GB": 1, "devices.kubevirt.io/kvm": 1})
    return running(raw, labels={"kubevirt.io/created-by": "b0c5"}, **options)


def test_a_vm_with_a_device_that_our_agent_hands_out_raises_no_alarm(run):
    ours = {"kind": "Node", **msgspec.to_builtins(kube_node(node(9000)))}
    _, report, _ = run("audit", [passed_through(), ours])
    assert ([card["status"] for card in report["cards"]], report["unknown"]) == (["ok"], [])
    assert admitted(passed_through())[1] == []
    _, report, _ = run("audit", [LABELLED, passed_through()])
    assert [card["status"] for card in report["cards"]] == ["unsure"]


def test_doctor_minds_an_unread_request_only_beside_nvidias_cards():
    holder = typed(running(written("p", {"amd.com/gpu": 1})))
    for machine, subjects in ((their_node(), []), (LABELLED, ["default/p"])):
        found = check_bookings([msgspec.convert(machine, KubeNode)], [holder])
        assert [subject for subject, _ in found] == subjects


@pytest.mark.parametrize(
    "key", ["nvidia.com/mig-1g.5gb", "tencent.com/vcuda-core", "nvida.com/gpu", "amd.com/gpu"]
)
def test_a_pod_that_waits_for_any_accelerator_is_among_those_that_wait(key):
    pods = [typed(written("p", {key: 1})), typed(written("none", {key: 0, "rdma/ib": 1}))]
    assert [pod.name for pod in waiting_pods(Cluster(pods=pods))] == ["p"]
