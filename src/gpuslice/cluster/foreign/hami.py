"""HAMi's annotations, in each encoding that its releases have used."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.hardware.models import capability_of
from gpuslice.kube.objects import KubeNode, moment

REGISTERS = ("hami.io/node-nvidia-register", "4pd.io/node-nvidia-register")
ALLOCATED = "hami.io/vgpu-devices-allocated"
ALLOCATED_AT_FIRST = "4pd.io/vgpu-ids-new"
CORDON = "hami.io/device-cordon"

_HANDSHAKES = ("hami.io/node-handshake", "4pd.io/node-handshake")
_ASKED = re.compile(r"Requesting_([0-9]{4})[.-]([0-9]{2})[.-]([0-9]{2} [0-9:]{8})")
_PATIENCE = timedelta(seconds=60)

_Number = Annotated[int, Meta(ge=0, lt=1 << 31)]
# A MIG instance has its place after the card's UUID, in brackets.
_DEVICE = re.compile(r"([^,\[]+)(?:\[[^,]*\])?,[^,]*,([0-9]{1,9}),([0-9]{1,9})(,.*)?")


class _Registered(Struct):
    """One card in HAMi's node annotation. The JSON form leaves out whatever is 0 or false."""

    id: Annotated[str, Meta(min_length=1)]
    devmem: _Number = 0
    type: str = ""
    numa: int = 0
    index: _Number = 0
    mode: str = ""
    health: bool = False


class Allocated(Struct, frozen=True):
    uuid: str
    memory_mib: int
    cores: int


def registered_cards(text: str) -> tuple[Card, ...]:
    try:
        if _is_json(text):
            entries = msgspec.json.decode(text, type=list[_Registered])
        else:
            entries = [_from_fields(entry.split(",")) for entry in _parts(text)]
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(str(error)) from error
    if len({entry.id for entry in entries}) < len(entries):
        raise InputError("it lists a card twice")
    indexed = len({entry.index for entry in entries}) == len(entries)
    return tuple(_card(entry, entry.index if indexed else at) for at, entry in enumerate(entries))


def with_outages(cards: tuple[Card, ...], node: KubeNode, register: str) -> tuple[Card, ...]:
    """The registered cards, with the node's cordons and the state of its device plugin."""
    cordoned = {each.strip() for each in node.metadata.annotations.get(CORDON, "").split(",")}
    # The releases that register in JSON no longer answer the handshake, so theirs is always stale.
    is_silent = not _is_json(register) and _is_silent(node)
    fault = "HAMi's device plugin has stopped answering its scheduler" if is_silent else None
    if cordoned == {""} and not is_silent:
        return cards
    return tuple(replace(c, fault=c.fault or fault, cordoned=c.uuid in cordoned) for c in cards)


def _is_silent(node: KubeNode) -> bool:
    """Whether HAMi's scheduler has given the node up, or would by kubelet's last heartbeat."""
    handshake = next(filter(None, map(node.metadata.annotations.get, _HANDSHAKES)), "")
    if (asked := _ASKED.fullmatch(handshake)) and (ready := node.status.ready):
        now = moment(ready.last_heartbeat_time)
        with suppress(ValueError):
            then = datetime.fromisoformat("-".join(asked.groups())).replace(tzinfo=UTC)
            return now is not None and now - then > _PATIENCE
    return handshake.startswith("Deleted")


def _is_json(register: str) -> bool:
    return register.lstrip().startswith("[")


def _from_fields(fields: list[str]) -> _Registered:
    if not 6 <= len(fields) <= 9:
        raise InputError(f"{','.join(fields)[:80]!r} does not have the 7 or 9 fields of a card")
    named = {"id": fields[0], "devmem": fields[2], "type": fields[4]}
    numa, health = fields[5:7] if len(fields) > 6 else ("-1", fields[5])
    named |= {"numa": numa, "health": health}
    named |= dict(zip(("index", "mode"), fields[7:], strict=False))
    return msgspec.convert(named, _Registered, strict=False)


def _card(entry: _Registered, index: int) -> Card:
    # Most releases put the maker before the card's own name.
    model = re.sub(r"^NVIDIA-(?=.* )", "", entry.type) or "unknown"
    return Card(
        index=index,
        uuid=entry.id,
        model=model,
        total_mib=entry.devmem or None,
        numa=entry.numa if entry.numa >= 0 else None,
        mig=entry.mode == "mig",
        capability=capability_of(model),
        fault=None if entry.health else "HAMi's record says that it is not healthy",
    )


def allocated_cards(text: str) -> list[list[Allocated]]:
    """Parses HAMi's pod annotation into a list of cards for each container in it."""
    return [
        # Some releases write `,,0,0` for a container without a card.
        [_allocated(entry) for entry in _parts(container) if entry != ",,0,0"]
        for container in text.strip().removesuffix(";").split(";")
    ]


def _allocated(entry: str) -> Allocated:
    match = _DEVICE.fullmatch(entry)
    if not match:
        raise InputError(f"HAMi's record has {entry[:80]!r}, which is not UUID,type,MiB,cores")
    return Allocated(match[1], int(match[2]), int(match[3]))


def _parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(":") if part.strip()]
