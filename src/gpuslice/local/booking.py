"""Booking cards for one command, at once or after those that came before it."""

import os
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gpuslice.core.cards import Card
from gpuslice.core.errors import InputError
from gpuslice.core.grants import Grants
from gpuslice.core.ledger import CardState, Ledger, NodeState
from gpuslice.core.placement import place
from gpuslice.core.policies import DEFAULT_POLICY, policy_named
from gpuslice.core.refusals import explain
from gpuslice.core.requests import CardFilter, PodRequest, Request
from gpuslice.core.units import counted
from gpuslice.hardware import nvml
from gpuslice.local.machine import survey
from gpuslice.local.state import Claim, Run, RunRecord, State

_POLL_SECONDS = 0.1
_POLICY = policy_named(DEFAULT_POLICY)


class NoRoom(Exception):
    pass


def book(
    state: State, request: Request, on_wait: Callable[[str], None] | None
) -> tuple[Claim, Grants]:
    """Waits if `on_wait` is given, and tells it why. Otherwise raises NoRoom."""
    with nvml.session():
        with state.locked():
            runs = state.runs()
            node = _node_state(runs)
            pod = PodRequest(requests=(request,), filter=_visible_cards(node))
            _refuse_if_hopeless(node, pod)
            record = RunRecord(
                turn=max((run.record.turn for run in runs), default=0) + 1,
                owner=f"{request.container} (pid {os.getpid()})",
                wanted=pod.filter.uuids,
            )
            outcome = _try(record, pod, runs)
            if isinstance(outcome, str) and on_wait is None:
                raise NoRoom(outcome)
            claim = state.claim()
            claim.write(record if isinstance(outcome, str) else replace(record, grants=outcome))

        if isinstance(outcome, str) and on_wait is not None:
            on_wait(outcome)
        while isinstance(outcome, str):
            time.sleep(_POLL_SECONDS)
            with state.locked():
                outcome = _try(record, pod, state.runs())
                if not isinstance(outcome, str):
                    claim.write(replace(record, grants=outcome))
    return claim, outcome


def _try(record: RunRecord, pod: PodRequest, runs: list[Run]) -> Grants | str:
    """The grants, or why there are none yet."""
    request = pod.requests[0]
    ahead = [run.record for run in runs if _is_ahead(run.record, record)]
    if ahead:
        return (
            f"{request.container} wants {request.describe()}, and is behind "
            f"{counted(len(ahead), 'command')} in the queue; the first is {ahead[0].owner}."
        )
    node = _node_state(runs)
    placement = place([node], pod, _POLICY)
    return placement.grants if placement else explain(request.container, pod, [node])


def _is_ahead(other: RunRecord, own: RunRecord) -> bool:
    """Nobody overtakes, or a stream of small commands would starve a large one."""
    return not other.grants and other.turn < own.turn and bool({*other.wanted} & {*own.wanted})


def _node_state(runs: list[Run]) -> NodeState:
    node, bookings = survey(runs)
    ledger = Ledger([node])
    for key, booking in bookings.items():
        ledger.book(key, booking)
    return ledger.state(node.name)


def _refuse_if_hopeless(node: NodeState, pod: PodRequest) -> None:
    """Such a command would hold up the queue for ever."""
    idle = NodeState(
        node.name, tuple(CardState(replace(state.card, unmanaged_mib=0)) for state in node.cards)
    )
    if place([idle], pod, _POLICY) is None:
        reason = explain(pod.requests[0].container, pod, [node])
        raise NoRoom(f"{reason} It would not fit even if the machine were idle.")


def _visible_cards(node: NodeState) -> CardFilter:
    """A CUDA_VISIBLE_DEVICES set by the user or a batch system narrows the choice."""
    cards = [state.card for state in node.cards]
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is not None:
        cards = [_card_named(name.strip(), cards) for name in names.split(",")]
    return CardFilter(uuids=tuple(card.uuid for card in cards))


def _card_named(name: str, cards: Sequence[Card]) -> Card:
    named = [
        card
        for card in cards
        if name == str(card.index) or (name.startswith("GPU-") and card.uuid.startswith(name))
    ]
    if len(named) != 1:
        raise InputError(
            f"CUDA_VISIBLE_DEVICES holds {name!r}, which is not one of this machine's "
            f"{counted(len(cards), 'card')}; correct it or unset it"
        )
    return named[0]
