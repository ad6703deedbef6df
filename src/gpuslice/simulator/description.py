"""The `cards` file, which native/simdriver/machine/machine.c reads."""

from collections.abc import Iterator, Sequence

from gpuslice.core.model.cards import Card
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.mig import Profile
from gpuslice.core.placing.links import PATHS
from gpuslice.hardware.mig_models import profiles_of

MOST_CARDS = 64  # with their MIG instances

_COMPUTE_MODES = {0: 2, 1: 3}  # prohibited and exclusive, by the tenants they allow
_SWITCH = 0xFF
_MOST_DIRECT_LINKS = 18
_LEVELS = dict(zip(PATHS, (50, 40, 30, 20, 10), strict=True))
# NVML's kinds of profile, by compute slices. Two more have one slice each.
_KINDS = {1: 0, 2: 1, 3: 2, 4: 3, 7: 4}
_WITH_MEDIA, _WITH_DOUBLE_MEMORY = 7, 9


def bus_id(position: int) -> str:
    return f"00000000:{0x1A + position:02X}:00.0"


def describe(cards: Sequence[Card], settings: str) -> str:
    lines = ["gpuslice-sim 4", settings]
    instances: list[str] = []
    for position, card in enumerate(cards):
        total = -1 if card.total_mib is None else card.total_mib
        model = " ".join(card.model.encode("ascii", "replace").decode().split())[:63] or "unknown"
        mode = _COMPUTE_MODES.get(card.max_tenants, 0)
        major, minor = card.capability or (0, 0)
        lines.append(
            f"card {card.uuid} {bus_id(position)} {total} {card.reserved_mib} "
            f"{card.unmanaged_mib} {int(card.mig)} {mode} {major}.{minor} {model}"
        )
        lines += _link_lines(card, cards)
        profiles = (card.profiles or profiles_of(card.model, card.total_mib)) if card.mig else ()
        lines += map(_profile_line, profiles)
        names = [profile.name for profile in profiles]
        instances += (
            f"{position} {names.index(each.profile)} {each.start} {each.profile[0]} {device}"
            for each in card.instances
            for device in each.devices[:1]
            if each.profile in names
        )
    if len(cards) + len(instances) > MOST_CARDS:
        raise InputError(f"a simulated machine has at most {MOST_CARDS} cards and MIG instances")
    lines += (f"instance {number} {text}" for number, text in enumerate(instances, len(cards)))
    return "\n".join([*lines, ""])


def _link_lines(card: Card, cards: Sequence[Card]) -> Iterator[str]:
    row = card.links.split()
    links = {at: row[peer.index] for at, peer in enumerate(cards) if peer.index < len(row)}
    counts = {at: int(link[2:]) for at, link in links.items() if link.startswith("NV")}
    if sum(counts.values()) > _MOST_DIRECT_LINKS:
        counts = {_SWITCH: max(counts.values())}
    yield from (f"link {peer}" for peer, count in counts.items() for _ in range(count))
    yield from (f"way {at} {_LEVELS[link]}" for at, link in links.items() if link in _LEVELS)


def _profile_line(profile: Profile) -> str:
    slices = int(profile.name[0])
    kind = _KINDS.get(slices, 0)
    if slices == 1 and (profile.size > 1 or not profile.is_plain):
        kind = _WITH_DOUBLE_MEMORY if profile.is_plain else _WITH_MEDIA
    starts = sum(1 << start for start in profile.starts)
    return (
        f"profile {kind} {slices} {profile.size} {profile.most} {starts} {profile.memory_mib} "
        f"{profile.name}"
    )
