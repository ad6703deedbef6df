"""`gpuslice agent`: the parts, and the order they start in."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from gpuslice.agent import processes
from gpuslice.agent.admission import Admission
from gpuslice.agent.backstop import Backstop
from gpuslice.agent.guard import Guard
from gpuslice.agent.handover import Handovers
from gpuslice.agent.kubelet import Kubelet
from gpuslice.agent.meter import Meter
from gpuslice.agent.plugin import Plugin
from gpuslice.agent.publisher import Publisher
from gpuslice.agent.records import RecordStore
from gpuslice.agent.takeover import Takeover
from gpuslice.core.cards import DEFAULT_TENANTS, Card
from gpuslice.core.errors import InputError
from gpuslice.core.grants import Grants
from gpuslice.core.policies import Policy
from gpuslice.dialects.labels import node_labels
from gpuslice.files import stored
from gpuslice.hardware import nvml
from gpuslice.hardware.unmanaged import with_unmanaged
from gpuslice.kube.annotations import Inventory, read_inventory
from gpuslice.kube.api import NODES, PODS, Api, pods_on
from gpuslice.kube.objects import KubeNode, Pod
from gpuslice.kube.service import woken
from gpuslice.kube.watch import Watch

T = TypeVar("T")

log = logging.getLogger(__name__)

_SURVEY_SECONDS = 2.0
_LINGERING_POLL_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class Settings:
    node: str
    cdi_kind: str | None  # None hands cards over in NVIDIA_VISIBLE_DEVICES
    headroom_mib: int
    tenants: int
    state_dir: Path
    kubelet_dir: Path
    policy: Policy
    namespace: str
    burst: bool
    over_limit_grace_seconds: int
    evict_over_limit: bool
    node_labels: bool


async def serve(settings: Settings) -> None:
    with nvml.session():
        api = Api.connect()
        try:
            await _Agent(api, settings).run()
        finally:
            await api.close()


def survey_cards(guard: Guard, earlier: dict[str, Grants]) -> list[Card]:
    readings = nvml.read_cards()
    # Tenants may come and go during the reading, and none must pass for a stranger.
    grants = earlier | {each.uid: each.grants for each in list(guard.records.values())}
    # On the bare cards, or a whole card's booking would shrink by its own tenant's memory.
    guests = guard.guests.bookings(tuple(reading.card for reading in readings))
    grants |= {uid: booking.grants for uid, booking in guests.items()}
    return [with_unmanaged(reading, grants, processes.pod_of) for reading in readings]


class _Agent:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        self._changed = asyncio.Event()
        store = RecordStore(settings.state_dir)
        kubelet = Kubelet(settings.kubelet_dir)
        self._guard = Guard(settings.node, store, settings.policy, processes.pods_with_processes)
        self._handovers = Handovers(settings.state_dir, store, settings.cdi_kind, settings.burst)
        self._meter = Meter(store)
        grace = settings.over_limit_grace_seconds
        self._backstop = Backstop(api, self._guard, grace, settings.evict_over_limit)
        self._publisher = Publisher(api, self._guard, settings.node, settings.namespace)
        admission = Admission(api, self._guard, self._handovers, self._publisher, kubelet.list_pods)
        self._plugin = Plugin(kubelet, admission, self._publisher.set_serving)
        self._takeover = Takeover(
            api, self._guard.guests, lambda: self._publisher.node, kubelet.list_devices
        )

    async def run(self) -> None:
        pods, node = self._watches()
        async with asyncio.TaskGroup() as tasks:
            # 1. Learn what is here already. kubelet hears nothing from us until then.
            tasks.create_task(pods.run(self._api))
            tasks.create_task(node.run(self._api))
            await pods.listed.wait()
            await node.listed.wait()
            published = self._published_inventory()
            self._guard.recover(published.lingering)
            self._guard.guests.recover(published.located, published.held_resources)
            if self._settings.node_labels:
                self._publisher.labels = node_labels(published.cards)
            # 2. Read the cards. Only now can our tenants' memory be told from strangers'.
            await self._survey()
            self._handovers.install_limiter()
            self._guard.settle()
            log.info("node %s has %d cards", self._settings.node, len(self._guard.cards))
            # 3. Serve.
            tasks.create_task(self._keep_settled())
            tasks.create_task(self._keep_surveying())
            tasks.create_task(self._backstop.keep_measuring(self._meter))
            tasks.create_task(self._backstop.keep_acting())
            tasks.create_task(self._takeover.run(self._changed.set))
            tasks.create_task(self._publisher.run())
            tasks.create_task(self._plugin.run())

    def _watches(self) -> tuple[Watch[Pod], Watch[KubeNode]]:
        name, guard, publisher = self._settings.node, self._guard, self._publisher
        list_pods = self._then_settle(guard.list_pods)
        return Watch(
            path=PODS,
            shape=Pod,
            selector=pods_on(name),
            on_list=lambda pods, _: list_pods(pods),
            on_change=self._then_settle(guard.see_pod),
            on_delete=self._then_settle(guard.forget_pod),
        ), Watch(
            path=NODES,
            shape=KubeNode,
            selector={"fieldSelector": f"metadata.name={name}"},
            on_list=lambda nodes, _: publisher.see_node(nodes[0] if nodes else None),
            on_change=publisher.see_node,
            on_delete=lambda _: publisher.see_node(None),
        )

    def _then_settle(self, handler: Callable[[T], None]) -> Callable[[T], None]:
        def handle(item: T) -> None:
            handler(item)
            self._changed.set()

        return handle

    def _published_inventory(self) -> Inventory:
        node = self._publisher.node
        if node is None:
            raise InputError(f"the cluster has no node {self._settings.node}; see --node-name")
        try:
            inventory = read_inventory(node)
        except stored.NewerFormat:
            raise
        except stored.UnreadableRecord as error:
            log.warning("%s; it will be replaced", error)
            inventory = None
        return inventory or Inventory(cards=())

    async def _keep_settled(self) -> NoReturn:
        while True:
            lingering = self._guard.lingering()
            await woken(self._changed, _LINGERING_POLL_SECONDS if lingering else _SURVEY_SECONDS)
            try:
                self._guard.settle()
            except OSError as error:
                log.warning("cannot record a grant, so it is not given: %s", error)
            self._publisher.wake()

    async def _keep_surveying(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SURVEY_SECONDS)
            await self._survey()

    async def _survey(self) -> None:
        # In a thread, because NVML can hang for seconds and Allocate must not.
        before = {uid: record.grants for uid, record in self._guard.records.items()}
        found = await asyncio.to_thread(survey_cards, self._guard, before)
        cards = tuple(map(self._as_configured, found))
        if cards != self._guard.cards:
            self._guard.cards = cards
            self._plugin.advertise(cards)
            self._changed.set()

    def _as_configured(self, card: Card) -> Card:
        held_by_compute_mode = card.max_tenants < DEFAULT_TENANTS
        tenants = card.max_tenants if held_by_compute_mode else self._settings.tenants
        return replace(card, headroom_mib=self._settings.headroom_mib, max_tenants=tenants)
