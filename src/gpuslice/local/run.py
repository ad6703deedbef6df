"""`gpuslice run`: check that the limiter will hold, book or join the queue, and become the job."""

import hashlib
import json
import os
import random
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.quotas import Charge
from gpuslice.core.model.requests import Numa
from gpuslice.core.model.units import counted
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import FirstFit
from gpuslice.core.refusals.wording import explain
from gpuslice.files import stored
from gpuslice.hardware import sysfs
from gpuslice.hardware.driver import nvml
from gpuslice.limiter import files, preload
from gpuslice.local.durations import in_words
from gpuslice.local.job.linux import bare_python, inheritable_copy
from gpuslice.local.job.messages import listen
from gpuslice.local.job.ticket import Start, Ticket
from gpuslice.local.job.waiter import NO_ROOM
from gpuslice.local.machine import Machine, survey
from gpuslice.local.queue.booking import book
from gpuslice.local.queue.caps import CAPS_PATH, read_caps
from gpuslice.local.queue.plan import current_plan
from gpuslice.local.store.homes import own_home
from gpuslice.local.store.records import (
    MOST_NAME,
    Job,
    Process,
    Run,
    RunRecord,
    Wish,
    as_text,
    id_of,
    pid_namespace,
    user_name,
)
from gpuslice.local.store.state import MOST_COMMAND, State
from gpuslice.local.survivors import noting_visible_cards

_MOST_TRIES = 100


