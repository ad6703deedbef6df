"""This machine as a node, with its live jobs booked on it."""

import socket
from collections import defaultdict

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking, NodeState
from gpuslice.core.model.cards import Node
from gpuslice.core.model.grants import Grants
from gpuslice.hardware import faults
from gpuslice.hardware.driver import nvml
from gpuslice.hardware.unmanaged import with_unmanaged
from gpuslice.local.store.marks import Mark, marks_of
from gpuslice.local.store.records import Run
from gpuslice.local.store.state import State


class Machine(Struct, frozen=True):
    node: Node
    runs: list[Run]
    readings: list[nvml.Reading]
    marks: set[Mark]
    elsewhere: dict[tuple[int, int], Grants]  # jobs that only marks show, by user's bits and tag

    def bookings(self) -> dict[str, Booking]:
        named = {run.key: (run.label, run.record.grants) for run in self.runs} | {
            f"elsewhere-{user}-{tag}": (f"a job in another state folder ({tag:04x})", grants)
            for (user, tag), grants in self.elsewhere.items()
        }
        return {
            key: Booking(owner=owner, node=self.node.name, grants=grants)
            for key, (owner, grants) in named.items()
        }

    def node_state(self) -> NodeState:
        booked = {key: each for key, each in self.bookings().items() if each.grants}
        return Ledger([self.node], booked).state(self.node.name)


def survey(state: State, runs: list[Run] | None = None) -> Machine:
    """Reads the jobs, their marks and the cards. Call inside an NVML session."""
    runs = state.runs() if runs is None else runs
    marks = state.device.marks()  # second, since a job's marks go before its record does
    grants = {run.key: run.record.grants for run in runs if run.record.grants}
    owners = {pid: run.key for run in runs for pid in run.pids}
    unseen = [run.key for run in runs if 0 in run.pids]
    readings = nvml.read_cards()
    cards = tuple(
        replace(
            with_unmanaged(reading, grants, owners.get, unseen),
            fault=faults.NEEDS_RESET if reading.needs_reset else None,
        )
        for reading in readings
    )

    strays = set(marks)
    for run in runs:
        if run.record.job and run.record.job.mark is not None:
            strays -= marks_of(run.record.grants, cards, run.uid, run.record.job.mark)
    by_number = {card.device_number: card for card in cards}
    elsewhere: dict[tuple[int, int], Grants] = defaultdict(tuple)
    for mark in sorted(strays):
        if mark.card in by_number:
            elsewhere[mark.user, mark.tag] += (mark.grant(by_number[mark.card]),)
    return Machine(Node(socket.gethostname(), cards), runs, readings, marks, dict(elsewhere))
