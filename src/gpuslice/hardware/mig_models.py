"""MIG profiles by model, for cards that are read from a file. Real cards are asked."""

import uuid
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpuslice.core.model.cards import FULL_COMPUTE
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.mig import Instance, Profile, lay_out
from gpuslice.core.model.mig_candidates import same_profile
from gpuslice.core.model.requests import model_words

# Compute slices, memory slices and starts.
_OF_SEVEN = (
    (1, 1, (0, 1, 2, 3, 4, 5, 6)),
    (1, 2, (0, 2, 4, 6)),
    (2, 2, (0, 2, 4)),
    (3, 4, (0, 4)),
    (4, 4, (0,)),
    (7, 8, (0,)),
)
_OF_FOUR = ((1, 1, (0, 1, 2, 3)), (2, 2, (0, 2)), (4, 4, (0,)))


def _profiles(
    shapes: Sequence[tuple[int, int, tuple[int, ...]]], sizes: Sequence[tuple[int, int]]
) -> tuple[Profile, ...]:
    """A model's profiles. `sizes` has the GB in each name, which overstates it, and the MiB."""
    plain = [
        Profile(
            name=f"{slices}g.{named}gb",
            memory_mib=memory,
            compute=FULL_COMPUTE * slices // shapes[-1][0],
            size=size,
            starts=starts,
            most=len(starts),
        )
        for (slices, size, starts), (named, memory) in zip(shapes, sizes, strict=True)
    ]
    return (*plain, replace(plain[0], name=f"{plain[0].name}+me", most=1))


def _of_seven(*sizes: tuple[int, int]) -> tuple[Profile, ...]:
    eighth, quarter, half, whole = sizes
    return _profiles(_OF_SEVEN, (eighth, quarter, quarter, half, half, whole))


# By a word of the name and the card's total MiB.
MODELS = {
    ("a30", 24576): _profiles(_OF_FOUR, ((6, 5952), (12, 11968), (24, 24000))),
    ("a100", 40960): _of_seven((5, 4864), (10, 9856), (20, 19968), (40, 40192)),
    ("a100", 81920): _of_seven((10, 9728), (20, 19968), (40, 40192), (80, 80384)),
    ("h100", 81559): _of_seven((10, 9984), (20, 20096), (40, 40448), (80, 81152)),
    ("h200", 143771): _of_seven((18, 16384), (35, 33024), (71, 71168), (141, 143360)),
}
KNOWN = "A30, A100 40GB and 80GB, H100 80GB and H200"
IDLE_INSTANCE_MIB = 256  # an instance with no process shows some tens of MiB in use
_SAME_AS = {"a800": "a100", "h800": "h100"}
_SIZE_TOLERANCE = 50  # a total may be a fiftieth off, as drivers differ


def profiles_of(model: str, total_mib: int | None) -> tuple[Profile, ...]:
    """The built-in MIG profiles of a model, or none if it is not known."""
    words = {_SAME_AS.get(word, word) for word in model_words(model)}
    for (word, size), profiles in MODELS.items():
        if total_mib is None:
            alone = sum(other == word for other, _ in MODELS) == 1
            right_size = alone or f"{round(size / 1024)}gb" in words
        else:
            right_size = abs(total_mib - size) <= size // _SIZE_TOLERANCE
        if word in words and right_size:
            return profiles
    return ()


def laid_out(profiles: Sequence[Profile], names: Sequence[str]) -> list[Instance]:
    wanted = []
    for name in names:
        profile = next((each for each in profiles if same_profile(each.name, name)), None)
        if profile is None:
            choices = ", ".join(each.name for each in profiles)
            raise InputError(f"this model has no profile {name}; it has {choices}")
        wanted.append(profile)
    slices = max((profile.size for profile in profiles), default=0)
    instances = lay_out(wanted) if sum(each.size for each in wanted) <= slices else None
    if instances is None:
        raise InputError(f"the instances {', '.join(names[:9])} do not fit on one card together")
    return instances


def fit_together(profiles: Sequence[Profile], names: Sequence[str]) -> bool:
    try:
        laid_out(profiles, names)
    except InputError:
        return False
    return True


def with_devices(instances: Iterable[Instance], card: str) -> tuple[Instance, ...]:
    """The instances with made-up device UUIDs, which are the same every time."""
    return tuple(
        replace(each, devices=(f"MIG-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{each.start}.{card}')}",))
        for each in instances
    )
