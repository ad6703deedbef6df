"""What a model's name tells, for cards that are read from a file and cannot be asked."""

import re
from functools import lru_cache

from gpuslice.core.model.requests import model_words

_CAPABILITIES = {
    (3, 7): "k80",
    (6, 0): "p100",
    (6, 1): "p4 p40",
    (7, 0): "v100 v100s",
    (7, 5): "t4 t4g",
    (8, 0): "a100 a800 a30",
    (8, 6): "a2 a10 a10g a16 a40 a4000 a5000 a6000",
    (8, 9): "l2 l4 l20 l40 l40s ada",
    (9, 0): "h20 h100 h200 h800 gh200",
    (10, 0): "b200 gb200",
    (12, 1): "gb10",
}
_BY_WORD = {word: level for level, words in _CAPABILITIES.items() for word in words.split()}

# The GB with which each model is sold, and the total MiB that the driver shows with ECC on, where
# we have seen it.
_SIZES: dict[str, dict[int, int | None]] = {
    "p4": {8: None},
    "k80": {12: None},
    "p100": {12: None, 16: None},
    "v100": {16: 16384, 32: 32768},
    "t4": {16: 15360},
    "t4g": {16: None},
    "a10": {24: 23028},
    "a10g": {24: 23028},
    "a30": {24: 24576},
    "l4": {24: 23034},
    "a40": {48: None},
    "a6000": {48: None},
    "l40": {48: None},
    "l40s": {48: 46068},
    "a100": {40: 40960, 80: 81920},
    "h100": {80: 81559, 94: 95830},
    "gh200": {96: None, 144: None},
    "h200": {141: 143771},
    "b200": {180: 183359},
}
# More than the driver reserves of any card above. The most that we have seen is 768 MiB.
AMPLE_RESERVE_MIB = 1024
_SIZE = re.compile(r"([0-9]{1,4})gi?b")
_PART_OF_A_CARD = re.compile(r"vgpu|grid|mig|[0-9]{1,3}[qcab]")
# ECC takes a sixteenth of some cards, and AWS counts a maker's GB as 10^9 bytes.
_LEAST_OF_NOMINAL, _MOST_OF_NOMINAL = 0.92, 1.01


@lru_cache(maxsize=1024)
def capability_of(model: str) -> tuple[int, int] | None:
    return next((_BY_WORD[word] for word in model_words(model) if word in _BY_WORD), None)


def size_in(name: str) -> int | None:
    """The MiB that a name such as V100-32GB states."""
    found = map(_SIZE.fullmatch, model_words(name))
    return max((1024 * int(each[1]) for each in found if each), default=None)


@lru_cache(maxsize=1024)
def nominal_sizes(model: str) -> tuple[int, ...]:
    """The MiB with which a card of this name may be sold, from the least. Empty if not known."""
    if any(map(_PART_OF_A_CARD.fullmatch, model_words(model))):
        return ()
    stated = size_in(model)
    return (stated,) if stated else tuple(1024 * size for size in _sizes(model))


def is_sold_as(memory_mib: int, nominal_mib: int) -> bool:
    return _LEAST_OF_NOMINAL <= memory_mib / nominal_mib <= _MOST_OF_NOMINAL


def nominal_mib(model: str, memory_mib: int | None) -> int | None:
    """The size with which a card that shows this much is sold. Never book against it."""
    return next((size for size in nominal_sizes(model) if is_sold_as(memory_mib or 0, size)), None)


def driver_mib(model: str) -> int | None:
    """The total that the driver shows for a whole card, if its name settles that."""
    sizes = nominal_sizes(model)
    return _sizes(model).get(sizes[0] // 1024) if len(sizes) == 1 else None


def _sizes(model: str) -> dict[int, int | None]:
    words = (word.removeprefix("rtx") for word in model_words(model))
    return next((_SIZES[word] for word in words if word in _SIZES), {})
