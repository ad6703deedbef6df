"""The leader's loop: take a request, plan, and make the moves one at a time.

What is under way is written down before it is done, so whoever leads next can carry on.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import NoReturn

from msgspec.structs import replace

from gpuslice.cluster.defrag import records
from gpuslice.cluster.defrag.movable import Movable, Terms
from gpuslice.cluster.defrag.records import Progress, Record, Request, State, Underway
from gpuslice.core.defrag.moves import Aim, Move, Seats, Step, still_fit, still_gains
from gpuslice.core.defrag.rules import DefragRules, long_waiting
from gpuslice.core.model.errors import InvalidRequest
from gpuslice.files import stored
from gpuslice.files.warnings import warn_once
from gpuslice.kube.api import Api, ApiError
from gpuslice.kube.events import Event
from gpuslice.kube.objects import Pod
from gpuslice.kube.service import woken
from gpuslice.kube.watch import OptionalWatch
from gpuslice.scheduler.defrag.counts import Counts
from gpuslice.scheduler.defrag.moving import MoveFailed, Moving, set_aside
from gpuslice.scheduler.defrag.planning import NothingToPlan, Planning
from gpuslice.scheduler.queue import PodQueue
from gpuslice.scheduler.writer import Writer, is_gone

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0
_BUDGET_SECONDS = 15  # a budget's controller needs a moment to count the last replacement
_MOST_PLANS = 3  # in a row, of which no step could be finished
_MOST_SHOWN = 100
_ABOUT_RIGHT = (
    ". The chart lets the scheduler evict only if scheduler.evictOverLimit or "
    "scheduler.defrag.enabled is true"
)


class _Outdated(Exception):
    """The cluster has changed, so that the rest of a plan cannot be made or would gain nothing."""


class _Interrupted(Exception):
    """Nobody wants the rest of this round."""


class Defrag:
    def __init__(
        self,
        api: Api,
        queue: PodQueue,
        writer: Writer,
        leads: Callable[[], bool],
        name: str,
        namespace: str,
    ) -> None:
        self.rules, self.counts, self.moving = DefragRules(), Counts(), Moving(queue)
        self._api, self._queue, self._writer, self._leads = api, queue, writer, leads
        self._name, self._path = name, records.record_path(namespace)
        self._ledger, self._now = queue.reservations.ledger, queue.reservations.time_of_day
        self._planning = Planning(api, queue)
        self._record: Record | None = None
        self._progress = Progress(state=State.DONE)
        self._replacements: set[str] = set()  # of this round, which are not moved again
        self._looked_at = self._now()
        self._has_news = asyncio.Event()
        self.watch = OptionalWatch(
            path=records.folder_path(namespace),
            shape=Record,
            selector={"fieldSelector": f"metadata.name={records.NAME}"},
            on_list=lambda found, _: self._see(next(iter(found), None)),
            on_change=self._see,
            on_delete=lambda _: self._see(None),
        )

    def take_lead(self) -> None:
        """Call it before any pod is placed, with all lists fresh."""
        self.moving.release()
        self._looked_at = self._now()
        if self._record and (underway := self._record.underway(self._now())):
            self.moving.reserve(underway, ())

    async def run(self) -> NoReturn:
        while True:
            await woken(self._has_news, _LOOK_SECONDS)
            try:
                if self._leads() and self._has_work():
                    await self.act()
            except stored.UnreadableRecord as error:
                warn_once(f"no pods are moved, since {error}")
            except ApiError as error:  # what is set aside stays, until the next try or its time
                log.warning("cannot go on moving pods: %s", error)
                await asyncio.sleep(_LOOK_SECONDS)
            finally:
                self.counts.is_moving = False

    async def act(self) -> None:
        """Makes one round, or the rest of one. Raises ApiError, and is then due again."""
        self._record = record = await self._api.get(self._path, Record)
        self._progress = progress = record.progress() or Progress(state=State.DONE)
        asked = self._request()
        if progress.state is not State.RUNNING:
            if not (asked := asked if asked and asked.id != progress.id else self._own_request()):
                return
            self._replacements.clear()
            self._progress = Progress(
                id=asked.id, state=State.RUNNING, rests_until=progress.rests_until
            )
        elif not (asked and asked.id == progress.id):
            asked = None
        await self._round(asked)

    async def _round(self, asked: Request | None) -> None:
        progress, self._looked_at = self._progress, self._now()
        try:
            if progress.underway:
                await self._take_up(progress.underway)
            self.moving.release()
            if asked is None:
                raise _Interrupted("it was interrupted")
            if asked.id:
                await self._write()
            await self._pursue(asked)
            progress.state = State.DONE
        except (MoveFailed, NothingToPlan, InvalidRequest, _Interrupted) as error:
            log.warning("stopped moving pods, because %s", error)
            progress.state, progress.message = State.STOPPED, str(error)
            if isinstance(error, MoveFailed):
                progress.rests_until = int(self._now() + self.rules.rest_seconds)
        progress.underway, self._looked_at = None, self._now()
        self.moving.release()
        if progress.id or progress.renewed:  # a round of our own that found nothing leaves no trace
            await self._write()

    async def _pursue(self, asked: Request) -> None:
        progress, rules, fruitless = self._progress, self.rules, 0
        young = None if asked.id else self._now() - rules.least_age_seconds
        spreads = self._queue.cycle.rules.spreads_replicas
        terms = Terms(scheduler_name=self._name, spreads_replicas=spreads, started_before=young)
        while True:
            left = None if asked.most_moves is None else asked.most_moves - progress.moves
            rest = replace(asked, most_moves=left)
            emptying: list[str] = []
            try:
                for step in await self._planning.steps(rest, terms, self._replacements):
                    await self._make(step, terms, emptying := [*emptying, *step.emptied])
                    fruitless = 0
            except _Outdated as why:
                self.moving.release()
                if (fruitless := fruitless + 1) == _MOST_PLANS:
                    raise NothingToPlan(str(why)) from None
            else:
                return self._planning.check_emptied(asked.nodes)

    async def _make(self, step: Step, terms: Terms, emptying: Sequence[str]) -> None:
        progress = self._progress
        for at, move in enumerate(step.moves):
            rest = step.moves[at:]
            pods = await self._planning.pods_of(each.before.namespace for each in rest)
            self._check_wanted()
            # From here to `reserve` nothing is awaited, so no other pod can take the place.
            waiting = self._check_again(step, rest, pods, terms)
            seats = [set_aside(each.booked(at), uid=each.key) for each, at in waiting]
            underway = self.moving.prepare(move, pods, seats, emptying, self.rules.ready_seconds)
            self.moving.reserve(underway, ())
            progress.underway = underway
            await self._write()
            await self._evict(next(e for e in pods if e.metadata.uid == move.key), underway)
            await self._follow(underway)
        await self.moving.seat(list(step.seats), self._beat)

    def _check_again(
        self, step: Step, moves: Sequence[Move], pods: list[Pod], terms: Terms
    ) -> Seats:
        queue = self._queue.cycle.queue
        seats = [(waiter, at) for key, at in step.seats.items() if (waiter := queue.get(key))]
        if len(seats) < len(step.seats):
            raise _Outdated("the pod for which room was being made no longer waits")
        movable = Movable(self._queue.surroundings, pods, self._planning.volumes, terms)
        for move in moves:
            if why := movable.staying.get(move.key):
                raise _Outdated(f"{move.before.owner} may not be moved: {why}")
        if not still_gains(self._ledger, step, moves):
            raise _Outdated("other pods have taken the cards that were being emptied")
        if not still_fit(self._ledger, moves, movable.mobility(), seats):
            raise _Outdated("other pods have taken the room for the moves")
        return seats

    async def _evict(self, pod: Pod, underway: Underway) -> None:
        try:
            await self._writer.evict(pod)
        except ApiError as error:
            if not (error.refused and self._leads()):
                raise  # it may have taken effect, which the next try finds out
            self._progress.underway = None
            self.counts.moves["refused"] += 1
            said = f"{pod.full_name} could not be evicted: {error}"
            if error.status == 429 or is_gone(error):
                raise _Outdated(said) from error
            lacks_right = error.status == 403 and "pods/eviction" in str(error)
            raise MoveFailed(said + _ABOUT_RIGHT * lacks_right) from error
        move = underway.move
        log.info("evicted pod %s to move it from %s to %s", move.pod, move.source, move.to)
        why = f"to make room for {underway.seats[0].pod}" if underway.seats else "to free cards"
        said = f"Evicted {why}. Its replacement has room on {move.to}"
        self._writer.tell(move.pod, underway.uid, Event("Moved", said, "Normal"))

    async def _take_up(self, underway: Underway) -> None:
        pods = await self._planning.pods_of([underway.move.pod.partition("/")[0]])
        old = next((each for each in pods if each.metadata.uid == underway.uid), None)
        if old is not None and not (old.metadata.deletion_timestamp or old.finished):
            self._progress.underway = None  # it was never evicted
            return
        self.moving.reserve(underway, pods)
        await self._follow(underway)
        booked = [each.uid for each in underway.seats if self._ledger.booking(each.uid)]
        await self.moving.seat(booked, self._beat)

    async def _follow(self, underway: Underway) -> None:
        progress, move = self._progress, underway.move
        self.counts.is_moving = True
        try:
            new, gained = await self.moving.follow(underway, self._beat)
        except MoveFailed as error:
            self.counts.moves["failed"] += 1
            said = f"No more pods are moved, because {error}"
            self._writer.tell(move.pod, underway.uid, Event("MoveFailed", said))
            raise
        self.moving.release(with_seats=False)
        self.counts.moves["moved"] += 1
        self.counts.freed_cards += max(0, gained.cards)
        progress.freed_cards += gained.cards
        progress.freed_nodes = [n for n in progress.freed_nodes if n != move.to.node] + gained.nodes
        self._replacements.add(new.metadata.uid)
        made = replace(move, replacement=new.full_name)
        progress.last_moves = [*progress.last_moves, made][-_MOST_SHOWN:]
        progress.moves, progress.underway = progress.moves + 1, None
        await self._write()
        await self._await_budget(new)

    async def _await_budget(self, new: Pod) -> None:
        budgets, until = self._queue.reservations.cluster.budgets, self._now() + _BUDGET_SECONDS
        while (booking := self._ledger.booking(new.metadata.uid)) and self._now() < until:
            if all(budgets.allowed[name] > 0 for name in budgets.covering(booking)):
                break
            await asyncio.sleep(_LOOK_SECONDS / 5)

    def _has_work(self) -> bool:
        progress = (self._record and self._record.progress()) or Progress(state=State.DONE)
        asked = self._request()
        if progress.state is State.RUNNING or (asked and asked.id != progress.id):
            return True
        self.moving.release()  # as after a write that failed, so that nothing was evicted
        return self._record is not None and self._is_due(progress)

    def _is_due(self, progress: Progress) -> bool:
        rules, now = self.rules, self._now()
        due = max(progress.rests_until, self._looked_at + rules.interval_seconds)
        if rules.aim is None or now < due:
            return False
        return rules.aim is not Aim.POD or any(long_waiting(self._queue.cycle, now))

    def _own_request(self) -> Request | None:
        if (aim := self.rules.aim) is None or not self._is_due(self._progress):
            return None
        return Request(id="", aim=aim, most_moves=self.rules.most_moves, renewed=0)

    def _request(self) -> Request | None:
        asked = self._record.request() if self._record else None
        return asked if asked and asked.id and asked.is_live(self._api.now().timestamp()) else None

    def _check_wanted(self) -> None:
        asked, ours = self._request(), self._progress.id
        if ours and not (asked and asked.id == ours):
            raise _Interrupted("the command that asked for the moves has ended")
        if asked and not ours:
            raise _Interrupted("someone has asked for other moves")

    async def _beat(self) -> None:
        if not self._leads() or self._now() - self._progress.renewed >= records.RENEW_SECONDS:
            await self._write()

    async def _write(self) -> None:
        self._progress.renewed = int(self._now())
        data = {records.PROGRESS: stored.encode(self._progress)}
        await self._writer.patch(self._path, {"data": data})
        if self._record is not None:
            self._record = replace(self._record, data=self._record.data | data)

    def _see(self, record: Record | None) -> None:
        self._record = record
        self._has_news.set()
