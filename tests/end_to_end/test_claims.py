"""Two nodes that serve claims, on a cluster with consumable capacity."""

import json
import random
from contextlib import contextmanager
from pathlib import Path

import pytest

from gpuslice.agent.cards.mig_specs import CLAIM_PREFIX
from testbed.host import kill, wait_for
from testbed.layouts import CLAIMING
from testbed.node import CDI_DIR
from tests.builders import container, manifest
from tests.claims.builders import request
from tests.end_to_end.api import CARD_TABLE, PODS
from tests.end_to_end.claims import CLAIMS, DRA, TEMPLATES, claimant, make_claim, results, try_claim
from tests.end_to_end.nic_driver import NIC, nic_driver
from tests.end_to_end.soak.victims import is_preempted

pytestmark = pytest.mark.parametrize("running_cluster", [CLAIMING], ids=["claims"], indirect=True)

FIRST_T4, SECOND_T4, _, L40S = CARD_TABLE
ON_N1 = {"nodeSelector": {"kubernetes.io/hostname": "n1"}}
ADMISSION = "/apis/admissionregistration.k8s.io/v1"
SPREAD = {"maxSkew": 9, "topologyKey": "kubernetes.io/hostname"}
THROUGH_KUBE_SCHEDULER = {
    "topologySpreadConstraints": [{**SPREAD, "whenUnsatisfiable": "DoNotSchedule"}]
}


def seen(kube, name):
    return [(card["uuid"], card["total_mib"]) for card in kube.report(name)["cards"]]


def on_card(name, uuid, mib, **spec):
    return manifest(name, mib, annotations={"gpuslice.io/cards": uuid}, **spec)


def our_devices(kube, node):
    selector = f"spec.nodeName={node},spec.driver=gpuslice.io"
    slices = kube.get(f"{DRA}/resourceslices", fieldSelector=selector)["items"]
    return [device for each in slices for device in each["spec"]["devices"]]


def test_forty_claims_and_forty_limits_at_once_each_see_their_own_share(kube, audit):
    chance = random.Random(22)
    sizes = {f"p{n}": chance.choice([600, 800, 1100, 1500]) + n for n in range(80)}
    pods = []
    for number, (name, mib) in enumerate(sizes.items()):
        way = THROUGH_KUBE_SCHEDULER if number % 5 == 0 else {}
        if number % 2:
            pods.append(manifest(name, mib, **way))
        elif number % 4:
            make_claim(kube, name, request(memory=f"{mib}Mi"))
            pods.append(claimant(name, name, **way))
        else:
            make_claim(kube, name, request(memory=f"{mib}Mi"), path=TEMPLATES)
            pods.append(claimant(name, template=name, **way))
    kube.create(*pods)
    reports = wait_for(lambda: len(all_ := audit.running()) == 80 and all_, "them to run", 240)
    listed = kube.pods()
    claims = {each["metadata"]["name"]: each for each in kube.get(CLAIMS)["items"]}
    assert len(claims) == 80
    for report in reports.values():
        name, (card,) = report["pod"], report["cards"]
        pod = listed[name]
        (grant,) = json.loads(pod["metadata"]["annotations"]["gpuslice.io/assignment"])["grants"]
        assert (card["uuid"], card["total_mib"]) == (grant["uuid"], sizes[name])
        assert "gpuslice.io/gpu" not in pod["spec"]["containers"][0]["resources"].get("limits", {})
        if name in claims:
            (result,) = claims[name]["status"]["allocation"]["devices"]["results"]
            place = pod["spec"]["nodeName"], f"gpu-{grant['index']}"
            assert (result["pool"], result["device"]) == place
            assert result["consumedCapacity"]["memory"] == f"{sizes[name]}Mi"


def test_a_claim_preempts_a_pod_with_limits_and_the_reverse(kube):
    for name, value in (("claims-middle", 100), ("claims-high", 200)):
        made = {"metadata": {"name": name}, "value": value}
        kube.http.post("/apis/scheduling.k8s.io/v1/priorityclasses", json=made)
    stubborn = container(memory=40000, command=["probe", "--stubborn"])
    kube.create(manifest("low", stubborn, terminationGracePeriodSeconds=2))
    kube.report("low")
    make_claim(kube, "big", request(memory="41000Mi"))
    main = container(command=["probe", "--stubborn"])
    quick = {"terminationGracePeriodSeconds": 2}
    kube.create(claimant("middle", "big", main=main, priorityClassName="claims-middle", **quick))
    wait_for(lambda: is_preempted(kube.pod("low")), "the pod with limits to be preempted")
    assert seen(kube, "middle") == [(L40S, 41000)]
    kube.create(manifest("high", 42000, priorityClassName="claims-high"))
    wait_for(lambda: is_preempted(kube.pod("middle")), "the pod with the claim to be preempted")
    assert seen(kube, "high") == [(L40S, 42000)]
    wait_for(lambda: not results(kube, "big"), "the claim to be freed")


