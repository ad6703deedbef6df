"""Quotas that Kubernetes checks at creation, against pods that its check cannot see."""

from contextlib import contextmanager

from testbed.host import wait_for
from tests.builders import container, manifest
from tests.dialects.others import nvidia, quota
from tests.end_to_end.test_dialects import ON_N1, QUOTAS, T4


@contextmanager
def limited(kube, hard):
    kube.http.post(QUOTAS, json=quota(hard)).raise_for_status()
    try:
        # Until then the API server refuses the pods that the quota names.
        wait_for(lambda: kube.get(f"{QUOTAS}/gpus")["status"].get("used"), "the quota's status")
        yield
    finally:
        kube.http.delete(QUOTAS)


def test_a_quota_of_nvidia_cards_holds_our_own_requests(kube):
    with limited(kube, {"requests.nvidia.com/gpu": "1"}):
        reply = kube.try_create(nvidia("seen", 2))
        assert (reply.status_code, "exceeded quota" in reply.text) == (403, True)

        kube.create(*(manifest(name, container(gpu=2)) for name in ("first", "second")))
        for name in ("first", "second"):
            reason = kube.event(name, "requests.nvidia.com/gpu in ResourceQuota default/gpus")
            assert "allows 1 card; 0 cards are granted, and it needs 2 cards." in reason

        kube.create(*(manifest(f"half{n}", T4 // 2, **ON_N1) for n in range(3)))
        assert "1 card is granted, and it needs 0.5 cards." in kube.event("half2", "ResourceQuota")
        assert [kube.limits_seen(name) for name in ("half0", "half1")] == [[T4 // 2]] * 2
        placed = {name for name, pod in kube.pods().items() if pod["spec"].get("nodeName")}
        assert placed == {"half0", "half1"}


def test_a_quota_of_requested_memory_holds_whole_cards(kube):
    with limited(kube, {"requests.gpuslice.io/memory": "8Gi"}):
        kube.create(nvidia("whole", 2))
        reason = kube.event("whole", "requests.gpuslice.io/memory in ResourceQuota default/gpus")
        assert f"allows 8192 MiB; 0 MiB is granted, and it needs {2 * T4} MiB." in reason
        assert kube.assignment("whole") is None

        raised = {"spec": {"hard": {"requests.gpuslice.io/memory": f"{2 * T4}Mi"}}}
        kube.patch(f"{QUOTAS}/gpus", raised).raise_for_status()
        assert kube.limits_seen("whole") == [T4, T4]
