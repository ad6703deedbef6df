"""A running pod's growth as the cycle sees it: a request for the difference, on its own cards."""

from collections.abc import Set
from dataclasses import dataclass

from msgspec.structs import replace

from gpuslice.cluster.holdings import booking_for, key_of
from gpuslice.cluster.queued import QueuedPod, Surroundings
from gpuslice.cluster.quotas import UnreadableQuota
from gpuslice.cluster.waiting import about_promise, about_taken
from gpuslice.core.ledger.standing import Standing
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.grants import Grants, charge
from gpuslice.core.model.requests import CardFilter, Numa, PodRequest, Request, Role
from gpuslice.core.model.sizes import Size, growth, size_of, sized
from gpuslice.core.placing.policies import BEST_FIT
from gpuslice.core.queueing.cycle import Cycle
from gpuslice.core.queueing.waiters import Scope, promise_key
from gpuslice.core.refusals.growth import why_no_growth
from gpuslice.core.refusals.told import joined
from gpuslice.files import stored
from gpuslice.kube.annotations import KEPT_ROOM, KeptRoom
from gpuslice.kube.objects import Pod


def growth_key(uid: str) -> str:
    return f"{uid} (growth)"


@dataclass(slots=True, eq=False, kw_only=True)
class Growth(QueuedPod):
    grants: Grants  # as they are booked now
    wanted: Size

    @classmethod
    def to(
        cls, wanted: Size, pod: Pod, grants: Grants, surroundings: Surroundings, since: float
    ) -> "Growth":
        more, key = growth(grants, wanted)[0], growth_key(key_of(pod))
        request = Request(
            container=more.container,
            role=Role.GROWTH,
            cards=len(grants),
            memory_mib=more.memory_mib,
            compute=more.compute,
        )
        own = CardFilter(uuids=tuple(grant.uuid for grant in grants))
        # Only the pod itself can be evicted, and its growth goes with it.
        standing = Standing(priority=pod.priority, evictable=False)
        return cls(
            key=key,
            request=PodRequest(requests=(request,), filter=own, numa=Numa.NONE, policy=BEST_FIT),
            booking=replace(booking_for(pod, "", ()), exclusive_cpus=0, standing=standing),
            arrival=since,
            preempts=pod.spec.preemption_policy != "Never",
            constraints=key,
            pod=pod,
            surroundings=surroundings,
            grants=grants,
            wanted=wanted,
        )

    def offer(self, offered: Set[str] | None) -> None:
        """It has its node, and is like no other."""

    def scope(self, within: Set[str] | None = None) -> Scope | None:
        node = self.pod.spec.node_name
        if (within is not None and node not in within) or self._obstacle() or self._quota():
            return None
        return Scope(self.request, {node}, needs=self._needs)

    def why_waiting(self, cycle: Cycle) -> str:
        """Sentences that start with "it"."""
        ledger, node = self.surroundings.ledger, self.pod.spec.node_name
        if why := self._obstacle():
            return f"{why}."
        if promise := cycle.promises.get(self.key):
            return about_promise("it", promise, ledger).text
        if why := self._quota():  # which would count the room that is promised to it
            return f"{why}."
        state = ledger.state(node)
        if state.unknown_owners:
            return f"the cards of pod {state.unknown_owners[0]} on {node} are not known."
        if why := why_no_growth(state, growth(self.grants, self.wanted)):
            kept = about_taken((each.booking for each in cycle.promises.values()), {node})
            return joined(why, kept).text
        return "its turn has not come."

    def _obstacle(self) -> str | None:
        around, node = self.surroundings, self.pod.spec.node_name
        own = around.ledger.booking(key_of(self.pod))
        if own is None or own.standing.leaves_at is not None:
            return "it is being evicted"
        if around.ledger.node(node) is None or node not in around.serving():
            return f"the gpuslice agent on {node} is not answering"
        if not around.cluster.kubelets[node].resizes:
            return f"the gpuslice agent on {node} is of a release that cannot resize"
        return None

    def _quota(self) -> str | None:
        node = self.surroundings.ledger.node(self.pod.spec.node_name)
        cards = node.cards if node else ()
        try:
            allowances = self.under_quotas().allowances
        except UnreadableQuota as error:
            return str(error)
        # A part of a card is the larger of two parts, so the difference has no price of its own.
        then = charge(sized(self.grants, size_of(self.grants) | self.wanted), cards)
        more = then.plus(charge(self.grants, cards), -1)
        for each in allowances:
            if not each.admits(more):
                say = each.metered.describe
                return (
                    f"{each.source} allows {say(each.limit)}, of which {say(each.granted)} are "
                    f"granted, and it wants {say(more.of(each.metered))} more"
                )
        return None

    def _needs(self, booking: Booking) -> bool:
        """The pod itself, and its gang, with whose end it would end."""
        own = self.surroundings.ledger.booking(key_of(self.pod))
        gang = own.standing.gang if own else ""
        return booking is own or (bool(gang) and booking.standing.gang == gang)


def kept_for_growth(pod: Pod) -> tuple[str, Booking] | None:
    """The room that the scheduler has noted on a running pod, after its key in a ledger."""
    try:
        kept = stored.decode(pod.metadata.annotations.get(KEPT_ROOM, ""), KeptRoom, "")
    except stored.UnreadableRecord:
        return None
    if kept.uid != growth_key(key_of(pod)):
        return None
    standing = Standing(priority=pod.priority, promised=True, held=kept.hold)
    booking = booking_for(pod, pod.spec.node_name, kept.grants)
    return promise_key(kept.uid), replace(
        booking, exclusive_cpus=0, waiting=True, standing=standing
    )