class CannotStart(Exception):
    """Why the command was not run, with the status to exit with."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def run(
    arguments: Sequence[str], wish: Wish, state: State, name: str | None, wait: bool, burst: bool
) -> NoReturn:
    preload.refuse_nesting()
    program = _find_program(arguments[0])
    library = files.library()
    environment = preload.preloading(library, noting_visible_cards(os.environ))
    preload.check_program(Path(program), library)

    with nvml.session():
        state.refuse_if_blind()
        with state.locked():
            machine = survey(state)
            job = Job(
                name=name and as_text(name),
                program=as_text(Path(arguments[0]).name)[:MOST_NAME],
                wish=_checked(wish, machine),
                burst=burst,
                process=Process.own(),
                planner=_planner_name(machine),
                on_terminal=os.isatty(2),
                submitted=time.time(),
            )
            key, lock = state.claim({each.id for each in machine.runs})
            try:
                listener = listen(lock)
                command = as_text(shlex.join(arguments))[:MOST_COMMAND].encode()
                stored.write_atomically(state.folder / key / "command", command, 0o600)
                start, marks = _book_or_queue(state, machine, key, job, wait)
                planner_lock = own_home(state.folder) / job.planner
            except BaseException:
                state.remove(key)
                raise
            state.wake_planners()
    _become_job(
        Ticket(
            id=id_of(key),
            folder=str(state.folder / key),
            planner_lock=str(planner_lock),
            program=program,
            arguments=list(arguments),
            environment=environment,
            # All are blocked until the next interpreter is ready for them.
            blocked_signals=list(signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())),
            strict_numa=wish.numa is Numa.STRICT,
            seconds=job.wish.seconds,
            start=start,
            lock=inheritable_copy(lock),
            listener=inheritable_copy(listener.fileno()),
            marks=list(map(inheritable_copy, marks)),
        )
    )


def _become_job(ticket: Ticket) -> NoReturn:
    """Replaces this process, which has the driver and much else loaded, with a small one."""
    with os.fdopen(os.memfd_create("ticket"), "w+") as file:
        json.dump(ticket, file)
        file.seek(0)
        number = str(inheritable_copy(file.fileno()))
    os.execv(sys.executable, bare_python("gpuslice.local.job.main", number, *ticket["arguments"]))


def _book_or_queue(
    state: State, machine: Machine, key: str, job: Job, wait: bool
) -> tuple[Start | None, list[int]]:
    uid = os.geteuid()
    turn = max((each.record.turn for each in machine.runs if each.uid == uid), default=0) + 1
    record = RunRecord(turn=turn, owner=f"job {id_of(key)}", job=job)
    for _ in range(_MOST_TRIES):
        now = time.time()
        own = Run(key=key, uid=uid, record=record, since=now)
        turns = current_plan(state, replace(machine, runs=[*machine.runs, own]), now)
        ours = next(each for each in turns if each.run is own)
        # One's own earlier jobs that have room start first, so a waiter joins them.
        earlier = any(each.grants and each.run.uid == uid for each in turns[: turns.index(ours)])
        if wait and (earlier or not ours.grants):
            state.write(key, record)
            return None, []
        if not ours.grants:
            raise CannotStart(f"no room for {job.program}. {ours.why_not()}", NO_ROOM)
        if booked := book(state, machine, turns, ours, now):
            return booked
        time.sleep(random.uniform(0, 0.05))
        machine = survey(state)
    raise InputError(f"{state.device.path} is locked by another program; look with `lslocks`")


def _planner_name(machine: Machine) -> str:
    """Waiters share a planner only if it sees the cards and processes that they do."""
    sight = str([pid_namespace(), *(card.uuid for card in machine.node.cards)])
    return f"planner-{hashlib.sha256(sight.encode()).hexdigest()[:12]}"


def _checked(wish: Wish, machine: Machine) -> Wish:
    """The wish with our cards and time limit. Refuses one that would wait for ever."""
    cards, cap = machine.node.cards, read_caps().of(os.geteuid())
    wish = replace(wish, uuids=_visible_cards(cards), far=_out_of_reach(cards))
    if wish.numa is Numa.STRICT and wish.uuids and set(wish.uuids) <= set(wish.far):
        raise InputError("--numa strict: this process may use no CPU of any card's NUMA node")
    pod, node, user = wish.pod("It"), machine.node_state(), user_name(os.geteuid())
    if not place([node.idle()], pod, FirstFit()):
        reason = f"{explain('It', pod, [node])} It would not fit even if the machine were idle."
        raise CannotStart(f"no room for the job. {reason}", NO_ROOM)
    capped = replace(pod, allowances=cap.allowances(Charge()))
    if cap.jobs == 0 or not place([node.idle()], capped, FirstFit()):
        raise CannotStart(
            f"no room for the job. It wants {pod.requests[0].describe()}, and {CAPS_PATH} lets "
            f"{user} book {cap.describe()} at once.",
            NO_ROOM,
        )
    if cap.seconds and wish.seconds and wish.seconds > cap.seconds:
        raise InputError(f"--time: {CAPS_PATH} gives a job of {user} {in_words(cap.seconds)}")
    return replace(wish, seconds=wish.seconds or cap.seconds)


def _find_program(name: str) -> str:
    if program := shutil.which(name):
        return program
    if "/" in name and Path(name).exists():
        raise CannotStart(f"{name}: not an executable file", 126)
    raise CannotStart(f"{name}: command not found", 127)


def _out_of_reach(cards: Sequence[Card]) -> tuple[str, ...]:
    """The UUIDs of cards on a NUMA node of which this process may use no CPU."""
    allowed = os.sched_getaffinity(0)
    far = {numa for numa, cpus in sysfs.cpus_by_numa().items() if cpus and not cpus & allowed}
    return tuple(card.uuid for card in cards if card.numa in far)


def _visible_cards(cards: Sequence[Card]) -> tuple[str, ...]:
    """The cards that the user's or a batch system's CUDA_VISIBLE_DEVICES allows."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is not None:
        cards = [_card_named(name.strip(), cards) for name in names.split(",")]
    return tuple(dict.fromkeys(card.uuid for card in cards))


def _card_named(name: str, cards: Sequence[Card]) -> Card:
    digits = name.removeprefix("GPU-")  # which NVML leaves out on a Jetson
    named = [
        card
        for card in cards
        if name in (str(card.index), card.uuid)
        or (digits != name and card.uuid.removeprefix("GPU-").startswith(digits))
    ]
    if len(named) != 1:
        raise InputError(
            f"CUDA_VISIBLE_DEVICES holds {name!r}, which is not one of this machine's "
            f"{counted(len(cards), 'card')}; correct it or unset it"
        )
    return named[0]
