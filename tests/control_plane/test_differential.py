"""Random ordinary pods, given to us and, without their card, to a stock kube-scheduler.

Each case has nodes of its own, so that all can run at once.
"""

import copy
import random

from testbed.host import wait_for
from tests.builders import container, manifest
from tests.control_plane.conftest import NAMESPACES, add_node, at_once, post

CASES = 240
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
NIC, HUGE = "example.com/nic", "hugepages-2Mi"
AMOUNTS = {
    "cpu": ["300m", "1", "1500m", "2500m"],
    "memory": ["100Mi", "1Gi", "3Gi"],
    "ephemeral-storage": ["1Gi", "6Gi", "9Gi"],
    NIC: ["1", "2"],
    HUGE: ["256Mi", "1Gi"],
}


class Case:
    def __init__(self, number):
        self.number, self.chance = number, random.Random(number)
        self.nodes = [self._node(2 * number + at) for at in range(self.chance.choice([1, 1, 2]))]
        self.neighbours = [self._neighbour(at) for at in range(self.chance.randrange(4))]
        self.pod = self._pod(f"case{number}")
        self._choose_nodes(self.pod["spec"])

    def _maybe(self, odds):
        return self.chance.random() < odds

    def _node(self, number):
        pick, labels = self.chance.choice, {"case": str(self.number)}
        labels |= {"zone": f"z{self.number}-{pick('ab')}"} if self._maybe(0.8) else {}
        labels |= {"size": pick(["1", "5", "large"]), "disk": pick(["ssd", "hdd"])}
        taints = [
            {"key": key, "value": pick("xy"), "effect": effect}
            for key, effect in (("a", "NoSchedule"), ("b", "NoExecute"), ("c", "PreferNoSchedule"))
            if self._maybe(0.15)
        ]
        offered = {"cpu": pick(["4", "6"]), "memory": pick(["5Gi", "9Gi"]), "pods": pick("2399")}
        offered |= {"ephemeral-storage": "10Gi", HUGE: "1Gi"} | (
            {NIC: "2"} if self._maybe(0.7) else {}
        )
        return number, labels, {"taints": taints, "unschedulable": self._maybe(0.08)}, offered

    def _container(self, name, **options):
        asked = {"cpu": "100m"} | {
            resource: self.chance.choice(amounts)
            for resource, amounts in AMOUNTS.items()
            if self._maybe(0.4 if resource in ("cpu", "memory") else 0.12)
        }
        resources = {"limits": asked}
        if self._maybe(0.5):
            limits = {name: asked[name] for name in (NIC, HUGE) if name in asked}
            resources = {"requests": asked, "limits": limits}
        return {**container(name, **options), "resources": resources}

    def _pod(self, name):
        pick = self.chance.choice
        apps = [self._container(f"app{n}") for n in range(pick([1, 1, 2]))]
        init = [
            self._container(f"i{n}", sidecar=self._maybe(0.5)) for n in range(pick([0, 0, 1, 2]))
        ]
        made = manifest(name, *apps, init=init)
        made["metadata"] |= {"namespace": pick(list(NAMESPACES)), "labels": {"app": pick("xy")}}
        if self._maybe(0.25):
            made["spec"]["runtimeClassName"] = "heavy"
        if self._maybe(0.15):
            for each in apps + init:
                each["resources"] = {}
            made["spec"]["resources"] = {"requests": {"cpu": pick("1235"), "memory": "2Gi"}}
        return made

    def _neighbour(self, at):
        pick, made = self.chance.choice, self._pod(f"neighbour{self.number}-{at}")
        made["spec"]["nodeName"] = f"gpu-node-{pick(self.nodes)[0]:05}"
        if self._maybe(0.4):
            not_x = {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["x"]}]}
            term = {
                "topologyKey": pick(["kubernetes.io/hostname", "zone", "absent"]),
                **pick(
                    [{"labelSelector": each} for each in ({"matchLabels": {"app": "x"}}, not_x, {})]
                    + [{}]
                ),
                **pick(
                    [
                        {},
                        {"namespaces": ["red"]},
                        {"namespaceSelector": {}},
                        {"namespaceSelector": {"matchLabels": {"team": "blue"}}},
                    ]
                ),
            }
            made["spec"]["affinity"] = {"podAntiAffinity": {REQUIRED: [term]}}
        return made

    def _choose_nodes(self, spec):
        pick = self.chance.choice
        spec["nodeSelector"] = {"case": str(self.number)} | (
            {"disk": "ssd"} if self._maybe(0.1) else {}
        )
        tolerations = [
            {"operator": "Exists"},
            {"key": "a", "operator": "Exists"},
            {"key": "a", "value": "x"},
            {"key": "b", "value": "y", "effect": "NoExecute"},
            {"key": "b", "operator": "Exists", "effect": "NoSchedule"},
            {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"},
        ]
        spec["tolerations"] = self.chance.sample(tolerations, pick([0, 1, 2]))
        expressions = [
            {"key": "disk", "operator": pick(["In", "NotIn"]), "values": ["ssd"]},
            {"key": "zone", "operator": pick(["Exists", "DoesNotExist"])},
            {"key": "size", "operator": pick(["Gt", "Lt"]), "values": ["3"]},
            {"key": "absent", "operator": "NotIn", "values": ["1"]},
        ]
        if self._maybe(0.35):
            terms = [
                {"matchExpressions": self.chance.sample(expressions, pick([1, 1, 2]))}
                for _ in range(pick([1, 2]))
            ]
            spec["affinity"] = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}

    def ours(self):
        made = copy.deepcopy(self.pod)
        resources = made["spec"]["containers"][0]["resources"]
        resources["limits"] = {**resources.get("limits", {}), "gpuslice.io/memory": "1Gi"}
        return made

    def stock(self, node):
        """Held to the node that we chose, if we chose one."""
        made = copy.deepcopy(self.pod)
        made["spec"]["nodeSelector"] |= {"kubernetes.io/hostname": node} if node else {}
        return made


