"""This machine as a node, with its live runs booked on it."""

import socket

from msgspec.structs import replace

from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import Node
from gpuslice.hardware import faults
from gpuslice.hardware.driver import nvml
from gpuslice.hardware.unmanaged import with_unmanaged
from gpuslice.local.state import Run


def survey(runs: list[Run]) -> tuple[Node, dict[str, Booking]]:
    """Reads this machine's cards, and makes a booking of each run. Call inside an NVML session."""
    grants = {run.key: run.record.grants for run in runs}
    owners = {pid: run.key for run in runs for pid in run.pids}
    unseen = [run.key for run in runs if 0 in run.pids]
    cards = tuple(
        replace(
            with_unmanaged(reading, grants, owners.get, unseen),
            fault=faults.NEEDS_RESET if reading.needs_reset else None,
        )
        for reading in nvml.read_cards()
    )
    node = Node(socket.gethostname(), cards)
    return node, {
        run.key: Booking(owner=run.record.owner, node=node.name, grants=run.record.grants)
        for run in runs
    }
