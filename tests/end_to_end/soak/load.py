"""Pods that keep coming and going, and a watch on what their containers really got."""

import json
import random
import re
import threading
import time
from collections import Counter, defaultdict
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import httpx2 as httpx

from tests.builders import container, manifest
from tests.claims.builders import request
from tests.end_to_end.api import ASSIGNMENT, PODS
from tests.end_to_end.claims import TEMPLATES, make_claim
from tests.end_to_end.soak.victims import Preemptions

ALIVE = 22  # they ask for more than the cards have, so some always wait
ANCHORS = {"anchor-n1": "n1", "anchor-n2": "n2"}
# Below the default, so that the anchors and the faults' own pods are never evicted.
PRIORITIES = {"soak-low": -20, "soak-middle": -10}
_THROUGH_KUBE_SCHEDULER = {
    "topologySpreadConstraints": [
        {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "DoNotSchedule",
        }
    ]
}
_CLAIMED_MIB = (900, 3100, 6500, 12500)  # a template for each
_STUCK_SECONDS = 75  # kubelet tries again at least every minute
_TICK_SECONDS = 0.25
_WISH = "gpuslice.io/resize-memory"


class Rejection(NamedTuple):
    """A pod that failed at admission, some time between `earliest` and `latest`."""

    node: str
    by: str
    earliest: float
    latest: float
    message: str


