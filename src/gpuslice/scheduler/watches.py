"""The scheduler's parts, kept up to date by its watches, and the loop that wakes waiting pods."""

import asyncio
import gc
import logging
import time
from collections.abc import Sequence, Set
from datetime import UTC, datetime

from gpuslice.cluster.holdings import takes_slots
from gpuslice.cluster.liveness import Liveness
from gpuslice.core.placer import Placer
from gpuslice.core.placing.policies import Policy
from gpuslice.kube.annotations import AGENT_LEASE_LABEL
from gpuslice.kube.api import NODES, PODS, QUOTAS, Api, leases_path
from gpuslice.kube.objects import KubeNode, Lease, Pod, ResourceQuota
from gpuslice.kube.service import woken
from gpuslice.kube.watch import PagedWatch, Watch
from gpuslice.scheduler.binder import Binder
from gpuslice.scheduler.chooser import Chooser
from gpuslice.scheduler.evictions import Evictions
from gpuslice.scheduler.frontends.extender import Extender
from gpuslice.scheduler.frontends.nomination_writer import NominationWriter
from gpuslice.scheduler.frontends.nominator import Nominator
from gpuslice.scheduler.numa_handshake import Steerer
from gpuslice.scheduler.replica.heap import keep_tidy
from gpuslice.scheduler.replica.leadership import Leadership
from gpuslice.scheduler.replica.relearning import Sample
from gpuslice.scheduler.reservations import Reservations

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_GATHER_SECONDS = 0.02
# A Lease that is given up passes on at once, while Bindings may still be on their way.
_SETTLE_SECONDS = 1.0
_CATCH_UP_SECONDS = 15.0
_NUDGES_AT_ONCE = 16
_TURNED_AWAY = ("UnexpectedAdmissionError", "TopologyAffinityError")


