"""What `gpuslice jobs` shows. The field names are public, and None is unknown or not yet."""

import os
import time
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from gpuslice.core.model.resizes import Progress, Stage
from gpuslice.hardware.driver import nvml
from gpuslice.local.job.processes import descendants, parents
from gpuslice.local.machine import survey
from gpuslice.local.queue.plan import Turn, current_plan
from gpuslice.local.store import history
from gpuslice.local.store.records import CardUse, Outcome, Run, id_of, user_name
from gpuslice.local.store.state import State


class JobView(Struct, kw_only=True):
    id: str
    name: str | None
    user: str
    status: Literal["running", "waiting", "finished"]
    program: str
    command: str | None  # only for its owner
    submitted: str | None
    started: str | None = None
    ended: str | None = None
    seconds: int  # for how long it has waited, or run
    time_limit_seconds: int | None = None
    cards: list[int] = []
    memory_mib: int | None = None  # booked, on all its cards
    resize: Progress | None = None  # while one is not done
    pids: list[int] = []
    position: int | None = None
    reason: str | None = None
    outcome: Outcome | None = None
    exit_status: int | None = None
    peak_mib: int | None = None  # the peaks on its cards, added up
    card_seconds: float | None = None  # booked


class Jobs(Struct):
    jobs: list[JobView]


def list_jobs(state: State) -> Jobs:
    """The running, then the queue in order, then the finished from the latest on."""
    with nvml.session(), state.locked():
        machine, now = survey(state), time.time()
    parent_of = parents()
    views = [_running(state, run, parent_of, now) for run in machine.runs if run.record.grants]
    turns = current_plan(state, machine, now)
    views += [_waiting(turn, place, now) for place, turn in enumerate(turns, 1)]
    past, live = history.read(state.folder), {(run.uid, run.key) for run in machine.runs}
    finished = [(uid, each) for uid, each in past.entries if (uid, each.key) not in live]
    for uid, entry in reversed(finished):
        command = past.commands.get(entry.key) if uid == os.geteuid() else None
        views.append(_finished(uid, entry, command))
    return Jobs(views)


def _live(run: Run, status: Literal["running", "waiting"], now: float) -> JobView:
    job = run.record.job
    return JobView(
        id=run.id,
        name=job.name if job else None,
        user=user_name(run.uid),
        status=status,
        program=run.program,
        command=run.command,
        submitted=_moment(job.submitted if job else None),
        seconds=max(0, int(now - run.since)),
        time_limit_seconds=job.wish.seconds if job else None,
    )


def _running(state: State, run: Run, parent_of: dict[int, int], now: float) -> JobView:
    view, progress = _live(run, "running", now), state.progress(run.key)
    sizes = [grant.memory_mib for grant in run.record.grants]
    keepers = [progress.keeper.pid] if progress and progress.keeper.state() else []
    view.started = _moment(run.since)
    view.cards = [grant.index for grant in run.record.grants]
    view.memory_mib = None if None in sizes else sum(filter(None, sizes))
    view.resize = found if (found := run.resized) and found.stage is not Stage.DONE else None
    view.pids = sorted(descendants(keepers, parent_of) | run.pids - {0})
    if uses := state.card_uses(run, progress):
        view.peak_mib, view.card_seconds = _peak(uses), _card_seconds(uses, now - run.since)
    return view


def _waiting(turn: Turn, place: int, now: float) -> JobView:
    view = _live(turn.run, "waiting", now)
    view.position, view.reason = place, turn.reason()
    return view


def _finished(uid: int, entry: history.Entry, command: str | None) -> JobView:
    seconds = 0 if entry.started is None else max(0, entry.ended - entry.started)
    return JobView(
        id=id_of(entry.key),
        name=entry.name,
        user=user_name(uid),
        status="finished",
        program=entry.program,
        command=command,
        submitted=_moment(entry.submitted),
        started=_moment(entry.started),
        ended=_moment(entry.ended),
        seconds=int(seconds),
        cards=[card.index for card in entry.cards],
        outcome=entry.outcome,
        exit_status=entry.exit_status,
        peak_mib=_peak(entry.cards),
        card_seconds=_card_seconds(entry.cards, seconds),
    )


def _peak(cards: tuple[CardUse, ...]) -> int | None:
    peaks = [card.peak_mib for card in cards]
    return sum(filter(None, peaks)) if peaks and None not in peaks else None


def _card_seconds(cards: tuple[CardUse, ...], seconds: float) -> float:
    return round(sum(card.part for card in cards) * max(0.0, seconds), 3)


def _moment(at: float | None) -> str | None:
    return None if at is None else f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}"