def path_of(pod):
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods"


def verdicts(kube, pods, scheduler):
    """Each pod's node, or None and the reason."""
    made = at_once(lambda pod: post(kube, path_of(pod), pod), pods)
    assert {pod["spec"]["schedulerName"] for pod in made} == {scheduler}

    def look():
        listed = kube.get("/api/v1/pods", fieldSelector=f"spec.schedulerName={scheduler}")["items"]
        by_uid = {pod["metadata"]["uid"]: pod for pod in listed}
        found = [by_uid[pod["metadata"]["uid"]] for pod in made]
        return all(pod["status"].get("conditions") for pod in found) and found

    return [
        (pod["spec"].get("nodeName"), pod["status"]["conditions"][0].get("message"))
        for pod in wait_for(look, f"the verdicts of {scheduler}")
    ]


def test_we_bind_an_ordinary_pod_only_where_kube_scheduler_would_and_whenever_it_would(kube):
    heavy = {"handler": "runc", "overhead": {"podFixed": {"cpu": "1200m", "memory": "1Gi"}}}
    post(kube, "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "heavy"}, **heavy})
    cases = [Case(number) for number in range(CASES)]
    at_once(lambda node: add_node(kube, *node), (node for case in cases for node in case.nodes))
    at_once(lambda pod: post(kube, path_of(pod), pod), (p for c in cases for p in c.neighbours))

    ours = verdicts(kube, [case.ours() for case in cases], "gpuslice-direct")
    for namespace in NAMESPACES:
        ending = {"fieldSelector": "spec.schedulerName=gpuslice-direct", "gracePeriodSeconds": 0}
        kube.http.delete(f"/api/v1/namespaces/{namespace}/pods", params=ending).raise_for_status()
    twins = [case.stock(node) for case, (node, _) in zip(cases, ours, strict=True)]
    stock = verdicts(kube, twins, "default-scheduler")

    differing = [
        (n, a, b) for n, (a, b) in enumerate(zip(ours, stock, strict=True)) if a[0] != b[0]
    ]
    assert differing == []
    refusals = [said for _, said in ours if said]
    print(f"{CASES - len(refusals)} of {CASES} are bound")
    assert 0.25 < len(refusals) / CASES < 0.75
    for words in (
        "with the taint", "cordoned", "nodeSelector", "node affinity", "anti-affinity", "pod limit",
        "m CPU", "of host memory", "short of ephemeral", f"short of {NIC}", f"short of {HUGE}",
    ):  # fmt: skip
        assert any(words in said for said in refusals), f"no case is refused for {words!r}"
