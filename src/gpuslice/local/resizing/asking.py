"""`gpuslice resize` for a job: what is refused, and the first step."""

import os
import secrets
import time

from msgspec.structs import replace

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import charge
from gpuslice.core.model.quotas import Charge
from gpuslice.core.model.requests import CardFilter
from gpuslice.core.model.resizes import Progress, Stage, reached, refused
from gpuslice.core.model.sizes import Size, size_of, sized, why_fixed
from gpuslice.core.placing.fit import misfit
from gpuslice.hardware.driver import nvml
from gpuslice.limiter.files import is_rewritable
from gpuslice.local.cancel import jobs_named
from gpuslice.local.job.messages import connect, pair, readable, receive, send
from gpuslice.local.machine import Machine, survey
from gpuslice.local.queue.caps import CAPS_PATH, read_caps
from gpuslice.local.resizing import follower
from gpuslice.local.resizing.steps import step
from gpuslice.local.store.records import Resize, Run, user_name
from gpuslice.local.store.state import State

_POLL_SECONDS = 0.05
_KEEPER_SECONDS = 10


def resize_job(
    state: State,
    name: str,
    memory_mib: int | None,
    compute: int | None,
    resets: bool,
    patience: float,
) -> tuple[str, Progress]:
    """The job's id, and how far it has got after at most `patience` seconds."""
    runs, over = jobs_named(state, [name], "resized")
    if over:
        raise InputError(f"job {name} has finished already")
    (run,) = runs
    _refuse(run, why_job_is_fixed(state, run))
    holders = _holders_of_marks(state, run)
    with nvml.session(), state.locked():
        machine, run = survey(state), _again(state, run)
        before = _last_resize(run)
        base = before.original if resets else before.wanted
        wanted = Size(memory_mib or base.memory_mib, base.compute if compute is None else compute)
        if not size_of(run.record.grants).covers(wanted):
            _refuse(run, _why_never(machine, run, wanted))
        resize = replace(before, wanted=wanted, token=secrets.token_hex(8))
        if wanted != before.wanted:
            turn = max(each.record.turn for each in machine.runs if each.uid == run.uid) + 1
            resize = replace(resize, turn=turn, asked=time.time())
        resize = step(state, run, resize, holders)
    give_up_at = time.monotonic() + patience
    if _progress(run := _again(state, run)).stage is not Stage.DONE:
        follower.start(state, run.key, resize, holders)
    while _progress(run).stage is not Stage.DONE and time.monotonic() < give_up_at:
        time.sleep(_POLL_SECONDS)
        run = _again(state, run)
    return run.id, _progress(run)


def _refuse(run: Run, why: str | None) -> None:
    if why:
        raise InputError(f"job {run.id} {refused(why).message}")


def _again(state: State, run: Run) -> Run:
    if (now := state.run(run.key)) is None:
        raise InputError(f"job {run.id} has ended")
    return now


def _progress(run: Run) -> Progress:
    size = size_of(run.record.grants)
    return run.resized or reached(size, size, size)


def _last_resize(run: Run) -> Resize:
    job, size = run.record.job, size_of(run.record.grants)
    return (job and job.resize) or Resize(original=size, limit=size, wanted=size)


def why_job_is_fixed(state: State, run: Run) -> str | None:
    if run.uid != os.geteuid():
        return f"it belongs to {user_name(run.uid)}; run the command as that user"
    if not run.record.grants:
        return "it has not started; cancel it, and run it again with the new size"
    if run.record.job is None or not is_rewritable(state.limiter_folder(run.key) / "limits"):
        return "its limiter does not follow changes, as an earlier gpuslice started it"
    return why_fixed(run.record.grants)


def _why_never(machine: Machine, run: Run, size: Size) -> str | None:
    """Why it would wait for ever."""
    cards = {each.card.uuid: each for each in machine.node_state().idle().cards}
    grants, cap = sized(run.record.grants, size), read_caps().of(run.uid)
    for grant in grants:
        if grant.uuid in cards and misfit(card := cards[grant.uuid], [grant], CardFilter()):
            return f"card {grant.index} can give {card.card.bookable_mib} MiB in all"
    price = charge(grants, machine.node.cards)
    if not all(each.admits(price) for each in cap.allowances(Charge())):
        return f"{CAPS_PATH} lets {user_name(run.uid)} book {cap.describe()} at once"
    return None


def _holders_of_marks(state: State, run: Run) -> list[int]:
    """Copies of the keeper's descriptors, since only through those can the job's marks change."""
    ours, theirs = pair()
    answer = None
    with ours, theirs:
        if connection := connect(state.folder / run.key):
            with connection:
                is_sent = send(connection, {"marks": True}, [theirs.fileno()])
            theirs.close()
            answer = receive(ours) if is_sent and readable([ours], _KEEPER_SECONDS) else None
    if answer is None:
        raise InputError(f"job {run.id} {refused('its keeper does not answer').message}")
    return list(answer["descriptors"])