def test_pods_share_a_claim_which_outlasts_the_first_of_them(kube):
    def sharer(name):
        show = "import json; print(json.dumps({'limits': open('/etc/gpuslice/limits').read()}))"
        command = ["sh", "-c", f'python -c "{show}"; exec sleep 999']
        return claimant(name, "shared", main=container(command=command), **quick)

    quick, limit = {"terminationGracePeriodSeconds": 1}, f"card {L40S} {30000 << 20}"
    make_claim(kube, "shared", request(memory="30000Mi"))
    kube.create(sharer("first"), sharer("second"))
    assert all(limit in kube.report(name)["limits"] for name in ("first", "second"))
    kube.create(on_card("beside", L40S, 15000), on_card("too-much", L40S, 16000))
    assert seen(kube, "beside") == [(L40S, 15000)]
    kube.delete("first")
    wait_for(lambda: "first" not in kube.pods(), "the first to go")
    kube.create(sharer("third"))
    assert limit in kube.report("third")["limits"]
    assert "nodeName" not in kube.pod("too-much")["spec"]
    kube.delete("second")
    kube.delete("third")
    assert seen(kube, "too-much") == [(L40S, 16000)]


def test_selectors_choose_the_card_and_what_we_cannot_honour_is_refused_by_name(kube):
    devices = wait_for(lambda: our_devices(kube, "n2"), "the slices")
    assert devices[0]["attributes"]["productName"] == {"string": "NVIDIA L4"}
    assert devices[0]["allowMultipleAllocations"]
    # The pod comes first, as it does from Helm.
    kube.create(claimant("early", template="l4"))
    make_claim(kube, "l4", request("gpu", "@.productName.endsWith('L4')"), path=TEMPLATES)
    assert kube.limits_seen("early") == [22565]
    config = [{"opaque": {"driver": "gpuslice.io", "parameters": {"sharing": "MPS"}}}]
    assert "opaque config" in try_claim(kube, "configured", config=config).text


def test_every_kind_of_container_gets_its_own_share_under_restricted_pod_security(kube):
    def restricted(name, mib, **options):
        context = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        return container(name, mib, fields={"securityContext": context}, **options)

    once = ["probe", "--once"]
    init = [restricted("init", 900, command=once), restricted("side", 1000, sidecar=True)]
    user = {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}
    label = "pod-security.kubernetes.io/enforce"
    kube.cluster.kubectl("label", "namespace", "default", f"{label}=restricted")
    try:
        kube.create(manifest("p", restricted("main", 1100), init=init, securityContext=user))
    finally:
        kube.cluster.kubectl("label", "namespace", "default", f"{label}-")
    sizes = [kube.limits_seen("p", name) for name in ("init", "side", "main")]
    assert sizes == [[900], [1000], [1100]]


def test_while_the_agent_is_down_containers_restart_and_pods_wait(kube, audit):
    def restarted(pid):
        kill(pid)
        return wait_for(lambda: [p for p in running("stays") if p != pid], "a restart")[0]

    def running(name):
        return [pid for pid, report in audit.running().items() if report["pod"] == name]

    def specs():
        folder = Path(f"/proc/{kube.cluster.daemon('n1').worker()}/root{CDI_DIR}")
        return list(folder.glob(f"{CLAIM_PREFIX}*.json"))

    wait_for(lambda: not specs(), "the agent to remove the specs of earlier pods")
    kube.create(manifest("stays", 1000, **ON_N1), manifest("ends", 2000, **ON_N1))
    (pid,) = wait_for(lambda: running("ends") and running("stays"), "both to start")
    kube.deployment.agent("n1").stop()
    kube.delete("ends")
    pid = restarted(pid)
    assert audit.running()[pid]["cards"][0]["total_mib"] == 1000
    assert "ends" in kube.pods()  # kubelet cannot let it go without us
    lost = specs()
    assert len(lost) == 2
    for path in lost:
        path.unlink()
    kube.deployment.ensure_running()
    # By itself, kubelet would try again only after more than a minute.
    wait_for(lambda: "ends" not in kube.pods(), "the deleted pod to go", 45)
    pid = restarted(pid)
    assert audit.running()[pid]["cards"][0]["total_mib"] == 1000


def test_slices_come_back_after_kubelet_has_deleted_them(kube):
    def names():
        listed = kube.get(f"{DRA}/resourceslices", fieldSelector="spec.nodeName=n1")["items"]
        return {each["metadata"]["uid"] for each in listed}

    before = wait_for(names, "the slices")
    kill(kube.cluster.kubelet_pid("n1"))
    wait_for(lambda: (now := names()) and not now & before, "new slices")
    assert len(our_devices(kube, "n1")) == 2


