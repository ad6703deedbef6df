"""Other systems' pods, quotas and migration, on the real API server and kubelets."""

import json
import signal
import sys

from gpuslice.hardware.saved.smi import made_up_uuid
from testbed import old_plugin
from testbed.deployment import LEFT_ALONE
from testbed.host import kill, run, wait_for
from tests.builders import asking, container, manifest
from tests.conftest import GPUSLICE
from tests.dialects.others import (
    aliyun,
    hami,
    kai,
    kai_container,
    koordinator,
    nvidia,
    quota,
    tencent,
    volcano,
    written,
)
from tests.end_to_end.api import PODS

T4 = 14912
ON_N1 = {"nodeSelector": {"nvidia.com/gpu.product": "Tesla-T4"}}
OLD_PODS = f"/api/v1/namespaces/{LEFT_ALONE}/pods"
QUOTAS = "/api/v1/namespaces/default/resourcequotas"


def audit_of(kube):
    kubeconfig = f"KUBECONFIG={kube.cluster.folder}/admin.kubeconfig"
    command = kube.cluster.in_network("env", "-i", kubeconfig, *GPUSLICE, "audit", "-o", "json")
    return json.loads(run(*command))


def test_a_pod_of_every_dialect_runs_and_sees_its_limit(kube):
    on_l40s = {"nvidia.com/use-gputype": "l40"}
    fraction = kai("fraction", fraction=0.25)
    fraction["spec"] |= {"nodeSelector": {"nvidia.com/gpu.family": "turing"}}
    # These three fill n1 first, or best fit would put the others there.
    kube.create(nvidia("nvidia", **ON_N1), fraction, aliyun("aliyun", 3, **ON_N1))
    sizes = [kube.limits_seen(name) for name in ("nvidia", "fraction", "aliyun")]
    assert sizes == [[T4], [T4 // 4], [3072]]
    kube.create(
        manifest("ours", 3072),
        hami("hami", 3072, cards=1, cores=30, annotations=on_l40s, schedulerName="hami-scheduler"),
        kai("kai", memory=3072),
        tencent("tencent", 20, 12),
    )
    for name in ("ours", "hami", "kai", "tencent"):
        assert kube.limits_seen(name) == [3072], name
    assert kube.report("hami")["cards"][0]["uuid"] == made_up_uuid("n2", 1)
    assert kube.report("hami")["variables"] == {
        "CUDA_DEVICE_MEMORY_LIMIT_0": "3072m",
        "CUDA_DEVICE_SM_LIMIT": "30",
    }
    assert kube.report("fraction")["variables"] == {"GPU_PORTION": "0.25"}
    assert kube.report("aliyun")["variables"] == {
        "ALIYUN_COM_GPU_MEM_CONTAINER": "3",
        "ALIYUN_COM_GPU_MEM_POD": "3",
        "ALIYUN_COM_GPU_MEM_DEV": "15",
        "ALIYUN_COM_GPU_MEM_IDX": str(kube.assignment("aliyun")["grants"][0]["index"]),
    }

    tenants = {t["pod"]: t["memory_mib"] for c in audit_of(kube)["cards"] for t in c["tenants"]}
    assert tenants == {f"default/{name}": kube.limits_seen(name)[0] for name in kube.pods()}
    for name, key, value in (("kai", "gpu-memory", "1"), ("ours", "gpu-fraction", "0.1")):
        reply = kube.patch(f"{PODS}/{name}", {"metadata": {"annotations": {key: value}}})
        assert (reply.status_code, "cannot change" in reply.text) == (403, True)


def test_pods_of_kai_0_18_volcano_and_koordinator_run_and_see_their_limits(kube):
    pods = {
        3072: kai_container("kai", request="1Gi", limit="3Gi"),
        2000: volcano("vgpu", vgpu_number=1, vgpu_memory=2000, vgpu_cores=20, **ON_N1),
        1500: volcano("older", gpu_memory=1500, **ON_N1),
        T4 // 4: koordinator("ratio", gpu=25, **ON_N1),
        2048: koordinator("bytes", gpu_memory="2Gi", gpu_shared=1),
    }
    # kubelet expands this only for the device plugin, so both ways of delivery are used.
    pods[1500]["spec"]["containers"][0]["env"] = [
        {"name": "A", "value": "$(VOLCANO_GPU_ALLOCATED)"}
    ]
    kube.create(*pods.values())
    for size, pod in pods.items():
        assert kube.limits_seen(pod["metadata"]["name"]) == [size]
    assert kube.report("vgpu")["variables"] == {
        "CUDA_DEVICE_MEMORY_LIMIT_0": "2000m",
        "CUDA_DEVICE_SM_LIMIT": "20",
    }
    assert kube.report("older")["variables"] == {
        "VOLCANO_GPU_ALLOCATED": "1500",
        "VOLCANO_GPU_MEMORY_TOTAL": "15360",
    }
    for name, key in (
        ("kai", "nvidia.com/container.main.gpu-memory.limit"),
        ("vgpu", "gpuslice.io/volcano-memory-factor"),
    ):
        reply = kube.patch(f"{PODS}/{name}", {"metadata": {"annotations": {key: "2"}}})
        assert (reply.status_code, "cannot change" in reply.text) == (403, True)


def test_only_pods_of_a_dialect_that_is_opted_into_depend_on_the_webhook(kube):
    def calls():
        counter = "apiserver_admission_webhook_request_total{"
        lines = kube.http.get("/metrics").text.splitlines()
        ours = (each for each in lines if each.startswith(counter) and '"pods.gpuslice.io"' in each)
        return sum(float(each.rpartition(" ")[2]) for each in ours)

    def tried(namespace, pod):
        path, before = f"/api/v1/namespaces/{namespace}/pods?dryRun=All", calls()
        pod["spec"]["automountServiceAccountToken"] = False
        wait_for(
            lambda: (
                kube.http.get(f"{path.partition('/pods')[0]}/serviceaccounts/default").is_success
            ),
            "its account",
        )
        reply = kube.http.post(path, json=pod)
        reply.raise_for_status()
        return reply.json()["spec"]["schedulerName"], calls() > before

    for pod in (volcano("p", vgpu_memory=2000), koordinator("p", gpu=50)):
        assert tried("kube-public", pod) == (pod["spec"]["schedulerName"], False)
        scheduler, is_called = tried("default", pod)
        assert (scheduler.startswith("gpuslice"), is_called) == (True, True)


def test_only_those_who_may_bind_can_put_a_pod_that_is_left_alone_on_our_node(kube):
    where, path = "--namespace=kube-public", "/api/v1/namespaces/kube-public/pods?dryRun=All"
    kube.cluster.kubectl("create", "role", "pods", where, "--verb=create", "--resource=pods")
    kube.cluster.kubectl("create", "rolebinding", "ann", where, "--role=pods", "--user=ann")
    account = "/api/v1/namespaces/kube-public/serviceaccounts/default"
    wait_for(lambda: kube.http.get(account).is_success, "its account")

    def as_tenant(pod):
        return kube.http.post(path, json=pod, headers={"Impersonate-User": "ann"})

    for pod in (volcano("p", vgpu_number=1), koordinator("p", gpu=100)):
        pod["spec"]["automountServiceAccountToken"] = False
        wait_for(lambda pod=pod: as_tenant(pod).is_success, "the role")
        pod["spec"]["nodeName"] = "n1"
        assert "remove nodeName" in as_tenant(pod).text
        kube.http.post(path, json=pod).raise_for_status()


def test_invalid_forms_are_refused_as_the_api_server_rewrites_them(kube):
    """Also HAMi 2862 and 2284."""
    for pod, words in (
        (written("p", annotations={"nvidia.com/gpumem": "3000"}), "resources.limits"),
        (
            hami("p", "16384Mi"),
            "is 16Gi, but it is a plain number of MiB; for 16384 MiB write 16384",
        ),
        (hami("p", 3000, annotations={"nvidia.com/vgpu-mode": "mps"}), "mps is not supported"),
        (written("p", {"nvidia.com/mig-small": 1}), "nvidia.com/mig-1g.5gb"),
        (kai("p", memory="3Gi"), "gpu-memory is '3Gi'"),
        (tencent("p", 50), "add tencent.com/vcuda-memory"),
        (aliyun("p", 8000), "--aliyun-unit MiB"),
    ):
        reply = kube.try_create(pod)
        assert (reply.status_code, words in reply.json()["message"]) == (400, True), reply.text


def test_a_tenant_cannot_write_another_systems_record(kube):
    forged = {"hami.io/vgpu-devices-allocated": f"{made_up_uuid('n1', 0)},NVIDIA,9000,0:;"}
    recorded = {"ALIYUN_COM_GPU_MEM_IDX": "0", "tencent.com/predicate-gpu-idx-0": "0"}
    plain = manifest("plain", container(command=["true"]), annotations=forged | recorded)
    plain["metadata"]["labels"] = {"runai-gpu-group": "g"}
    plain["spec"] |= {"nodeName": "n1", "schedulerName": "other"}
    kube.create(plain)
    assert kube.pod("plain")["metadata"]["annotations"] == recorded
    later = ("volcano.sh/vgpu-ids-new", "scheduling.koordinator.sh/device-allocated")
    later += ("volcano.sh/gpu-index", "nvidia.com/container.main.gpus.devices")
    edits = [forged, {"gpu-fraction": "0.5"}, *({key: "1"} for key in (*recorded, *later))]
    for edit in (*({"annotations": each} for each in edits), {"labels": {"runai-gpu-group": None}}):
        reply = kube.patch(f"{PODS}/plain", {"metadata": edit})
        assert (reply.status_code, "cannot be added or changed" in reply.text) == (403, True)
    harmless = {"annotations": {"note": "x"}, "labels": {"app": "x"}}
    kube.patch(f"{PODS}/plain", {"metadata": harmless}).raise_for_status()


def test_a_quota_holds_pods_until_it_is_raised_or_freed(kube):
    """Also HAMi 1393."""
    hard = {"limits.nvidia.com/gpumem": "5000", "limits.gpuslice.io/compute": "50"}
    kube.http.post(QUOTAS, json=quota(hard)).raise_for_status()
    try:
        kube.create(hami("two", 2048, cards=2))
        assert kube.limits_seen("two") == [2048, 2048]
        kube.create(kai("memory", memory=1000), tencent("compute", 60, 2))
        assert "allows 5000 MiB; 4096 MiB is granted" in kube.event("memory", "ResourceQuota")
        assert "allows 50% compute" in kube.event("compute", "ResourceQuota")
        raised = {"spec": {"hard": {"limits.gpuslice.io/compute": "60"}}}
        kube.patch(f"{QUOTAS}/gpus", raised).raise_for_status()
        # Short of kube-scheduler's own retry.
        wait_for(lambda: kube.phases()["compute"] == "Running", "the raised quota to count", 15)
        assert kube.phases()["memory"] == "Pending"
        kube.delete("two")
        assert kube.limits_seen("memory") == [1000]
    finally:
        kube.http.delete(QUOTAS)


def list_resource(kube, resource, value):
    listed = {resource: value}
    body = {"status": {"capacity": listed, "allocatable": listed}}
    kube.patch("/api/v1/nodes/n1/status", body).raise_for_status()


def allocatable(kube):
    return kube.get("/api/v1/nodes/n1")["status"]["allocatable"]


def test_a_resource_left_at_zero_is_removed_and_its_pods_run(kube):
    agent = kube.deployment.agent("n1")
    agent.stop()
    list_resource(kube, "aliyun.com/gpu-mem", "0")
    # What would happen to every such pod: kubelet turns it away for good.
    doomed = aliyun("doomed", 1, nodeName="n1", restartPolicy="Never")
    create_left_alone(kube, doomed)
    wait_for(lambda: left_alone(kube, "doomed")["status"]["phase"] == "Failed", "its failure")
    assert left_alone(kube, "doomed")["status"]["reason"] == "OutOfaliyun.com/gpu-mem"
    kube.http.delete(OLD_PODS)

    kube.create(aliyun("p", 2, **ON_N1))
    kube.deployment.ensure_running()
    assert kube.limits_seen("p") == [2048]
    assert "aliyun.com/gpu-mem" not in allocatable(kube)


def create_left_alone(kube, pod):
    kube.http.post("/api/v1/namespaces", json={"metadata": {"name": LEFT_ALONE}})
    pod["spec"] |= {"automountServiceAccountToken": False, "dnsPolicy": "Default"}
    pod["spec"]["terminationGracePeriodSeconds"] = 1
    wait_for(lambda: kube.http.post(OLD_PODS, json=pod).is_success, "the namespace's account")


def left_alone(kube, name):
    return kube.get(f"{OLD_PODS}/{name}")


HOLD_3000 = """
import time, tenant
cuda = tenant.Cuda()
assert cuda.allocate(cuda.devices[0], 3000)
print(cuda.look(cuda.devices[0])["uuid"], flush=True)
time.sleep(3600)
"""


def test_a_node_is_taken_over_while_the_old_systems_pod_runs_on(kube):
    """The steps of docs/migrating.md."""
    cluster, uuids = kube.cluster, {made_up_uuid("n1", at) for at in range(2)}
    kube.deployment.agent("n1").stop()
    cluster.start("old-plugin", cluster.on_node("n1", sys.executable, old_plugin.__file__, *uuids))
    try:
        old = asking({"nvidia.com/gpu": 1}, command=["python3", "-c", HOLD_3000])
        create_left_alone(kube, manifest("old", old))
        wait_for(lambda: left_alone(kube, "old")["status"]["phase"] == "Running", "the old pod")
        taken = wait_for(lambda: kube.http.get(f"{OLD_PODS}/old/log").text, "its card").strip()
        (free,) = uuids - {taken}
        before = left_alone(kube, "old")["status"]["containerStatuses"]

        cluster.daemon("old-plugin").stop()
        kube.deployment.ensure_running()
        kube.create(hami("theirs", 10000, cards=1, **ON_N1))
        kube.event("theirs", "whose kubelet still has nvidia.com/gpu")
        wait_for(lambda: kube.inventory("n1").get("located"), "the old pod's card to be found")

        kubelet = cluster.kubelet_pid("n1")
        kill(kubelet, signal.SIGSTOP)
        run(*cluster.on_node("n1", "rm", f"{old_plugin.FOLDER}/kubelet_internal_checkpoint"))
        list_resource(kube, "nvidia.com/gpu", None)
        kill(kubelet)

        assert kube.report("theirs")["cards"][0]["uuid"] == free
        kube.deployment.agent("n1").stop()
        kube.deployment.ensure_running()
        kube.create(manifest("ours", 10000, **ON_N1))
        assert "1 taken whole" in kube.event("ours", "is 4912 MiB")
        assert left_alone(kube, "old")["status"]["containerStatuses"] == before
        assert not any(card.get("unmanaged_mib") for card in kube.inventory("n1")["cards"])
        (card,) = (card for card in audit_of(kube)["cards"] if card["uuid"] == taken)
        assert [(t["pod"], t["system"]) for t in card["tenants"]] == [("legacy/old", "nvidia")]
    finally:
        cluster.daemon("old-plugin").stop()
        kube.http.delete(OLD_PODS)
    assert kube.report("ours")["cards"][0]["uuid"] == taken
