"""Booking cards for one command, at once or after those that came before it."""

import os
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import NodeState
from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.grants import Grants, grant_for
from gpuslice.core.model.requests import CardFilter, Numa, PodRequest, Request
from gpuslice.core.model.units import counted
from gpuslice.core.placing.fit import misfit
from gpuslice.core.placing.one_node import place
from gpuslice.core.placing.policies import DEFAULT_POLICY, policy_named
from gpuslice.core.refusals.wording import explain
from gpuslice.hardware.driver import nvml
from gpuslice.local.machine import survey
from gpuslice.local.pinning import out_of_reach
from gpuslice.local.state import Claim, Run, RunRecord, State

_NO_ROOM = 75
_POLL_SECONDS = 0.1
_POLICY = policy_named(DEFAULT_POLICY)


class CannotStart(Exception):
    """Why the command was not run, with the status to exit with."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def book(
    state: State, request: Request, numa: Numa, on_wait: Callable[[str], None] | None
) -> tuple[Claim, Grants, list[Card]]:
    """Books cards. With no room it waits and tells `on_wait` why, or without that gives up."""
    with nvml.session():
        with state.locked(patient=on_wait is not None):
            runs = state.runs()
            node = _node_state(runs)
            pod = PodRequest(requests=(request,), filter=_visible_cards(node), numa=numa)
            if numa is Numa.STRICT:
                pod = _near_our_cpus(pod, node)
            _refuse_if_hopeless(node, pod)
            turn = max((run.record.turn for run in runs), default=0) + 1
            record = RunRecord(turn=turn, owner=f"{request.container} (pid {os.getpid()})")
            record = _try(record, pod, node, runs)
            reason = "" if record.grants else _why_not(record, pod, node, runs)
            if reason and on_wait is None:
                raise CannotStart(f"no room: {reason}", _NO_ROOM)
            claim = state.claim()
            claim.write(record)

        if reason and on_wait is not None:
            on_wait(reason)
        while not record.grants:
            time.sleep(_POLL_SECONDS)
            claim.show_life()
            with state.locked(patient=True):
                runs = state.runs()
                if record.wanted and set(record.wanted) <= _spoken_for(record, runs).keys():
                    continue  # not our turn on any card, so spare the driver
                node = _node_state(runs)
                if (tried := _try(record, pod, node, runs)) != record:
                    claim.write(record := tried)
    granted = {grant.uuid for grant in record.grants}
    return claim, record.grants, [each.card for each in node.cards if each.card.uuid in granted]


def _try(record: RunRecord, pod: PodRequest, node: NodeState, runs: list[Run]) -> RunRecord:
    """Tries to place the run: returns its record with grants, or with the cards to wait for."""
    others = (*pod.filter.exclude_uuids, *_spoken_for(record, runs))
    far = out_of_reach(state.card for state in node.cards) if pod.numa is Numa.PREFER else ()
    for excluded in dict.fromkeys([others + far, others]):
        accepted = replace(pod.filter, exclude_uuids=excluded)
        if placement := place([node], replace(pod, filter=accepted), _POLICY):
            return replace(record, grants=placement.grants)
    # Unmanaged memory may never go, so a card that it rules out is not kept from others.
    (request,) = pod.requests
    wanted = tuple(
        state.card.uuid
        for state in node.emptied().cards
        if not misfit(state, [grant_for(request, state.card)], pod.filter)
    )
    return replace(record, wanted=wanted if len(wanted) >= request.cards else ())


def _spoken_for(own: RunRecord, runs: list[Run]) -> dict[str, str]:
    """The first earlier run that waits for each card, so that small runs cannot starve a large."""
    return {
        uuid: run.record.owner
        for run in reversed(runs)
        if not run.record.grants and not run.silent and run.record.turn < own.turn
        for uuid in run.record.wanted
    }


def _why_not(record: RunRecord, pod: PodRequest, node: NodeState, runs: list[Run]) -> str:
    (request,) = pod.requests
    if place([node], pod, _POLICY) is None:
        return explain(request.container, pod, [node])
    owners = _spoken_for(record, runs)
    first = next(owners[uuid] for uuid in record.wanted if uuid in owners)
    return f"{request.container} wants {request.describe()}, and is behind {first} in the queue."


def _node_state(runs: list[Run]) -> NodeState:
    node, bookings = survey(runs)
    return Ledger([node], bookings).state(node.name)


def _refuse_if_hopeless(node: NodeState, pod: PodRequest) -> None:
    """Refuses a command that would not fit the idle machine, and so wait for ever."""
    if place([node.idle()], pod, _POLICY) is None:
        reason = explain(pod.requests[0].container, pod, [node])
        raise CannotStart(
            f"no room: {reason} It would not fit even if the machine were idle.", _NO_ROOM
        )


def _near_our_cpus(pod: PodRequest, node: NodeState) -> PodRequest:
    far = out_of_reach(state.card for state in node.cards)
    if pod.filter.uuids and set(pod.filter.uuids) <= set(far):
        raise InputError("--numa strict: this process may use no CPU of any card's NUMA node")
    return replace(pod, filter=replace(pod.filter, exclude_uuids=far))


def _visible_cards(node: NodeState) -> CardFilter:
    """A filter for the cards that the user's or a batch system's CUDA_VISIBLE_DEVICES allows."""
    cards = [state.card for state in node.cards]
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is not None:
        cards = [_card_named(name.strip(), cards) for name in names.split(",")]
    return CardFilter(uuids=tuple(card.uuid for card in cards))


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
