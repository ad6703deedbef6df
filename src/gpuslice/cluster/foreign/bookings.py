"""One node's foreign pods as bookings on its cards. One whose card is unknown closes the node."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import cycle

from msgspec import Struct
from msgspec.structs import replace

from gpuslice.cluster.foreign.nodes import MADE_UP, OURS, DeviceId, NodeCards
from gpuslice.cluster.foreign.pods import ForeignPod
from gpuslice.cluster.foreign.records import Claim
from gpuslice.core.ledger.states import Booking
from gpuslice.core.model.cards import Card
from gpuslice.core.model.grants import Grant, grant_for, instance_grant, possible_grants
from gpuslice.core.model.mig import Instance, named_mib
from gpuslice.core.model.requests import Request
from gpuslice.dialects.dra.devices import COMPUTE, MEMORY, grant_of, memory_quantity
from gpuslice.kube.claims import DRIVER

# Starts the stand-in for a card that is not known. The pods of one KAI group share theirs.
UNKNOWN_CARD = f"{MADE_UP}unknown-"

_NO_RECORD = {
    "hami": "it has no hami.io/vgpu-devices-allocated for every card that it asks for",
    "kai": "it has no runai-gpu-group label for every card that it asks for",
    "tencent": "it has no tencent.com/predicate-gpu-idx annotation for every card that it asks for",
    "aliyun": "it has no ALIYUN_COM_GPU_MEM_IDX annotation",
    "volcano": "it has no volcano.sh/vgpu-ids-new or gpu-index for every card that it asks for",
    "koordinator": "it has no scheduling.koordinator.sh/device-allocated annotation",
    "nvidia": "NVIDIA's device plugin does not record which card it gave",
}
_ON_MIG = "nothing says which MIG instance it has"
_NO_CARD = Card(index=0, uuid="", model="unknown", total_mib=None)


class Holding(Struct, frozen=True):
    booking: Booking
    system: str
    # Why some of what it holds is shown on no card.
    doubt: str | None = None
    # Percentages of cards whose size is unknown, by UUID.
    percents: dict[str, int | Fraction] = {}
    carried_by: str | None = None


class _Unknown(Exception):
    pass


class _UnknownInstance(_Unknown):
    """The pod's MIG instance is not known. The node's cards outside MIG mode stay open."""


def holdings(
    node: str, cards: NodeCards, foreign_pods: Mapping[str, ForeignPod]
) -> dict[str, Holding]:
    finder = _Finder(node, cards, foreign_pods)
    return {key: _holding(node, key, each, finder) for key, each in foreign_pods.items()}


def _holding(node: str, key: str, foreign: ForeignPod, finder: "_Finder") -> Holding:
    grants: list[Grant] = []
    percents: dict[str, int | Fraction] = {}
    unknown = foreign.unreadable
    on_any_card, on_any_instance = unknown is not None, False
    for claim in finder.claims_of(key, foreign):
        try:
            grant, card = finder.grant_of(claim, foreign)
        except _Unknown as why:
            # It is on no card of the ledger, and still counts against its quota.
            unknown = str(why)
            on_any_instance |= isinstance(why, _UnknownInstance)
            on_any_card |= not isinstance(why, _UnknownInstance)
            name = f"{key}-{len(grants)}" if claim.group is None else claim.group
            card = replace(finder.largest, uuid=f"{UNKNOWN_CARD}{name}", mig=False, profiles=())
            grant = grant_for(_as_share(claim.request), card)
        grants.append(grant)
        if card.total_mib is None and claim.request.memory_percent:
            percents[card.uuid] = percents.get(card.uuid, 0) + claim.request.memory_percent
    booking = Booking(
        owner=foreign.owner,
        node=node,
        grants=tuple(grants),
        cards_unknown=on_any_card,
        instances_unknown=on_any_instance,
        namespace=foreign.namespace,
        traits=foreign.traits,
    )
    return Holding(booking, foreign.system, unknown, percents, foreign.carried_by)


def _as_share(request: Request) -> Request:
    return replace(request, memory_mib=named_mib(request.profile)) if request.profile else request


class _Finder:
    def __init__(self, name: str, node: NodeCards, foreign_pods: Mapping[str, ForeignPod]) -> None:
        self.largest = max(node.cards, key=lambda card: card.total_mib or 0, default=_NO_CARD)
        self._name, self._node = name, node
        self._by_name: dict[str | int, Card] = {card.uuid: card for card in node.cards}
        self._by_name |= {card.device_number: card for card in node.cards}
        # If more cards are held than there are, some card is held twice.
        named_cards = {claim.card for each in foreign_pods.values() for claim in each.claims}
        spare = [card for card in node.cards if not card.mig] or node.cards
        self._spare = cycle(sorted(spare, key=lambda card: card.device_number in named_cards))
        self._groups: dict[str, Card] = {}
        self._devices = {
            device: (card, instance)
            for card in node.cards
            for instance in card.instances
            for device in instance.devices
        }
        self._first_devices: dict[Instance, str] = {}
        self._spare_instances: dict[str | None, Iterator[Grant]] = {}
        if not node.anonymous:
            # Early releases of KAI wrote an index where later ones write the UUID.
            named = {name: card for card in node.cards for name in (card.uuid, str(card.index))}
            reserved = (foreign.reserves for foreign in foreign_pods.values() if foreign.reserves)
            self._groups = {group: named[name] for group, name in reserved if name in named}

    def claims_of(self, key: str, foreign: ForeignPod) -> Iterator[Claim]:
        """The pod's claims, with the cards that our agent located for pods of NVIDIA's plugin."""
        located = self._node.located.get(key, {})
        if foreign.system == "volcano":
            yield from map(self._in_mib, foreign.claims)
            return
        if foreign.system != "nvidia":
            yield from foreign.claims
            # Beside Koordinator, NVIDIA's plugin chooses too, and either choice may be in force.
            recorded = {
                self._by_name.get(claim.card) for claim in foreign.claims if claim.card is not None
            }
            for container, uuids in located.items():
                others = (uuid for uuid in uuids if self._by_name.get(uuid) not in recorded)
                yield from (Claim(Request(container=container), uuid) for uuid in others)
            return
        done = set()
        for claim in foreign.claims:
            container = claim.request.container
            if claim.device or container not in located:
                yield claim
            elif container not in done:
                done.add(container)
                yield from (Claim(claim.request, uuid) for uuid in located[container])

    def _in_mib(self, claim: Claim) -> Claim:
        if (size := claim.request.memory_mib) is None or claim.device:
            return claim
        request = replace(claim.request, memory_mib=size * self._node.volcano_factor)
        return replace(claim, request=request)

    def grant_of(self, claim: Claim, foreign: ForeignPod) -> tuple[Grant, Card]:
        if claim.device is not None:
            if claim.device[0] == DRIVER:
                return self._ours(claim.request, *claim.device[1:])
            claim = self._published(claim.request, claim.device)
        request = claim.request
        if self._node.single_profile and foreign.system == "nvidia" and not request.mig:
            request = replace(request, mig=True, profile=self._node.single_profile)
        if isinstance(claim.card, str) and claim.card in self._devices:
            card, instance = self._devices[claim.card]
            instance = replace(instance, unusable=False)
            if self._first_devices.setdefault(instance, claim.card) != claim.card:
                # Another of its compute instances has been counted, for all of it.
                instance = replace(instance, memory_mib=0, compute=0, size=0)
            return instance_grant(request, card, instance), card
        if request.mig and claim.card is not None:
            raise _UnknownInstance(f"its device {claim.card} is not among its node's instances")
        if request.mig:
            grant = self._any_instance(request)
            return replace(grant, container=request.container, role=request.role), self._by_name[
                grant.uuid
            ]
        card = self._card_of(claim, foreign)
        if card.mig:
            raise _UnknownInstance(_ON_MIG)
        return grant_for(request, card), card

    def _published(self, request: Request, device: DeviceId) -> Claim:
        """Another driver's names for the cards are its own, so only its slice can give the UUID."""
        found = self._node.published.get(device)
        if found is None:
            raise _Unknown(
                f"no ResourceSlice of {device[0]} on its node has its device {device[2]}"
            )
        if (instance := found.instance) is not None and instance.to_be_made:
            request = replace(request, memory_mib=instance.memory_mib, compute=instance.compute)
        elif instance is not None:
            request = replace(request, mig=True, profile=instance.profile)
        return Claim(request, found.uuid)

    def _ours(self, request: Request, pool: str, device: str) -> tuple[Grant, Card]:
        cards = self._node.cards if (self._node.source, pool) == (OURS, self._name) else ()
        consumed = {MEMORY: memory_quantity(request.memory_mib or 0), COMPUTE: str(request.compute)}
        if (grant := grant_of(device, cards, consumed, request.container)) is None:
            raise _Unknown(f"its device {pool}/{device} is not in its node's gpuslice inventory")
        card = self._by_name[grant.uuid]
        if card.mig and grant.mig is None:
            raise _UnknownInstance(_ON_MIG)
        return grant, card

    def _any_instance(self, request: Request) -> Grant:
        """Guesses a fixed instance for the request, but not where our agent finds the real one."""
        if self._node.time_sliced:
            raise _UnknownInstance(
                "its MIG instance may be time-sliced, and shared with other pods"
            )
        if request.profile not in self._spare_instances:
            fixed = (replace(card, profiles=()) for card in self._node.cards)
            alike = [grant for card in fixed for grant in possible_grants(request, card)]
            self._spare_instances[request.profile] = cycle(alike)
        grant = next(self._spare_instances[request.profile], None)
        if grant is None or self._node.source == OURS:
            raise _UnknownInstance(_ON_MIG)
        return grant

    def _card_of(self, claim: Claim, foreign: ForeignPod) -> Card:
        node = self._node
        if not node.cards:
            raise _Unknown("nothing records the cards of its node")
        if claim.index is not None:
            if found := next((card for card in node.cards if card.index == claim.index), None):
                return found
            raise _Unknown(f"its card {claim.index} is not among those recorded for its node")
        # Where cards have no names, KAI's group still tells which pods are on one.
        if claim.card is not None and not (claim.group and node.anonymous):
            if claim.card not in self._by_name:
                raise _Unknown(f"its card {claim.card} is not among those recorded for its node")
            return self._by_name[claim.card]
        if foreign.system == "nvidia" and node.time_sliced:
            raise _Unknown("its card is time-sliced, with no memory set aside for any pod")
        if len(node.cards) == 1:
            return node.cards[0]
        if claim.group is not None:
            if claim.group not in self._groups:
                self._groups[claim.group] = self._any_spare(
                    "no reservation pod says which card its group is on"
                )
            return self._groups[claim.group]
        if foreign.system == "nvidia":
            return self._any_spare(_NO_RECORD[foreign.system])
        raise _Unknown(_NO_RECORD[foreign.system])

    def _any_spare(self, otherwise: str) -> Card:
        if not self._node.anonymous:
            raise _Unknown(otherwise)
        return next(self._spare)
