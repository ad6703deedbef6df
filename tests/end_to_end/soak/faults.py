"""The faults. Each strikes, checks what it must, and leaves the cluster to recover."""

import itertools
import json
import random
import signal
import subprocess
import sys
import time

from testbed.components import processes, release
from testbed.host import CHART, is_alive, kill, paused, wait_for, wipe
from tests.builders import container, manifest
from tests.conftest import CHECKOUT
from tests.end_to_end.api import LEASES, NODES, PODS
from tests.test_manual import commands_in

RESTARTING = {
    "kill_leader_process": 4,
    "crash_leader_for_good": 2,
    "kill_leader_pod": 3,
    "pause_leader": 2,
    "kill_agent": 6,
    "stall_agent": 1,
    "wipe_disk": 3,
    "reboot_node": 1,
    "remove_node": 1,
    "upgrade_chart": 1,
    "expire_watches": 1,
}
# gpuslice's own processes outlive these, so their memory can be compared before and after.
GENTLE = {
    "pause_agent": 3,
    "kill_kubelet": 3,
    "pause_kubelet": 2,
    "kill_api_server": 1,
    "pause_api_server": 1,
    "force_delete": 4,
    "recreate": 4,
}
# When the device plugin may lose a pod: kubelet has no agent, or the agent does not know the pod.
_CUTTING_OFF = {
    "kill_agent",
    "pause_agent",
    "stall_agent",
    "wipe_disk",
    "reboot_node",
    "remove_node",
    "kill_kubelet",
    "expire_watches",
}
_WITHOUT_API = {"kill_api_server", "pause_api_server", "expire_watches"}
_RECOVERY_SECONDS = 10
_BIND = """
import http.client
connection = http.client.HTTPConnection("127.0.0.1:8888")
connection.request("POST", "/bind", '{"PodUID": "any", "Node": "n1"}')
print("sent", flush=True)
print(connection.getresponse().read())
"""