class Scheduler:
    def __init__(
        self, api: Api, name: str, policy: Policy, namespace: str, host: str | None = None
    ) -> None:
        """Given its kube-scheduler's `host` name, it is a replica, and leads when that one does."""
        self._ready = asyncio.Event()
        self.leadership = None if host is None else Leadership(host, self._catch_up)
        self.evictions = Evictions(api, self.leads)
        self._api = api
        self._name = name
        self._roomier: set[str] = set()
        self._room_appeared = asyncio.Event()
        self._sample: Sample | None = Sample()
        self._binder = writes = Binder(api, namespace, self.leadership)
        self.reservations = reservations = Reservations(time.monotonic, self._note_room)
        self._liveness = heartbeats = Liveness(time.monotonic, self._note_room)
        self._placer = Placer(reservations.ledger, policy)
        self._steerer = Steerer(writes.steer)
        chooser = Chooser(reservations, self._placer, heartbeats.live)
        has_work = asyncio.Event()
        self._nominator = Nominator(reservations, chooser, has_work.set)
        self.nominations = NominationWriter(api, self._nominator, has_work, self.leads)
        self.extender = Extender(reservations, chooser, self._nominator, writes.bind, self._steerer)
        self._watches = (
            PagedWatch(
                path=NODES,
                shape=KubeNode,
                key=lambda node: node.metadata.name,
                on_page=self._see_nodes,
                on_listed=self._keep_only_nodes,
                on_change=lambda node: self._see_nodes([node]),
                on_delete=lambda node: self._forget_node(node.metadata.name),
            ),
            PagedWatch(
                path=PODS,
                shape=Pod,
                key=lambda pod: pod.metadata.uid,
                on_page=self._see_listed_pods,
                on_listed=self._keep_only_pods,
                on_change=self._see_pod,
                on_delete=self._forget_pod,
            ),
            Watch(
                path=leases_path(namespace),
                shape=Lease,
                selector={"labelSelector": AGENT_LEASE_LABEL},
                on_list=self._list_leases,
                on_change=self._see_lease,
                on_delete=heartbeats.forget,
            ),
            Watch(
                path=QUOTAS,
                shape=ResourceQuota,
                on_list=self._list_quotas,
                on_change=self._see_quota,
                on_delete=self._forget_quota,
            ),
        )

    def is_ready(self) -> bool:
        return self._ready.is_set()

    def leads(self) -> bool:
        return self.is_ready() and (self.leadership is None or self.leadership.leads())

    async def before_filter(self) -> None:
        if self.leadership is not None and not self.leadership.leads():
            await self.leadership.wait(_CATCH_UP_SECONDS)
        await self.nominations.pace()

    async def _catch_up(self) -> None:
        await self._ready.wait()
        await asyncio.sleep(_SETTLE_SECONDS)
        await asyncio.gather(*(watch.list_again() for watch in self._watches))

    def live_agents(self) -> Set[str]:
        return self._liveness.live()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for watch in self._watches:
                tasks.create_task(watch.run(self._api))
            tasks.create_task(keep_tidy(self._api))
            for watch in self._watches:
                await watch.listed.wait()
            if self._sample is not None:
                self._sample.teach(self._placer)
                self._sample = None
            self._placer.catch_up()
            # Each full collection would otherwise pause for the whole ledger, which has no cycles.
            gc.freeze()
            self._ready.set()
            log.info(
                "ready, with %d nodes that have cards", len(self.reservations.cluster.kubelets)
            )
            tasks.create_task(self.nominations.run())
            while True:
                await woken(self._room_appeared, _TICK_SECONDS)
                self.reservations.expire()
                self._nominator.expire()
                self._placer.catch_up()  # so that changes do not pile up for one filter call
                if self.leads():
                    await self._wake_waiters()
                else:
                    self._placer.study()
                await asyncio.sleep(_GATHER_SECONDS)  # one round then serves many events

    def _see_nodes(self, nodes: Sequence[KubeNode]) -> None:
        for node in nodes:
            self.reservations.see_node(node)
            self._liveness.see_node(node)
            if kubelet := self.reservations.cluster.kubelets.get(node.metadata.name):
                self._nominator.eligibility.see_node(node, kubelet)

    def _keep_only_nodes(self, names: Set[str], _: float) -> None:
        for name in self.reservations.cluster.nodes.keys() - names:
            self._forget_node(name)

    def _forget_node(self, name: str) -> None:
        self.reservations.forget_node(name)
        self._liveness.forget_node(name)
        self._nominator.eligibility.forget_node(name)

    def _list_leases(self, leases: list[Lease], _: float) -> None:
        self._liveness.list_leases(leases, datetime.now(UTC))
        for lease in leases:
            self._steerer.see(lease)

    def _see_lease(self, lease: Lease) -> None:
        self._liveness.see(lease)
        self._steerer.see(lease)

    def _list_quotas(self, quotas: list[ResourceQuota], _: float) -> None:
        self.reservations.ease(self.reservations.cluster.quotas.namespaces())
        self.reservations.cluster.quotas.replace_all(quotas)

    def _see_quota(self, quota: ResourceQuota) -> None:
        if self.reservations.cluster.quotas.see(quota):
            self.reservations.ease([quota.namespace])

    def _forget_quota(self, quota: ResourceQuota) -> None:
        if self.reservations.cluster.quotas.forget(quota):
            self.reservations.ease([quota.namespace])

    def _see_listed_pods(self, pods: Sequence[Pod]) -> None:
        self.reservations.see_listed(pods)
        if self._sample is not None:
            self._sample.offer(pods)
        for pod in pods:
            self.evictions.see(pod)
            if self._is_ours_to_bind(pod):
                self.extender.see_listed_unbound(pod)
            elif pod.spec.node_name or pod.finished:
                self.extender.forget_pod(pod.metadata.uid)

    def _keep_only_pods(self, uids: Set[str], asked_at: float) -> None:
        self.reservations.end_list(uids, asked_at)
        self.extender.end_list(uids, asked_at)
        self.evictions.keep_only(uids)
        self._roomier.update(self.reservations.cluster.kubelets)

    def _see_pod(self, pod: Pod) -> None:
        turned_away = pod.status.reason in _TURNED_AWAY and takes_slots(pod)
        if turned_away and self.reservations.cluster.is_bound(pod.metadata.uid):
            self._liveness.doubt(pod.spec.node_name)
        self.reservations.see_pod(pod)
        self.evictions.see(pod)
        if self._is_ours_to_bind(pod):
            self.extender.see_unbound(pod, standing_by=self.is_ready() and not self.leads())
        elif pod.spec.node_name or pod.finished:
            self.extender.forget_pod(pod.metadata.uid)

    def _forget_pod(self, pod: Pod) -> None:
        self.reservations.forget_pod(pod)
        self.evictions.forget(pod.metadata.uid)
        self.extender.forget_pod(pod.metadata.uid)

    def _is_ours_to_bind(self, pod: Pod) -> bool:
        return pod.spec.scheduler_name == self._name and not (pod.spec.node_name or pod.finished)

    def _note_room(self, node: str) -> None:
        self._roomier.add(node)
        self._room_appeared.set()

    async def _wake_waiters(self) -> None:
        """Wakes the waiting pods that now fit, since kube-scheduler cannot see cards come free."""
        nodes, self._roomier = self._roomier, set()
        eased = self.reservations.take_eased()
        pods = self.extender.take_waiters_that_fit(nodes, eased) if nodes or eased else []
        for start in range(0, len(pods), _NUDGES_AT_ONCE):
            some = pods[start : start + _NUDGES_AT_ONCE]
            sent = await asyncio.gather(*map(self._binder.nudge, some))
            for pod, done in zip(some, sent, strict=True):
                if not done:
                    self.extender.keep_waiting(pod)
                    self._roomier |= nodes
                    self.reservations.ease(eased)
