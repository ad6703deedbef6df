"""Each card with its tenants: bookings from the ledger, and usage from the agents."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from gpuslice.cluster.foreign.nodes import OURS, known_uuid
from gpuslice.cluster.holdings import key_of
from gpuslice.cluster.resizing.progress import progress
from gpuslice.core.ledger.ledger import Ledger
from gpuslice.core.ledger.states import Booking, CardState
from gpuslice.core.model.cards import Card, Node
from gpuslice.core.model.grants import by_card, shares
from gpuslice.core.model.names import natural
from gpuslice.core.model.requests import Role
from gpuslice.core.model.resizes import Stage
from gpuslice.core.model.usage import CardUsage
from gpuslice.kube.objects import moment
from gpuslice.views.overview.report import CardView, TenantState, TenantView
from gpuslice.views.overview.sizing import resize_command, suggest_size
from gpuslice.views.overview.snapshot import Snapshot

_Place = tuple[str, str]  # a node, and a card's UUID
_Holder = tuple[str, str]  # a booking's key, and a container


def card_views(
    snapshot: Snapshot, patience_seconds: int, only_on: str | None = None
) -> list[CardView]:
    cluster = snapshot.cluster
    names = [name for name in cluster.nodes if only_on in (None, name)]
    bookings = {
        key: booking
        for key, booking in cluster.bookings.items()
        if booking.grants and not booking.waiting and only_on in (None, booking.node)
    }
    tenants = _booked_tenants(snapshot, bookings)
    # Not `cluster.nodes`, which leaves out the cards that another system still gives.
    ledger = Ledger((Node(name, cluster.cards_of(name).cards) for name in names), bookings)
    doubted = {each.node for each in cluster.bookings.values() if each.cards_unknown}
    views = []
    holders: dict[_Holder, list[tuple[Card, TenantView]]] = defaultdict(list)
    for node in ledger.states():
        measured = snapshot.usage.get(node.name)
        usages = {each.uuid: each for each in measured.cards} if measured else {}
        for state in node.cards:
            card = state.card
            on_card = tenants.get((node.name, card.uuid), {})
            usage = usages.get(card.uuid) or CardUsage(uuid=card.uuid)
            _add_usage(on_card, usage, bookings)
            for holder, view in on_card.items():
                holders[holder].append((card, view))
            views.append(_card_view(snapshot, node.name, state, usage, list(on_card.values())))
            if node.name in doubted:
                views[-1].in_doubt = True
                if not (state.oversold or views[-1].out_of_service):
                    views[-1].free_mib = None
    unsettled = _unsettled(snapshot, patience_seconds)
    pods = {key_of(pod): pod for pod in cluster.pods}
    for holder, held in holders.items():
        size = suggest_size(held, bookings[holder[0]].grants, patience_seconds)
        if size is not None and holder not in unsettled:
            command = resize_command(pods.get(holder[0]) or snapshot.resizable.get(holder[0]), size)
            for _, view in held:
                view.suggested_mib, view.resize_command = size, command
    return views


def _unsettled(snapshot: Snapshot, patience_seconds: int) -> set[_Holder]:
    """Containers that restart, and may never have got as far as their real work."""
    found = set()
    for pod in snapshot.cluster.pods:
        for status in (*pod.status.init_container_statuses, *pod.status.container_statuses):
            if status.restart_count:
                since = status.state.running and moment(status.state.running.started_at)
                if not (
                    since
                    and snapshot.at
                    and (snapshot.at - since).total_seconds() >= patience_seconds
                ):
                    found.add((pod.metadata.uid, status.name))
    return found


def _booked_tenants(
    snapshot: Snapshot, bookings: Mapping[str, Booking]
) -> dict[_Place, dict[_Holder, TenantView]]:
    cluster = snapshot.cluster
    present = {key_of(pod) for pod in cluster.pods if not pod.finished}
    resizes = {key_of(pod): resize for pod in cluster.pods if (resize := progress(pod))}
    resizes |= snapshot.resizes
    found: dict[_Place, dict[_Holder, TenantView]] = defaultdict(dict)
    for key, booking in sorted(bookings.items(), key=lambda item: natural(item[1].owner)):
        system = cluster.holdings[key].system if key in cluster.holdings else OURS
        gone = booking.node in cluster.kube_nodes and key not in present
        for uuid, view in _views_of(booking, system, gone):
            found[booking.node, uuid][key, view.container] = view
            if (resize := resizes.get(key)) and resize.stage is not Stage.DONE:
                view.resize = resize
                view.limit_mib = resize.limit.memory_mib if resize.limit else view.limit_mib
    return found


def _views_of(booking: Booking, system: str, gone: bool) -> Iterator[tuple[str, TenantView]]:
    for uuid, grants in by_card(booking.grants).items():
        for container, share in shares(grants).items():
            view = TenantView(
                owner=booking.owner,
                namespace=booking.namespace or None,
                container=container,
                role=share.role.value,
                system=system,
                state=TenantState.LINGERING if gone else TenantState.BOOKED,
                whole=share.whole,
                mig=list(share.profiles),
                limit_mib=share.limit_mib,
                booked_mib=None if share.limit_mib is None else share.booked_mib,
                booked_compute=share.booked_compute,
            )
            yield uuid, view


def _add_usage(
    tenants: dict[_Holder, TenantView], usage: CardUsage, bookings: Mapping[str, Booking]
) -> None:
    for used in usage.tenants:
        # A shared claim is booked on one of its pods, which need not be the agent's choice.
        users = [
            each for each in ((used.uid, used.container), *used.sharers) if each[0] in bookings
        ]
        if not users:
            continue
        holder = next((each for each in users if each in tenants), users[0])
        if holder not in tenants and used.used_mib:
            tenants[holder] = _trespasser(bookings[holder[0]], holder[1])
        if view := tenants.get(holder):
            view.used_mib, view.peak_mib = used.used_mib, used.peak_mib
            view.used_compute, view.peak_compute = used.compute, used.peak_compute
            view.refused_allocations, view.measured_seconds = used.refused, used.seconds
            if view.role != Role.INIT.value:  # it has ended by the time that its pod runs
                view.idle_seconds, view.idle = used.idle_seconds, used.idle


def _trespasser(booking: Booking, container: str) -> TenantView:
    return TenantView(
        owner=booking.owner,
        namespace=booking.namespace or None,
        container=container,
        role=Role.APP.value,
        system=OURS,
        state=TenantState.TRESPASSING,
        whole=False,
        mig=[],
        limit_mib=0,
        booked_mib=0,
    )


def _card_view(
    snapshot: Snapshot, node: str, state: CardState, usage: CardUsage, tenants: list[TenantView]
) -> CardView:
    card, closed = state.card, snapshot.cluster.closed.get(node)
    return CardView(
        node=node,
        index=card.index,
        uuid=known_uuid(card),
        model=card.model,
        numa=card.numa,
        mig=card.mig_kind,
        total_mib=card.total_mib,
        bookable_mib=card.bookable_mib,
        booked_mib=state.booked_mib,
        free_mib=state.free_in_service_mib(closed is not None),
        unmanaged_mib=card.unmanaged_mib,
        used_mib=usage.used_mib,
        booked_compute=state.booked.compute,
        used_compute=usage.compute,
        oversold=state.oversold,
        fault=card.fault,
        cordoned=card.cordoned,
        node_closed=closed,
        agent_silent=node in snapshot.silent,
        tenants=tenants,
        unlimited=[each for each in snapshot.unlimited if each.card == card.index],
    )