def _container(name, mib, cards=1):
    """Its environment comes from kubelet, so it tells what the container should have been given."""
    uid = {"name": "UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}
    wanted = {"name": "WANTED", "value": json.dumps([name, [mib] * cards])}
    elastic = ["probe", "--elastic"]
    return container(name, mib, gpu=cards, command=elastic, fields={"env": [uid, wanted]})


class Load(threading.Thread):
    """Acts as a controller would. It deletes no pod that has not started, unless told to."""

    def __init__(self, kube, audit, seed):
        super().__init__(daemon=True)
        self.started = set()
        self.rejections = []
        self.violations = []
        self.lost_nodes = set()
        self.preemptions = Preemptions()
        self.creating = True
        self.resized = set()  # the pods that were seen with a size that they had wished for
        self._wishes = defaultdict(set)
        self._kube, self._audit = kube, audit
        self._chance = random.Random(seed)
        self._numbers = iter(range(10**9))
        self._running, self._anchors = {}, {}
        self._deleted, self._failed = set(), set()
        self._stuck_since = {}
        self._ended = []
        self._doubts = Counter()
        self._orders = []
        self._finished = threading.Event()

    def force_delete(self, recreate):
        """Returns once it has been done."""
        done = threading.Event()
        self._orders.append((recreate, done))
        assert done.wait(120), "no pod could be deleted"

    def forget_node(self, node):
        """Its containers are about to end, through no fault of ours."""
        self.lost_nodes.add(node)

    def finish(self):
        assert self.is_alive(), "the load has crashed"
        self._finished.set()
        self.join()

    def run(self):
        for name, value in PRIORITIES.items():
            made = {"metadata": {"name": name}, "value": value}
            self._kube.http.post("/apis/scheduling.k8s.io/v1/priorityclasses", json=made)
        self._kube.label_namespace({"gpuslice.io/allow-growth": "true"})
        for mib in _CLAIMED_MIB:
            make_claim(self._kube, f"mib-{mib}", request(memory=f"{mib}Mi"), path=TEMPLATES)
        while not self._finished.wait(_TICK_SECONDS):
            try:
                self._step()
            except (httpx.HTTPError, json.JSONDecodeError):
                self._look({})  # the API server is down

    def _step(self):
        reply = self._kube.http.get(PODS, timeout=3).raise_for_status()
        pods = {each["metadata"]["uid"]: each for each in reply.json()["items"]}
        pods = {
            uid: pod for uid, pod in pods.items() if "load" in pod["metadata"].get("labels", {})
        }
        self.preemptions.see(pods)
        self._deleted |= self.preemptions.victims
        # Only now is it known whether a container that ended before this list was a victim's.
        self.violations += [text for uid, text in self._ended if uid not in self._deleted]
        self._ended.clear()
        self._look(pods)
        staying = [pod for pod in pods.values() if "deletionTimestamp" not in pod["metadata"]]
        for pod in (pod for pod in staying if pod["status"]["phase"] in ("Failed", "Succeeded")):
            self._note_failure(pod)
            self._remove(pod, excused=False)
        self._note_stuck(staying)
        names = {pod["metadata"]["name"]: uid for uid, pod in pods.items()}
        self._anchors = {node: names.get(name) for name, node in ANCHORS.items()}
        for name in ANCHORS.keys() - names.keys() if self.creating else ():
            pinned = {"nodeSelector": {"kubernetes.io/hostname": ANCHORS[name]}}
            self._create(name, [_container("main", 700)], **pinned)
        movers = [pod for pod in staying if pod["metadata"]["name"] not in ANCHORS]
        while self._orders and movers:
            recreate, done = self._orders[0]
            victim = movers.pop(self._chance.randrange(len(movers)))
            self._remove(victim, force=True)
            if recreate:
                self._create(victim["metadata"]["name"], self._some_containers())
            self._orders.pop(0)
            done.set()
        seen = [pod for pod in (movers if self.creating else staying) if self._is_up(pod)]
        if self.creating and (up := list(filter(self._is_up, staying))):
            self._resize(self._chance.choice(up))
        if len(seen) > 4 or (seen and len(seen) < len(movers)) or not self.creating:
            for pod in seen if not self.creating else self._chance.sample(seen, 1):
                self._remove(pod)
        for _ in range(min(2, ALIVE - len(pods)) if self.creating else 0):
            name, spec = f"p{next(self._numbers)}", self._some_spec()
            if self._chance.randrange(6):
                self._create(name, self._some_containers(), **spec)
            else:
                self._create_claimant(name, self._chance.choice(_CLAIMED_MIB), spec)

    def _resize(self, pod):
        """Also pods that cannot be, which must then stay as they are."""
        mib = self._chance.choice([600, 1500, 3000, 6000]) + 100 * self._chance.randrange(10)
        main, *others = pod["spec"]["containers"]
        if not others and "gpuslice.io/memory" in main["resources"].get("limits", {}):
            self._wishes[pod["metadata"]["uid"]].add(mib)
        wish = {"uid": pod["metadata"]["uid"], "annotations": {_WISH: f"{mib}Mi"}}
        self._kube.patch(f"{PODS}/{pod['metadata']['name']}", {"metadata": wish}, timeout=3)

    def _create_claimant(self, name, mib, spec):
        """It names our scheduler, or it would go to the stock one while the webhook is down."""
        main = _container("main", mib) | {"resources": {"claims": [{"name": "gpu"}]}}
        claims = [{"name": "gpu", "resourceClaimTemplateName": f"mib-{mib}"}]
        self._create(name, [main], resourceClaims=claims, schedulerName="gpuslice", **spec)

    def anchor_on(self, node):
        """The UID of the bare pod that stays on the node, if its container runs."""
        uid = self._anchors.get(node)
        return uid if any(each[0] == uid for each in list(self._running.values())) else None

    def _note_failure(self, pod):
        uid, status = pod["metadata"]["uid"], pod["status"]
        if uid in self._deleted or uid in self._failed:
            return
        self._failed.add(uid)
        if status.get("reason") != "UnexpectedAdmissionError":
            self.violations.append(f"pod {pod['metadata']['name']} has ended: {status}")
            return
        node, message = pod["spec"]["nodeName"], status["message"]
        by = "the agent" if "gpuslice: " in message else "kubelet"
        arrived = datetime.fromisoformat(status["startTime"]).timestamp()
        self.rejections.append(Rejection(node, by, arrived, time.time(), message))

    def _note_stuck(self, pods):
        """A later fault may remove such a pod, and the end of the run would then not show it."""
        stuck = [pod for pod in pods if "create it again" in json.dumps(pod["status"])]
        before, now = self._stuck_since, time.monotonic()
        self._stuck_since = {(uid := p["metadata"]["uid"]): before.get(uid, now) for p in stuck}
        for pod in stuck:
            if now - self._stuck_since[pod["metadata"]["uid"]] > _STUCK_SECONDS:
                self.violations.append(f"pod {pod['metadata']['name']} is stuck: {pod['status']}")

    def _some_spec(self):
        rank = self._chance.choice([*["soak-low"] * 4, "soak-middle", ""])
        way = _THROUGH_KUBE_SCHEDULER if self._chance.random() < 0.3 else {}
        return {"priorityClassName": rank, **way}

    def _some_containers(self):
        chance = self._chance
        size = chance.choice([600, 2000, 4000, 7000, 12000]) + chance.randrange(2000)
        match chance.randrange(12):
            case 0:
                return [_container("main", size % 5000 + 600, cards=2)]
            case 1:
                return [_container("main", size), _container("other", size % 3000 + 600)]
            case 2:
                return [_container("main", size + 15000)]
        return [_container("main", size)]

    def _is_up(self, pod):
        uid = pod["metadata"]["uid"]
        running = {name for each, name, _ in self._running.values() if each == uid}
        return len(running) == len(pod["spec"]["containers"])

    def _create(self, name, containers, **spec):
        pod = manifest(name, *containers, terminationGracePeriodSeconds=2, **spec)
        pod["metadata"]["labels"] = {"load": "yes"}
        pod["spec"] |= {"automountServiceAccountToken": False, "dnsPolicy": "Default"}
        reply = self._kube.http.post(PODS, json=pod, timeout=3)
        if reply.status_code in (400, 403, 422) and "serviceaccount" not in reply.text:
            self.violations.append(f"pod {name} was refused: {reply.text}")

    def _remove(self, pod, force=False, excused=True):
        uid = pod["metadata"]["uid"]
        if excused:  # the end of its containers is then our own doing
            self._deleted.add(uid)
        options = {"preconditions": {"uid": uid}} | ({"gracePeriodSeconds": 0} if force else {})
        path = f"{PODS}/{pod['metadata']['name']}"
        self._kube.http.request("DELETE", path, json=options, timeout=3)

    def _look(self, pods):
        try:
            reports = self._audit.running()
        except OSError:
            return  # a process ended under the second look
        for pid in self._running.keys() - reports.keys():
            uid, name, node = self._running.pop(pid)
            if uid not in self._deleted and node not in self.lost_nodes:
                self._ended.append((uid, f"{time.ctime()}: container {name} of {uid} has ended"))
        for pid, report in reports.items():
            self._check(pid, report, pods)

    def _check(self, pid, report, pods):
        try:
            entries = Path(f"/proc/{pid}/environ").read_text().split("\0")
            node = re.search(r"-(n\d)/kubepods", Path(f"/proc/{pid}/cgroup").read_text())[1]
        except (OSError, TypeError):
            return  # it has just ended
        variables = dict(entry.split("=", 1) for entry in entries if "=" in entry)
        if "WANTED" not in variables:
            return
        uid, (name, sizes) = variables["UID"], json.loads(variables["WANTED"])
        # It shows 0 while it follows a cut, and may see one card before a resize and one after.
        seen = [card["total_mib"] for card in report["cards"]]
        if len(seen) != len(sizes) or not {*seen} <= {0, *sizes, *self._wishes[uid]}:
            self.violations.append(f"{report} should have had {sizes} or {self._wishes[uid]}")
        if {*seen} - {0, *sizes}:
            self.resized.add(uid)
        if pid in self._running:
            return
        # The agent writes the assignment before the container starts, so a later list has it.
        listed = pods.get(uid)
        if listed is None and uid not in self._deleted:
            return
        if listed is not None:
            grants = json.loads(listed["metadata"].get("annotations", {}).get(ASSIGNMENT, "{}"))
            given = {g["uuid"] for g in grants.get("grants", ()) if g["container"] == name}
            if given != {card["uuid"] for card in report["cards"]}:
                self._doubts[pid] += 1
                if self._doubts[pid] < 3:
                    return
                self.violations.append(f"{report} is not on the cards of {grants}")
        self._running[pid] = uid, name, node
        self.started.add(uid)
