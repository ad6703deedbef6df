"""Measuring each container from the host: NVML's processes, to their cgroups, to containers.

Each container is told its own figures, for drivers that do not show them inside.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from gpuslice.agent import processes
from gpuslice.agent.grants.records import Record, RecordStore
from gpuslice.agent.grants.tenants import records_by_pod
from gpuslice.agent.usage.wakeups import Wakeups
from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grant
from gpuslice.core.model.units import MIB
from gpuslice.core.model.usage import Sample
from gpuslice.files.warnings import warn_once
from gpuslice.hardware.driver import activity
from gpuslice.hardware.driver.activity import CardActivity
from gpuslice.limiter import readings
from gpuslice.limiter.usage import Source, Told, cuda_processes, read_usage
from gpuslice.limiter.work import signs_of_work

_FIRST_DRIVER_WITH_ALL_INSIDE = 570
_LEAST_SECONDS = 0.02
# While a limiter needs us to tell how much of a card's time it has had.
_BUSY_SECONDS = 0.25
# A limiter whose wake-up is not heard waits up to 1.5 s for a reading.
_CALM_SECONDS = 1.0
# On newer drivers no limiter waits, and only a pod's start or a process's end hastens a round.
_ROUND_SECONDS = 2.0
_LOOKS_PER_ROUND = 4
# A reading is good for 5 s, which leaves no time to put a slow round off.
_QUICK_ROUND_SECONDS = 0.2

_Container = tuple[str, str]  # a pod's UID, and the container's name


class Tenant(Struct, frozen=True):
    record: Record
    names: Mapping[str, str]  # by container ID, as far as the pod's status has told them

    def container(self, container_id: str | None, pid: int) -> str | None:
        """The name of a process's container, found even while the pod's status lags its start."""
        if container_id and (name := self.names.get(container_id)):
            return name
        granted = self.record.containers()
        name = granted[0] if len(granted) == 1 else processes.limited_as(pid, self.record.uid)
        return name if name in granted else None

    def serves(self, process: processes.Membership) -> bool:
        """Whether its container has grants here, since a pod with several claims is in several."""
        return self.names.get(process.container_id or "") in self.record.containers()

    def has_started(self, container: str) -> bool:
        return any(known and name == container for known, name in self.names.items())


class Usage(Struct, frozen=True, kw_only=True):
    pod: str  # its UID
    container: str
    card: Card
    used_bytes: int  # with the managed memory that its limiter reports
    listed_bytes: int  # by NVML alone
    limit_bytes: int | None  # 0 on a card that the container was not given
    source: Source | None
    sample: Sample | None = None  # what is reported of it, once it has started
    unlimited: tuple[str, ...] = ()  # its processes on the card that the limiter does not hold


class Measurement(Struct, frozen=True):
    usages: list[Usage] = []
    # The bytes that NVML lists, by card and pod. None stands for all that is in no known pod.
    listed: Mapping[str, Mapping[str | None, int]] = {}


class Meter:
    def __init__(self, store: RecordStore, pod_starts: Callable[[], bool] = lambda: False) -> None:
        self._store = store
        self._pod_starts = pod_starts
        self.driver = activity.driver_major()
        self._cards: dict[str, CardActivity] = {}
        self._wakeups = Wakeups() if self.driver < _FIRST_DRIVER_WITH_ALL_INSIDE else None
        self._pause = _CALM_SECONDS
        self._took = 0.0
        self._shown: list[str] = []  # the cards of the last round
        self._pids: set[int] = set()  # and the tenants' processes on them

    async def until_due(self, on_unchanged: Callable[[], None] = lambda: None) -> None:
        """Waits for the next round: briefly if a limiter asks, but we rest 3/4 of the time."""
        if self._wakeups is None:
            for _ in range(_LOOKS_PER_ROUND):
                await asyncio.sleep(_ROUND_SECONDS / _LOOKS_PER_ROUND)
                if self._took < _QUICK_ROUND_SECONDS / 2 and self._starts_or_ends():
                    break
            return
        await asyncio.sleep(min(max(3 * self._took, _LEAST_SECONDS), 2))
        pause = _BUSY_SECONDS if self._pod_starts() else self._pause
        if await self._wakeups.wait(pause) or pause < _CALM_SECONDS:
            return
        # A look at the cards costs far less than a round.
        if self._took < _QUICK_ROUND_SECONDS and not await asyncio.to_thread(self._has_news):
            on_unchanged()
            await self._wakeups.wait(_CALM_SECONDS)

    def measure(
        self,
        tenants: Mapping[str, Tenant],
        cards: Sequence[Card],
        foreign_pods: Set[str] = frozenset(),
    ) -> Measurement:
        """Measures each container and tells its limiter. Not for the event loop: NVML can hang."""
        start = time.monotonic()
        granted = [
            (uid, name) for uid, each in tenants.items() for name in each.record.containers()
        ]
        if self._wakeups is not None:
            # A folder does not hear of a file that is mounted in it.
            files = filter(Path.exists, (self._store.files(*each).usage for each in granted))
            folders = [self._store.folder, *map(self._store.folder_of, tenants)]
            self._wakeups.listen_to([*folders, *files])
        rounds = {}
        for container in granted:
            try:
                rounds[container] = readings.begin_round(self._store.files(*container).readings)
            except OSError:
                continue  # it has not started
            except InputError as error:
                warn_once(str(error))
        shown = {card.uuid: card for card in cards if tenants and self._refresh(card)}
        self._shown = list(shown)
        pids: dict[_Container, dict[str, set[int]]] = {each: defaultdict(set) for each in granted}
        listed: dict[str, Counter[str | None]] = {uuid: Counter() for uuid in shown}
        by_pod = records_by_pod({uid: each.record for uid, each in tenants.items()})
        known = by_pod.keys() | foreign_pods
        for uuid in shown:
            for pid, size in self._cards[uuid].bytes.items():
                found = processes.membership(processes.card_user(pid).cgroups, known)
                if found is None or found.pod not in by_pod:
                    listed[uuid][found.pod if found else None] += size
                    continue
                uid = max(by_pod[found.pod], key=lambda uid: tenants[uid].serves(found))
                listed[uuid][uid] += size
                if name := tenants[uid].container(found.container_id, pid):
                    pids.setdefault((uid, name), defaultdict(set))[uuid].add(pid)
        self._pids = {pid for each in pids.values() for own in each.values() for pid in own}
        usages: list[Usage] = []
        for container, on_cards in pids.items():
            record = tenants[container[0]].record
            usages += self._usages(tenants[container[0]], container[1], on_cards, shown)
            if container in rounds:
                self._tell(record, container[1], rounds[container], on_cards, shown)
        capped = {g.uuid for each in tenants.values() for g in each.record.grants if g.compute}
        busy = any(self._cards[uuid].percent_besides(set()) for uuid in capped & shown.keys())
        self._pause = _BUSY_SECONDS if busy else _CALM_SECONDS
        self._took = time.monotonic() - start
        return Measurement(usages, listed)

    def _starts_or_ends(self) -> bool:
        """Two seconds at either end would be much of a short pod's card-time."""
        return self._pod_starts() or not all(map(processes.exists, self._pids))

    def _has_news(self) -> bool:
        """Whether a card's figures have changed. With no card to look at, it assumes so."""
        return not self._shown or any(self._cards[uuid].has_changed() for uuid in self._shown)

    def _refresh(self, card: Card) -> bool:
        try:
            self._cards.setdefault(card.uuid, CardActivity(card.uuid)).refresh()
        except InputError as error:
            warn_once(str(error))
            return False
        return True

    def _usages(
        self, tenant: Tenant, name: str, pids: Mapping[str, set[int]], shown: Mapping[str, Card]
    ) -> Iterator[Usage]:
        uid, grants = tenant.record.uid, tenant.record.grants_of(name)
        usage_file = self._store.files(uid, name).usage
        told = read_usage(usage_file, grants) if grants else {}
        limits = {grant.uuid: _limit_bytes(grant) for grant in grants}
        for uuid, card in shown.items():
            if uuid not in limits and uuid not in pids:
                continue
            own, said = pids.get(uuid, set()), told.get(uuid) or Told()
            listed = sum(self._cards[uuid].bytes[pid] for pid in own)
            used = listed + said.managed_bytes
            # Without the host's pids, or the right to look into MIG instances, a card seems idle.
            hidden = not own and (said.holds_memory or card.mig)
            unlimited = () if card.mig else _unlimited(own, usage_file)
            signs = None
            if not (hidden or card.mig or unlimited):
                signs = signs_of_work(said, self._cards[uuid], own, used, tuple(tenant.names))
            sample = Sample(
                uid=uid,
                container=name,
                card=uuid,
                used_bytes=None if hidden else used,
                compute=None if hidden else self._cards[uuid].percent_of(own),
                peak_bytes=said.peak_bytes,
                refusals=None if card.mig else said.refusals,
                signs=signs,
            )
            yield Usage(
                pod=uid,
                container=name,
                card=card,
                used_bytes=used,
                listed_bytes=listed,
                limit_bytes=limits.get(uuid, 0),
                source=said.source,
                sample=sample if own or said.peak_bytes or tenant.has_started(name) else None,
                unlimited=unlimited,
            )

    def _tell(
        self,
        record: Record,
        name: str,
        round_number: int,
        pids: Mapping[str, set[int]],
        shown: Mapping[str, Card],
    ) -> None:
        found, others = [], []
        for position, grant in enumerate(record.grants_of(name)):
            if grant.uuid not in shown:
                others.append(100)
                continue
            card, own = self._cards[grant.uuid], pids.get(grant.uuid, set())
            others.append(card.percent_besides(own))
            whole_card = (readings.EVERY_PROCESS, card.rivals_of(own), card.all_busy_nanoseconds)
            found.append(readings.ProcessReading(position, *whole_card))
            for pid in own:
                inside, busy = processes.card_user(pid).inner_pid, card.busy_nanoseconds[pid]
                found.append(readings.ProcessReading(position, inside, card.bytes[pid], busy))
        with suppress(OSError):  # the pod has just gone
            path = self._store.files(record.uid, name).readings
            readings.finish_round(path, round_number, found, others)


def _unlimited(pids: Set[int], usage_file: Path) -> tuple[str, ...]:
    """Describes those of `pids` without the limiter, which takes a slot before any memory."""
    without_slot = sorted(pids - cuda_processes(usage_file)) if pids else []
    return tuple(
        processes.describe(pid) for pid in without_slot if not processes.has_limiter_slot(pid)
    )


def _limit_bytes(grant: Grant) -> int | None:
    """The limit to watch for a grant. A MIG instance has none, as it holds its tenant by itself."""
    return None if grant.memory_mib is None or grant.mig else grant.memory_mib * MIB
