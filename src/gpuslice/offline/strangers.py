"""Bound pods that ask for an accelerator in a way that no dialect reads."""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from gpuslice.cluster.foreign.hami import ALLOCATED
from gpuslice.cluster.foreign.nodes import OURS
from gpuslice.cluster.holdings import key_of
from gpuslice.cluster.state import ClusterState
from gpuslice.core.ledger.states import Booking
from gpuslice.dialects.stray import Stray, strays
from gpuslice.kube.objects import Pod


class Stranger(NamedTuple):
    owner: str
    node: str
    stray: Stray


@dataclass
class Strangers:
    found: dict[str, Stranger] = field(default_factory=dict)  # by pod

    def see(self, pod: Pod, is_read: bool) -> None:
        """`is_read` if it also has a request that we read, beside which an option adds nothing."""
        if not (unread := strays(pod)):
            return
        unread = [each for each in unread if each.is_amount or not is_read]
        if is_read and ALLOCATED in pod.metadata.annotations:  # HAMi's resources can be renamed
            unread = [each for each in unread if not each.may_hold_our_cards]
        if unread:
            stray = max(unread, key=lambda e: (e.may_hold_our_cards, not e.is_passed_through))
            self.found[key_of(pod)] = Stranger(pod.full_name, pod.spec.node_name, stray)

    def forget_our_vms(self, cluster: ClusterState) -> None:
        """Our agent hands those devices out itself, and leaves them out of its inventory."""
        self.found = {
            key: each
            for key, each in self.found.items()
            if not (each.stray.is_passed_through and each.node in cluster.kubelets)
        }

    def closing(self, cluster: ClusterState) -> dict[str, Booking]:
        """The bookings of those that may hold a card where no agent measures what is in use."""
        return {
            key: replace(cluster.bookings[key], cards_unknown=True)
            for key, each in self.found.items()
            if each.stray.may_hold_our_cards
            and key in cluster.bookings
            and (record := cluster.records.get(each.node)) is not None
            and record.source != OURS
        }

    def notes(self, cluster: ClusterState) -> list[str]:
        near = [each for each in self.found.values() if cluster.cards_of(each.node).cards]
        if not near:
            return []
        others = f" and of {len(near) - 1} more" if len(near) > 1 else ""
        return [
            f"a request of pod {near[0].owner}{others} is not read; `gpuslice audit` says which"
        ]
