"""One step of a job's resize. Call these under the state's lock, inside an NVML session.

Growth is booked before the job sees it. A cut reaches the job first, and stays booked until the
job is below it. Every user can read why growth waits, so use a state without commands.
"""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from gpuslice.core.model.grants import charge
from gpuslice.core.model.quotas import ONE_CARD
from gpuslice.core.model.sizes import Size, growth, size_of, sized
from gpuslice.core.model.units import MIB
from gpuslice.core.refusals.growth import why_no_growth
from gpuslice.limiter.files import limits_text, rewrite_limits
from gpuslice.limiter.usage import most_held
from gpuslice.local.machine import Machine, survey
from gpuslice.local.queue.plan import growth_turn
from gpuslice.local.store import marks
from gpuslice.local.store.homes import note_turn
from gpuslice.local.store.records import Job, Resize, Run
from gpuslice.local.store.state import State


def step(state: State, run: Run, resize: Resize, holders: Sequence[int]) -> Resize:
    """Records `resize`, and takes it as far as it can go now. `holders` have the job's marks."""
    booked = size_of(run.record.grants)
    limit, now = resize.wanted & booked, time.time()
    run = _saved(state, run, replace(resize, limit=limit, followed=now))
    _write_limits(state, run)
    machine = survey(state)
    is_cut = limit.memory_mib < booked.memory_mib and not _is_below(state, machine, run, limit)
    if (kept := Size(booked.memory_mib, limit.compute) if is_cut else limit) != booked:
        run = _rebooked(state, machine, run, kept, holders) or run
        machine = survey(state)
    if limit == resize.wanted:
        return _resize_of(run)
    turn = growth_turn(state, machine, run, now)
    if turn.grants and (grown := _rebooked(state, machine, run, kept | resize.wanted, holders)):
        note_turn(state.folder)
        run = _saved(state, grown, replace(_resize_of(grown), limit=resize.wanted, why=""))
        _write_limits(state, run)
        return _resize_of(run)
    why = why_no_growth(machine.node_state(), growth(run.record.grants, resize.wanted))
    return _resize_of(_saved(state, run, replace(_resize_of(run), why=why or turn.reason())))


def _job_of(run: Run) -> Job:
    assert run.record.job is not None
    return run.record.job


def _resize_of(run: Run) -> Resize:
    resize = _job_of(run).resize
    assert resize is not None
    return resize


def _saved(state: State, run: Run, resize: Resize) -> Run:
    record = replace(run.record, job=replace(_job_of(run), resize=resize))
    state.write(run.key, record)
    return replace(run, record=record)


def _write_limits(state: State, run: Run) -> None:
    folder, grants = state.limiter_folder(run.key), sized(run.record.grants, _resize_of(run).limit)
    rewrite_limits(
        folder / "limits", limits_text(grants, folder / "usage", burst=_job_of(run).burst)
    )


def _is_below(state: State, machine: Machine, run: Run, limit: Size) -> bool:
    """The limiter's count has the allocations under way, and NVML what the count misses."""
    listed = {each.card.uuid: each.process_bytes for each in machine.readings}
    for position, grant in enumerate(run.record.grants):
        if grant.uuid not in listed:
            return False
        counted, managed = most_held(state.limiter_folder(run.key) / "usage", position)
        measured = managed + sum(listed[grant.uuid].get(pid, 0) for pid in run.pids)
        if max(counted, measured) > limit.memory_mib * MIB:
            return False
    return True


def _rebooked(
    state: State, machine: Machine, run: Run, size: Size, holders: Sequence[int]
) -> Run | None:
    """None if a job in another state folder has come between."""
    job, cards, now = _job_of(run), machine.node.cards, time.time()
    grants, resize = sized(run.record.grants, size), _resize_of(run)
    old = marks.marks_of(run.record.grants, cards, run.uid, job.mark or 0)
    # Another tag, since the kernel would join the locks of two sizes that are 1 MiB apart.
    tag = marks.next_tag(job.mark or 0)
    new = marks.marks_of(grants, cards, run.uid, tag)
    if not marks.add(holders, new, machine.marks):
        return None
    so_far = state.card_uses(run, state.progress(run.key), now)
    uses = tuple(
        replace(use, part=charge((grant,), cards).card_parts / ONE_CARD)
        for use, grant in zip(so_far, grants, strict=True)
    )
    resize = replace(resize, changed=now, earlier=tuple(use.part for use in so_far))
    record = replace(run.record, grants=grants, job=replace(job, mark=tag, cards=uses))
    try:
        run = _saved(state, replace(run, record=record), resize)
    except OSError:  # as when the job has just ended
        marks.drop(holders, new)
        raise
    marks.drop(holders, old)
    state.wake_planners()
    return run
