"""The keeper's books: what the job uses, when it is off its cards, and its line in the history."""

import fcntl
import os
import threading
import time
from collections.abc import Callable, Set
from contextlib import suppress
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.resizes import Stage
from gpuslice.core.model.usage import TenantUsage
from gpuslice.limiter.usage import cuda_processes, set_ended
from gpuslice.local.job.ticket import Ticket
from gpuslice.local.store import marks
from gpuslice.local.store.records import CardUse, Outcome, Process, Progress, Run
from gpuslice.local.store.state import State

_FIRST_SAMPLE_SECONDS, _SAMPLE_SECONDS = 1, 5
_SURVIVOR_SCAN_SECONDS = 1


class Accounts:
    def __init__(self, ticket: Ticket) -> None:
        self._ticket, self._folder = ticket, Path(ticket["folder"])
        self._state = State(self._folder.parent)
        self._usage = self._state.limiter_folder(self._folder.name) / "usage"
        self._began = time.monotonic()
        self._progress = Progress(keeper=Process.own(), at=time.time())
        self._scanned_at = 0.0
        self._writing = threading.Lock()
        self._run: Run | None = None
        with suppress(OSError, InputError):  # the job goes on if a cleaner has taken its folder
            self._run = self._state.run(self._folder.name)
            self._state.write_progress(self._folder.name, self._progress)
            # systemd's cleaner spares a locked folder. The job's own is locked already.
            fcntl.flock(os.open(self._usage.parent, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
        # In a thread, so that a driver that hangs holds up no signal and no exit status.
        threading.Thread(target=self._measure, daemon=True).start()

    def seconds_left(self) -> float | None:
        limit = self._ticket["seconds"]
        return None if limit is None else self._began + limit - time.monotonic()

    def shut_out(self, survivors: Callable[[], Set[int]]) -> bool:
        """Closes the cards to the job's processes, unless one of them is still on a card."""
        usage = self._usage
        if cuda_processes(usage) or time.monotonic() < self._scanned_at + _SURVIVOR_SCAN_SECONDS:
            return False
        if (pids := survivors()) and _hold_memory(pids):
            self._scanned_at = time.monotonic()
            return False
        # A process takes its slot and then reads this, so one of us always sees the other.
        set_ended(usage, True)
        if joined := cuda_processes(usage):
            set_ended(usage, False)
        return not joined

    def close(self, outcome: str, status: int | None) -> None:
        self._writing.acquire()  # for good
        if self._run is not None:
            self._note_usage(time.time(), {})
            self._state.record_end(self._run, self._progress, cast(Outcome, outcome), status)
        for mark in self._ticket["marks"]:
            marks.withdraw(mark)
        self._state.remove(self._folder.name)

    def _measure(self) -> None:
        time.sleep(_FIRST_SAMPLE_SECONDS)
        from gpuslice.hardware.driver import nvml
        from gpuslice.local.usage import MachineMeter

        meter = MachineMeter(self._state)
        with suppress(InputError), nvml.session():
            while self._run is not None:
                run = replace(self._run, pids=cuda_processes(self._usage))
                uuids = {grant.uuid for grant in run.record.grants}
                readings = [each for each in nvml.read_cards() if each.card.uuid in uuids]
                sizes = {each.card.uuid: each.card.usable_mib for each in readings}
                parts = {
                    card.uuid: _used_part(tenant, sizes[card.uuid])
                    for card in meter.measure([run], readings).cards
                    for tenant in card.tenants
                }
                with self._writing, suppress(OSError):
                    self._note_usage(time.time(), parts)
                    self._state.write_progress(run.key, self._progress)
                if (resize := self._run.resized) and resize.stage is not Stage.DONE:
                    from gpuslice.local.resizing.follower import stand_in

                    stand_in(self._state.folder, run.key, self._ticket["marks"])
                time.sleep(_SAMPLE_SECONDS)

    def _note_usage(self, now: float, parts: dict[str, float | None]) -> None:
        """Counts the time since the last sample at the parts of each card now in use."""
        assert self._run is not None
        with suppress(OSError, InputError):  # it may have been resized
            self._run = self._state.run(self._run.key) or self._run
        seconds = max(0.0, now - self._progress.at)

        def counted(card: CardUse, part: float | None) -> CardUse:
            if part is None:
                return card
            used, measured = card.used_seconds + part * seconds, card.measured_seconds + seconds
            return replace(card, used_seconds=used, measured_seconds=measured)

        cards = self._state.card_uses(self._run, self._progress)
        self._progress = replace(
            self._progress, at=now, cards=tuple(counted(c, parts.get(c.uuid)) for c in cards)
        )


def _used_part(tenant: TenantUsage, size_mib: int | None) -> float | None:
    """The larger of its parts of the card's memory and compute."""
    if tenant.used_mib is None or not size_mib:
        return None
    return min(1.0, max(tenant.used_mib / size_mib, (tenant.compute or 0) / 100))


def _hold_memory(pids: Set[int]) -> bool:
    """Whether the driver lists one of them. One that has lost the limiter has no slot."""
    from gpuslice.hardware.driver import nvml

    with suppress(InputError), nvml.session():
        return any(pids & reading.process_bytes.keys() for reading in nvml.read_cards())
    return False  # its memory then counts as unmanaged, so it is still not sold
