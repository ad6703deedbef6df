"""Booking cards for a job, as the plan says. Call these under the state's lock."""

import os
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from gpuslice.core.model.cards import Card
from gpuslice.core.model.grants import charge
from gpuslice.core.model.quotas import ONE_CARD
from gpuslice.core.model.requests import Numa
from gpuslice.files import stored
from gpuslice.hardware import sysfs
from gpuslice.limiter.files import LIMITS_VARIABLE, limits_text
from gpuslice.limiter.usage import ensure_usage
from gpuslice.local.job.pinning import MASK_BITS
from gpuslice.local.job.ticket import Start
from gpuslice.local.machine import Machine
from gpuslice.local.queue.plan import Turn
from gpuslice.local.store.homes import note_turn
from gpuslice.local.store.marks import marks_of
from gpuslice.local.store.records import CardUse
from gpuslice.local.store.state import State


def book(
    state: State, machine: Machine, turns: list[Turn], turn: Turn, now: float
) -> tuple[Start, list[int]] | None:
    """Books the grants of one of our own turns, and returns the descriptor of its marks too.

    None if a job in another state folder has come between, and the plan must be made again.
    """
    run, cards = turn.run, {card.uuid: card for card in machine.node.cards}
    job = run.record.job
    assert job is not None
    grants = tuple(replace(grant, container=job.program) for grant in turn.grants)
    if (marked := state.device.mark(grants, machine.node.cards, machine.marks)) is None:
        return None
    tag, descriptors = marked
    machine.marks.update(marks_of(grants, machine.node.cards, run.uid, tag))
    uses = tuple(
        CardUse(
            uuid=grant.uuid,
            index=grant.index,
            model=cards[grant.uuid].model,
            part=charge((grant,), machine.node.cards).card_parts / ONE_CARD,
        )
        for grant in grants
    )
    folder, started = state.limiter_folder(run.key), replace(job, started=now, mark=tag, cards=uses)
    try:
        ensure_usage(folder / "usage", 0o644)
        with suppress(OSError):  # where others read it, unless it is there already
            (state.folder / run.key / "usage").hardlink_to(folder / "usage")
        limits = limits_text(grants, folder / "usage", burst=job.burst)
        stored.write_atomically(folder / "limits", limits)
        # A job that passes its user's first costs no turn, or that one would never reach the front.
        if next(each for each in turns if each.run.uid == run.uid) is turn:
            note_turn(state.folder)
        state.write(run.key, replace(run.record, grants=grants, job=started))
    except BaseException:
        for descriptor in descriptors:
            os.close(descriptor)
        raise
    # The limiter shows the program 0,1,... for these. CUDA wants the prefix that a Jetson lacks.
    variables = {
        "CUDA_VISIBLE_DEVICES": ",".join(f"GPU-{g.uuid.removeprefix('GPU-')}" for g in grants),
        "GPUSLICE_CARDS": ",".join(grant.uuid for grant in grants),
        LIMITS_VARIABLE: str(folder / "limits"),
    }
    nodes, cpus = _near([] if job.wish.numa is Numa.NONE else [cards[g.uuid] for g in grants])
    return Start(variables=variables, numa_nodes=nodes, cpus=cpus), descriptors


def _near(cards: Collection[Card]) -> tuple[list[int], list[int]]:
    """The cards' NUMA nodes and their CPUs. None if a card has no node, or all nodes are used."""
    cpus_by_numa = sysfs.cpus_by_numa()
    numas = {card.numa for card in cards}
    nodes = {numa for numa in numas if numa is not None and numa < MASK_BITS}
    if nodes != numas or not nodes < cpus_by_numa.keys():
        return [], []
    return sorted(nodes), sorted(cpu for numa in nodes for cpu in cpus_by_numa[numa])
