"""Keeping the agent's picture of its cards fresh: what NVML reads, and what the operator marks."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from msgspec.structs import replace

from gpuslice.agent import processes
from gpuslice.agent.cards.dynamic_mig import DynamicMig
from gpuslice.agent.cards.health import Check, Health
from gpuslice.agent.grants.guard import Guard
from gpuslice.agent.grants.records import Record
from gpuslice.agent.grants.tenants import records_by_pod
from gpuslice.core.model.cards import DEFAULT_TENANTS, Card
from gpuslice.core.model.grants import by_card
from gpuslice.core.model.mig import Profile
from gpuslice.core.model.sizes import size_of, sized
from gpuslice.hardware.driver import nvml
from gpuslice.hardware.driver.xids import Xids
from gpuslice.hardware.unmanaged import with_unmanaged
from gpuslice.kube import card_lists
from gpuslice.kube.annotations import CORDONED_CARDS, DYNAMIC_MIG
from gpuslice.kube.api import Api
from gpuslice.kube.events import Event, post_on_node
from gpuslice.kube.objects import KubeNode
from gpuslice.kube.service import woken

log = logging.getLogger(__name__)

BAD_MARK = "GpuMarkIgnored"
SURVEY_SECONDS = 2.0
_MOST_UNPOSTED = 100


@dataclass(frozen=True, kw_only=True)
class CardSettings:
    headroom_mib: int = 0
    tenants: int = DEFAULT_TENANTS
    dynamic_mig: str = ""  # unless the node's annotation says otherwise
    gives_mig: bool = True
    recovery_seconds: int = 0
    patience_seconds: float = 30  # with NVML


def without_tenants(
    readings: Sequence[nvml.Reading], guard: Guard, earlier: Mapping[str, Record]
) -> list[Card]:
    """The cards, with only what strangers hold counted as unmanaged."""
    # Tenants may come and go during the reading, and none must pass for a stranger.
    records = {**earlier, **guard.records}
    grants = {
        uid: tuple(grant for grant in record.grants if not (grant.mig and record.waiting))
        for uid, record in records.items()
    }
    for uid, record in earlier.items():
        if record.resized and grants[uid]:  # nor one whose cut has been freed since
            grants[uid] = sized(grants[uid], size_of(grants[uid]) | size_of(record.grants))
    # On the bare cards, or a whole card's booking would shrink by its own tenant's memory.
    foreign_pods = guard.foreign_pods.bookings(tuple(reading.card for reading in readings))
    grants |= {uid: booking.grants for uid, booking in foreign_pods.items()}
    tenants = {uid: [uid] for uid in foreign_pods} | records_by_pod(records)

    def tenant_on(card: Card, pid: int) -> str | None:
        own = tenants.get(processes.card_user(pid).pod(tenants) or "", [])
        return max(own, key=lambda uid: card.uuid in by_card(grants[uid]), default=None)

    return [with_unmanaged(each, grants, partial(tenant_on, each.card)) for each in readings]


@dataclass
class CardInventory:
    guard: Guard
    mig: DynamicMig
    settings: CardSettings
    on_change: Callable[[], None]
    on_readings: Callable[[Sequence[nvml.Reading]], None] = lambda _: None

    def __post_init__(self) -> None:
        self.health = Health(self.settings.recovery_seconds)
        self._xids = Xids()
        self._checking: asyncio.Future[Check] | None = None
        self._found: list[Card] = []
        self._profiles: dict[str, tuple[Profile, ...]] = {}
        self._annotations: Mapping[str, str] = {}
        self._complaints: set[str] = set()
        self._unposted: list[Event] = []
        self._has_news = asyncio.Event()

    def see_node(self, node: KubeNode) -> None:
        self._annotations = node.metadata.annotations
        self._configure()

    async def keep_surveying(self) -> NoReturn:
        while True:
            await asyncio.sleep(SURVEY_SECONDS)
            await self.survey()

    async def keep_posting(self, api: Api) -> NoReturn:
        while True:
            await woken(self._has_news, SURVEY_SECONDS)
            while self._unposted and await post_on_node(api, self.guard.node, self._unposted[0]):
                del self._unposted[0]

    async def survey(self, sweep: bool = True) -> None:
        """Reads the cards and their health. A hung check is awaited again, and no other begun."""
        if self._checking is None:
            work = partial(self._check, dict(self.guard.records), sweep)
            self._checking = self.mig.in_turn(work)
        await asyncio.wait([self._checking], timeout=self.settings.patience_seconds)
        if not self._checking.done():
            check = Check(cause="NVML does not answer")
        else:
            checked, self._checking = self._checking, None
            try:
                check = checked.result()
            except Exception as error:  # whatever it is, kubelet must go on getting its answers
                log.exception("cannot read the cards")
                check = Check(cause=f"the agent cannot check it ({error!r})")
        self.on_readings(check.readings)
        self._found = self.health.review(check, time.monotonic())
        while self.health.news:
            self._tell(self.health.news.pop(0))
        self._configure()

    def _check(self, earlier: Mapping[str, Record], sweep: bool) -> Check:
        """Reads the cards from NVML. Not for the event loop: NVML can hang, Allocate must not."""
        if sweep:
            self.mig.sweep(earlier)
        survey = nvml.survey()
        readings = survey.readings
        self._profiles = self._profiles | {each.card.uuid: each.profiles for each in readings}
        return Check(
            cards=[
                self.mig.marked(card) for card in without_tenants(readings, self.guard, earlier)
            ],
            failures=survey.failures,
            xids=self._xids.take(each.card.uuid for each in readings),
            needing_reset=[each.card.uuid for each in readings if each.needs_reset],
            readings=readings,
        )

    def _configure(self) -> None:
        complaints: set[str] = set()
        cordoned = self._marked(CORDONED_CARDS, "", complaints)
        dynamic = self._marked(DYNAMIC_MIG, self.settings.dynamic_mig, complaints)
        for complaint in sorted(complaints - self._complaints):
            self._tell(Event(BAD_MARK, complaint))
        self._complaints = complaints
        cards = tuple(
            self._configured(card, card.uuid in cordoned, card.uuid in dynamic)
            for card in self._found
        )
        if cards != self.guard.cards:
            self.guard.cards = cards
            self.on_change()

    def _marked(self, key: str, default: str, complaints: set[str]) -> set[str]:
        uuids = set()
        source = key if key in self._annotations else "--dynamic-mig"
        for entry in card_lists.entries(self._annotations.get(key, default)) if self._found else ():
            named = card_lists.cards_named(entry, self._found)
            uuids |= {card.uuid for card in named}
            if not named:
                complaints.add(f"{source} has {entry[:50]!r}, which is not a card's index or UUID")
            elif key == DYNAMIC_MIG and not any(map(self._profiles_of, named)):
                complaints.add(
                    f"{source} has {entry!r}, where no MIG instance can be made; turn MIG mode on "
                    "while the agent is stopped, and run the agent privileged"
                )
        return uuids

    def _profiles_of(self, card: Card) -> tuple[Profile, ...]:
        return self._profiles.get(card.uuid, card.profiles)

    def _configured(self, card: Card, cordoned: bool, dynamic: bool) -> Card:
        profiles = self._profiles_of(card) if dynamic else ()
        held_by_compute_mode = card.max_tenants < DEFAULT_TENANTS
        tenants = card.max_tenants if held_by_compute_mode else self.settings.tenants
        return replace(
            card,
            headroom_mib=self.settings.headroom_mib,
            max_tenants=0 if card.mig and not self.settings.gives_mig else tenants,
            cordoned=cordoned,
            profiles=profiles,
            # Those that we made for pods are in their grants.
            instances=tuple(e for e in card.instances if e.devices or e.unusable or not profiles),
        )

    def _tell(self, event: Event) -> None:
        log.log(logging.INFO if event.type == "Normal" else logging.WARNING, "%s", event.message)
        if len(self._unposted) < _MOST_UNPOSTED:
            self._unposted.append(event)
            self._has_news.set()
