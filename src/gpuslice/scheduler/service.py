"""`gpuslice scheduler`: the watches, the two servers, and waking the pods that wait."""

import asyncio
import logging
import ssl
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from aiohttp import web

from gpuslice.core.errors import InputError
from gpuslice.core.policies import Policy
from gpuslice.dialects.holdings import takes_slots
from gpuslice.dialects.switches import Switches
from gpuslice.files import stored
from gpuslice.kube.annotations import AGENT_LEASE_LABEL, ASSIGNMENT, RETRY, STEER, Assignment, Steer
from gpuslice.kube.api import NODES, PODS, QUOTAS, Api, ApiError, leases_path, pod_path
from gpuslice.kube.objects import KubeNode, Lease, Pod, ResourceQuota
from gpuslice.kube.service import woken
from gpuslice.kube.watch import Watch
from gpuslice.scheduler.admission import Rules
from gpuslice.scheduler.books import Books
from gpuslice.scheduler.extender import Extender
from gpuslice.scheduler.heartbeats import Heartbeats
from gpuslice.scheduler.routes import extender_app, webhook_app
from gpuslice.scheduler.steering import Steerer

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_NUDGES_AT_ONCE = 16
_TURNED_AWAY = ("UnexpectedAdmissionError", "TopologyAffinityError")


@dataclass(frozen=True, kw_only=True)
class Settings:
    tls_cert: Path
    tls_key: Path
    webhook_address: tuple[str, int]
    extender_address: tuple[str, int]
    scheduler_name: str
    policy: Policy
    namespace: str
    switches: Switches


async def serve(settings: Settings) -> None:
    tls = _tls_context(settings.tls_cert, settings.tls_key)
    async with AsyncExitStack() as cleanup:
        api = Api.connect()
        cleanup.push_async_callback(api.close)
        scheduler = _Scheduler(api, settings)
        servers = (
            (webhook_app(scheduler.rules), settings.webhook_address, tls),
            (extender_app(scheduler.extender, scheduler.is_ready), settings.extender_address, None),
        )
        for app, (host, port), context in servers:
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=5)
            await runner.setup()
            cleanup.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, host, port, ssl_context=context).start()
        await scheduler.run()


def _tls_context(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise InputError(
            f"{certificate} and {key} are not a readable PEM certificate and key: {error.strerror}"
        ) from error
    return context


class _Scheduler:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._scheduler_name = settings.scheduler_name
        self._roomier: set[str] = set()
        self._room_appeared = asyncio.Event()
        self._books = books = Books(time.monotonic, self._note_room)
        self._heartbeats = heartbeats = Heartbeats(time.monotonic, self._note_room)
        self._leases = leases_path(settings.namespace)
        self._steerer = Steerer(self._send_steer)
        self.extender = Extender(
            books, heartbeats.is_live, settings.policy, self._send_binding, self._steerer
        )
        self.rules = Rules(settings.scheduler_name, settings.switches, books.quotas, self.is_ready)
        self._watches = (
            Watch(
                path=NODES,
                shape=KubeNode,
                on_list=self._list_nodes,
                on_change=self._see_node,
                on_delete=lambda node: books.forget_node(node.metadata.name),
            ),
            Watch(
                path=PODS,
                shape=Pod,
                on_list=self._list_pods,
                on_change=self._see_pod,
                on_delete=self._forget_pod,
            ),
            Watch(
                path=self._leases,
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
        return all(watch.listed.is_set() for watch in self._watches)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for watch in self._watches:
                tasks.create_task(watch.run(self._api))
            for watch in self._watches:
                await watch.listed.wait()
            log.info("ready, with %d nodes that have cards", len(self._books.ledger.states()))
            while True:
                await woken(self._room_appeared, _TICK_SECONDS)
                self._books.expire()
                await self._wake_waiters()

    def _list_nodes(self, nodes: list[KubeNode], _: float) -> None:
        self._books.keep_only_nodes({node.metadata.name for node in nodes})
        for node in nodes:
            self._see_node(node)

    def _see_node(self, node: KubeNode) -> None:
        self._books.see_node(node)
        self._heartbeats.see_node(node)

    def _list_leases(self, leases: list[Lease], _: float) -> None:
        self._heartbeats.list_leases(leases)
        for lease in leases:
            self._steerer.see(lease)

    def _see_lease(self, lease: Lease) -> None:
        self._heartbeats.see(lease)
        self._steerer.see(lease)

    def _list_quotas(self, quotas: list[ResourceQuota], _: float) -> None:
        self._books.ease(self._books.quotas.namespaces())
        self._books.quotas.replace_all(quotas)

    def _see_quota(self, quota: ResourceQuota) -> None:
        if self._books.quotas.see(quota):
            self._books.ease([quota.namespace])

    def _forget_quota(self, quota: ResourceQuota) -> None:
        if self._books.quotas.forget(quota):
            self._books.ease([quota.namespace])

    def _list_pods(self, pods: list[Pod], asked_at: float) -> None:
        self._books.list_pods(pods, asked_at)
        self.extender.list_pods(pods, self._scheduler_name, asked_at)
        self._roomier.update(node.name for node in self._books.ledger.states())

    def _see_pod(self, pod: Pod) -> None:
        turned_away = pod.status.reason in _TURNED_AWAY and takes_slots(pod)
        if turned_away and self._books.is_bound(pod.metadata.uid):
            self._heartbeats.doubt(pod.spec.node_name)
        self._books.see_pod(pod)
        if pod.spec.node_name:
            self.extender.forget_pod(pod)

    def _forget_pod(self, pod: Pod) -> None:
        self._books.forget_pod(pod)
        self.extender.forget_pod(pod)

    def _note_room(self, node: str) -> None:
        self._roomier.add(node)
        self._room_appeared.set()

    async def _wake_waiters(self) -> None:
        """kube-scheduler cannot see cards come free, but it retries a pod that has changed."""
        nodes, self._roomier = self._roomier, set()
        eased = self._books.take_eased()
        pods = self.extender.take_waiters_that_fit(nodes, eased) if nodes or eased else []
        for start in range(0, len(pods), _NUDGES_AT_ONCE):
            sent = await asyncio.gather(*map(self._nudge, pods[start : start + _NUDGES_AT_ONCE]))
            if not all(sent):
                self._roomier |= nodes
                self._books.ease(eased)

    async def _nudge(self, pod: Pod) -> bool:
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        try:
            await self._api.annotate(
                pod_path(pod.namespace, pod.name), pod.metadata.uid, {RETRY: now}
            )
        except ApiError as error:
            if error.status not in (404, 409):
                log.warning("cannot wake pod %s: %s", pod.full_name, error)
            if not error.refused or error.status == 429:
                self.extender.keep_waiting(pod)
                return False
        return True

    async def _send_steer(self, node: str, steer: Steer) -> None:
        annotations = {STEER: stored.encode(steer)}
        await self._api.patch(f"{self._leases}/{node}", {"metadata": {"annotations": annotations}})

    async def _send_binding(self, pod: Pod, node: str, assignment: Assignment | None) -> None:
        """The API server sets the node and the annotations in one write."""
        metadata = {
            "name": pod.name,
            "uid": pod.metadata.uid,
            "annotations": {ASSIGNMENT: stored.encode(assignment)} if assignment else {},
        }
        binding = {"metadata": metadata, "target": {"kind": "Node", "name": node}}
        await self._api.create(f"{pod_path(pod.namespace, pod.name)}/binding", binding)