class Faults:
    def __init__(self, kube, load, seed, by_claim, lateness):
        """After a reboot, the agent is late by each of `lateness` in turn, in seconds."""
        self.failovers, self.comebacks = [], []
        self._by_claim, self._lateness = by_claim, itertools.cycle(lateness)
        self._kube, self._load = kube, load
        self._deployment, self._cluster = kube.deployment, kube.cluster
        self._chance = random.Random(seed)
        self._count = 0
        self._struck = []

    def strike(self, name):
        self._count += 1
        node, began = self._chance.choice(list(self._deployment.layout)), time.time()
        getattr(self, name)(node)
        self._deployment.ensure_running()
        self._struck.append((name, node, began, time.time() + _RECOVERY_SECONDS))

    def cause_of(self, rejection):
        """The fault that excuses it, or None. Nothing excuses the loss of a pod with a claim."""
        if self._by_claim:
            return None
        for name, node, began, recovered in reversed(self._struck):
            if rejection.by == "the agent":
                excuses = name in _WITHOUT_API
            else:
                on_its_node = name in _CUTTING_OFF and node == rejection.node
                excuses = on_its_node or name == "upgrade_chart"
            if excuses and began <= rejection.latest and rejection.earliest <= recovered:
                return name
        return None

    def kill_leader_process(self, _):
        self._time_failover(lambda leader: kill(leader.pid))

    def crash_leader_for_good(self, _):
        """Its kube-scheduler runs on, and must be made to give up the Lease."""
        self._time_failover(lambda leader: (leader.hold(), kill(leader.pid)))

    def kill_leader_pod(self, _):
        """Its kubelet is paused, so that only the other replica can take over."""
        leader = self._leader_with_standby()
        with paused(self._cluster.kubelet_pid(leader.node)):
            self._time_failover(lambda each: [kill(pid) for pid in self._pod_of(each)])
            assert self._deployment.leader().pod != leader.pod

    def pause_leader(self, _):
        """Past its Lease, with calls from its kube-scheduler on their way."""
        leader = self._leader_with_standby()
        extender, *beside = self._pod_of(leader)
        with paused(*beside):
            with paused(extender):
                wait_for(self._deployment.leader, "the other replica to lead")
                started = len(self._load.started)
                wait_for(lambda: len(self._load.started) > started + 3, "it to place pods")
                # As its kube-scheduler might have, just before the pause.
                asking = ["nsenter", f"--net=/proc/{extender}/ns/net", sys.executable, "-c", _BIND]
                late = subprocess.Popen(asking, stdout=subprocess.PIPE, text=True)
                assert late.stdout.readline() == "sent\n"
            assert "does not lead" in late.communicate()[0]
        # Either may lead from here on: a kube-scheduler that is told to end frees the Lease,
        # though it has passed to another meanwhile.
        (other,) = (each for each in self._deployment.scheduler.running() if each != leader)
        for _ in range(10):
            assert not all(map(self._deployment.leads, (leader, other, leader)))
            time.sleep(0.2)

    def kill_agent(self, node):
        self._deployment.agent(node).stop()
        time.sleep(self._chance.uniform(0, 2))

    def pause_agent(self, node):
        with paused(self._deployment.agent(node).pid()):
            time.sleep(self._chance.uniform(1, 4))

    def stall_agent(self, node):
        """While kubelet waits for its answer, and so admits nothing."""
        agent = self._deployment.agent(node).pid()
        with paused(agent):
            stuck = self._send_gpu_pod(node)
            time.sleep(1)
            plain = container(command=["echo", '{"cards": []}'])
            self._kube.create(manifest(f"plain{self._count}", plain, nodeName=node))
            assert self._kube.limits_seen(f"plain{self._count}") == []
            assert not is_alive(agent)
        for name in (stuck, f"plain{self._count}"):
            self._kube.delete(name)

    def kill_kubelet(self, node):
        killed = self._cluster.kubelet_pid(node)
        kill(killed)
        wait_for(lambda: self._cluster.kubelet_pid(node) != killed, "a new kubelet")
        time.sleep(2)

    def pause_kubelet(self, node):
        with paused(self._cluster.kubelet_pid(node)):
            self._load.force_delete(recreate=True)
            time.sleep(self._chance.uniform(1, 4))

    def kill_api_server(self, node):
        """Just as kubelet is to ask the agent about a pod."""
        with paused(self._cluster.kubelet_pid(node)):
            name = self._send_gpu_pod(node)
            time.sleep(0.5)
            self._cluster.daemon("kube-apiserver").stop()
        self._run_static_pod(node)
        self._start_api_server()
        self._kube.delete(name)

    def pause_api_server(self, _):
        with paused(self._cluster.daemon("kube-apiserver").worker()):
            time.sleep(self._chance.uniform(2, 12))

    def expire_watches(self, node):
        """A restarted API server has no history, so those who slept through it are told 410."""

        def expired():
            return sum(log.count("answered 410") for log in self._deployment.logs().values())

        before = expired()
        sleepers = [self._deployment.agent(node), self._deployment.scheduler]
        with paused(*(process.pid for each in sleepers for process in each.running())):
            server = self._cluster.daemon("kube-apiserver")
            kill(server.worker(), signal.SIGTERM)
            time.sleep(2)  # it ends the watches in good order, and would then wait for the sleepers
            server.stop()
            self._start_api_server()
        wait_for(lambda: expired() > before, "a watch to expire")

    def wipe_disk(self, node):
        self._deployment.agent(node).stop()
        wipe(self._cluster.folder / node / "lib/gpuslice")

    def reboot_node(self, node):
        if not self._by_claim:
            self._while_off(node, lambda: None)
            return
        anchor = wait_for(lambda: self._load.anchor_on(node), "the node's bare pod")
        agent = self._deployment.agent(node)
        self._load.forget_node(node)
        self._cluster.stop_node(node)
        wait_for(lambda: not self._load.anchor_on(node), "the load to notice")
        self._cluster.start_node(node)
        wait_for(agent.running, "the agent")
        if seconds := next(self._lateness):
            agent.stop()
            time.sleep(seconds)
            wait_for(lambda: release(self._cluster) or agent.running(), "the late agent")
        returned = time.monotonic()
        wait_for(lambda: self._load.anchor_on(node) == anchor, "the bare pod to run again")
        self.comebacks.append(time.monotonic() - returned)
        self._load.lost_nodes.discard(node)

    def remove_node(self, node):
        """Then it joins again."""

        def remove():
            self._kube.http.delete(f"{NODES}/{node}").raise_for_status()
            # The garbage collector would do this, after a minute.
            there = {"fieldSelector": f"spec.nodeName={node}", "gracePeriodSeconds": 0}
            for path in (PODS, "/api/v1/namespaces/gpuslice/pods"):
                self._kube.http.delete(path, params=there).raise_for_status()
            wait_for(lambda: self._kube.http.get(f"{LEASES}/{node}").is_error, "its Lease to go")

        self._while_off(node, remove)

    def force_delete(self, _):
        for _ in range(3):
            self._load.force_delete(recreate=False)

    def recreate(self, _):
        for _ in range(3):
            self._load.force_delete(recreate=True)

    def upgrade_chart(self, _):
        memory = f"resources.requests.memory={200 + self._count}Mi"
        ((_, *documented),) = (
            command
            for command in commands_in(CHECKOUT / "docs/installing.md", "helm")
            if command[1] == "upgrade"
        )
        arguments = (CHART if each == "deploy/chart" else each for each in documented)
        self._cluster.helm(*arguments, f"--set=scheduler.{memory},agent.{memory}")
        self._deployment.wait_for_rollout()
        wait_for(lambda: len(self._deployment.scheduler.running()) == 2, "the old replicas to go")

    def _while_off(self, node, action):
        self._load.forget_node(node)
        self._cluster.stop_node(node)
        action()
        self._cluster.start_node(node)
        self._deployment.ensure_running()
        time.sleep(1)
        self._load.lost_nodes.discard(node)

    def _leader_with_standby(self):
        """On another node, as they are unless one has been replaced while a node was away."""
        first, second = self._deployment.scheduler.running()
        if first.node == second.node:
            self._cluster.kubectl("-n=gpuslice", "delete", "pod", second.pod)
            self._deployment.wait_for_rollout()
        return wait_for(self._deployment.leader, "a leader")

    def _pod_of(self, replica):
        beside = (
            each.pid for each in self._deployment.kube_schedulers() if each.pod == replica.pod
        )
        return [replica.pid, *beside]

    def _time_failover(self, end):
        """Until a GPU pod that was made afterwards is bound. It is small enough to fit."""
        leader, name = wait_for(self._deployment.leader, "a leader"), f"after{self._count}"
        end(leader)
        began = time.monotonic()
        self._kube.create(manifest(name, container(memory=1, command=["sleep", "60"])))
        wait_for(lambda: "nodeName" in self._kube.pod(name)["spec"], "placement to resume")
        self.failovers.append(time.monotonic() - began)
        self._kube.delete(name, force=True)

    def _send_gpu_pod(self, node):
        name = f"sent{self._count}"
        self._kube.send(node, name, 600)
        return name

    def _run_static_pod(self, node):
        """The one kind of pod that can come while the API server is down."""
        seconds = str(90000 + self._count)
        pod = manifest("static", container(command=["sleep", seconds]))
        pod["metadata"]["namespace"], pod["spec"]["terminationGracePeriodSeconds"] = (
            "kube-system",
            0,
        )
        path = self._cluster.folder / node / "static/pod.json"
        path.with_name(".new").write_text(json.dumps(pod))
        path.with_name(".new").rename(path)
        command = f"sleep\0{seconds}\0".encode()
        wait_for(lambda: list(processes(self._cluster, command)), "the static pod", 60)
        path.unlink()

    def _start_api_server(self):
        self._cluster.start_api_server()
        self._cluster.wait_for_api_server()