@contextmanager
def refusing_allocations_ahead(kube):
    """So that kube-scheduler finds a pod's claim for a card unallocated, and chooses by itself."""
    rule = {"apiGroups": ["resource.k8s.io"], "apiVersions": ["v1"], "operations": ["UPDATE"]}
    devices = "object.?status.?allocation.?devices.?results.orValue([])"
    policy = {
        "matchConstraints": {"resourceRules": [{**rule, "resources": ["resourceclaims/status"]}]},
        "validations": [
            {"expression": f"object.metadata.name != 'card' || {devices}.all(r, r.pool == 'n1')"}
        ],
    }
    binding = {"policyName": "ahead", "validationActions": ["Deny"]}
    specs = {"validatingadmissionpolicies": policy, "validatingadmissionpolicybindings": binding}
    for kind, spec in specs.items():
        made = {"metadata": {"name": "ahead"}, "spec": spec}
        kube.http.post(f"{ADMISSION}/{kind}", json=made).raise_for_status()
    result = {"request": "gpu", "driver": "a.b", "pool": "other", "device": "d"}
    trial = {"status": {"allocation": {"devices": {"results": [result]}}}}
    wait_for(lambda: kube.patch(f"{CLAIMS}/card/status?dryRun=All", trial).is_error, "the policy")
    try:
        yield
    finally:
        for kind in specs:
            kube.http.delete(f"{ADMISSION}/{kind}/ahead")


def test_a_nic_works_beside_our_claims_and_kube_schedulers_own_choice_is_replaced(kube):
    with nic_driver(kube, "n1") as prepared:
        for name in ("nic1", "nic2", "nic3"):
            make_claim(kube, name, request(of=NIC))
        full = claimant("full", "nic1", main=container(memory=13000, gpu=1))
        full["metadata"]["annotations"] = {"gpuslice.io/cards": FIRST_T4}
        for _ in range(2):
            kube.cluster.kubectl("apply", "-f", "-", stdin=json.dumps(full))
        assert seen(kube, "full") == [(FIRST_T4, 13000)]

        make_claim(kube, "card")
        wait_for(lambda: our_devices(kube, "n1"), "the slices")
        version = kube.get(CLAIMS)["metadata"]["resourceVersion"]
        with refusing_allocations_ahead(kube):
            kube.create(claimant("chosen", "nic2", "card"))
            assert seen(kube, "chosen") == [(SECOND_T4, 14912)]
        query = {"watch": "1", "resourceVersion": version, "timeoutSeconds": 1}
        events = kube.http.get(CLAIMS, params={**query, "fieldSelector": "metadata.name=card"}).text
        assert events.index('"device":"gpu-0"') < events.index('"device":"gpu-1"')

        # It does not fit at once, which is when kube-scheduler undoes an allocation.
        make_claim(kube, "later", request(memory="12000Mi"))
        kube.create(claimant("waits", "nic3", "later"))
        kube.event("waits", "wants 12000 MiB")
        kube.delete("full")
        assert seen(kube, "waits") == [(FIRST_T4, 12000)]
        assert set(prepared) == {"nic1", "nic2", "nic3"}


def test_a_pod_that_the_stock_scheduler_gave_a_full_card_waits_for_room(kube):
    """As when the webhook is down. That scheduler knows nothing of pods with limits."""
    kube.create(on_card("full", FIRST_T4, 13000))
    kube.report("full")
    make_claim(kube, "card", request("gpu", f"@.uuid == '{FIRST_T4}'", memory="5000Mi"))
    path = f"{ADMISSION}/mutatingwebhookconfigurations/gpuslice"
    headers = {"Content-Type": "application/strategic-merge-patch+json"}

    def choose(selector):
        body = {"webhooks": [{"name": "claimants.gpuslice.io", "objectSelector": selector}]}
        kube.http.patch(path, json=body, headers=headers).raise_for_status()

    def is_left_alone():
        made = kube.http.post(f"{PODS}?dryRun=All", json=claimant("stranger", "card")).json()
        return made["spec"]["schedulerName"] == "default-scheduler"

    choose({"matchLabels": {"no": "pod"}})
    try:
        wait_for(is_left_alone, "the webhook to be passed over")
        kube.create(claimant("stranger", "card"))
    finally:
        choose(None)
    kube.event("stranger", "gpuslice: ")
    kube.delete("full")
    assert seen(kube, "stranger") == [(FIRST_T4, 5000)]
    kube.create(on_card("next", FIRST_T4, 10000))
    kube.event("next", "9912 MiB")
