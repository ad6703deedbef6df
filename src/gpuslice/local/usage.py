"""What each live run holds, as the host sees it."""

import time
from collections.abc import Mapping, Set

from msgspec import Struct

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grant
from gpuslice.core.model.idleness import Engines, Signs
from gpuslice.core.model.units import mib_up
from gpuslice.core.model.usage import History, NodeUsage, Sample
from gpuslice.hardware.driver import nvml
from gpuslice.hardware.driver.activity import CardActivity
from gpuslice.limiter.usage import Source, Told, read_usage
from gpuslice.limiter.work import signs_of_work
from gpuslice.local.store.records import Run
from gpuslice.local.store.state import State
from gpuslice.local.unlimited import UnlimitedProcess, unlimited_processes


class RunUsage(Struct):
    """What one run holds on one card. The field names are public."""

    owner: str
    card: int
    limit_mib: int | None
    used_mib: int | None  # None if NVML does not show all of the run's processes to us
    managed_mib: int
    compute: int
    source: Source | None


class MachineUsage(Struct):
    runs: list[RunUsage]
    unlimited: list[UnlimitedProcess]


def machine_usage(state: State) -> MachineUsage:
    with nvml.session(), state.locked():
        runs = state.runs()
        readings = nvml.read_cards()
    listed = {reading.card.uuid: reading.process_bytes for reading in readings}
    usages = []
    for run in runs:
        for grant, told in _told(state, run):
            used = _used_bytes(run, told, listed.get(grant.uuid))
            usages.append(
                RunUsage(
                    owner=run.label,
                    card=grant.index,
                    limit_mib=grant.memory_mib,
                    used_mib=None if used is None else mib_up(used),
                    managed_mib=mib_up(told.managed_bytes),
                    compute=grant.compute,
                    source=told.source,
                )
            )
    return MachineUsage(usages, unlimited_processes(state, runs, readings))


class MachineMeter:
    """Measures the runs, inside an NVML session. Compute is known from the second time on."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._history = History()
        self._cards: dict[str, CardActivity] = {}

    def measure(self, runs: list[Run], readings: list[nvml.Reading]) -> NodeUsage:
        listed = {reading.card.uuid: reading.process_bytes for reading in readings}
        sampled = {uuid for uuid in listed if self._refresh(uuid)}
        limited = {pid for run in runs for pid in run.pids}
        samples = []
        for run in runs:
            for grant, told in _told(self._state, run):
                used = _used_bytes(run, told, listed.get(grant.uuid))
                timed = used is not None and grant.uuid in sampled
                signs = self._signs(run, grant, told, used or 0, limited) if timed else None
                samples.append(
                    Sample(
                        uid=run.key,
                        container=grant.container,
                        card=grant.uuid,
                        used_bytes=used,
                        compute=self._cards[grant.uuid].percent_of(run.pids) if timed else None,
                        peak_bytes=told.peak_bytes,
                        refusals=told.refusals,
                        age_seconds=max(0, time.time() - run.since) if told.peak_bytes else 0,
                        signs=signs,
                    )
                )
        tenants = self._history.see(samples, {run.key for run in runs}, time.monotonic())
        return NodeUsage(cards=tuple(r.usage(tenants.get(r.card.uuid, ())) for r in readings))

    def _signs(
        self, run: Run, grant: Grant, told: Told, used_bytes: int, limited: Set[int]
    ) -> Signs | None:
        """Unknown while a process without the limiter works on the card: it may be the run's."""
        card = self._cards[grant.uuid]
        if grant.mig or card.engines_for(card.bytes.keys() - limited) in (Engines.WORKING, None):
            return None
        return signs_of_work(told, card, run.pids, used_bytes)

    def _refresh(self, uuid: str) -> bool:
        """Samples the card, and returns whether it now has samples from between two calls."""
        known = uuid in self._cards
        try:
            self._cards.setdefault(uuid, CardActivity(uuid)).refresh()
        except InputError:
            return False
        return known


def _told(state: State, run: Run) -> list[tuple[Grant, Told]]:
    told = read_usage(state.folder / run.key / "usage", run.record.grants)
    return [(grant, told[grant.uuid]) for grant in run.record.grants]


def _used_bytes(run: Run, told: Told, listed: Mapping[int, int] | None) -> int | None:
    if listed is None or 0 in run.pids:
        return None
    device = sum(listed.get(pid, 0) for pid in run.pids)
    return device + told.managed_bytes if device or told.source is not Source.ESTIMATE else None
