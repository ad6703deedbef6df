"""Which GPUs a name means. Whole words count, so A10 is not A100 and L4 is not L40S."""

import re
from collections.abc import Iterable
from functools import lru_cache

from gpuslice.core.model.requests import model_words
from gpuslice.hardware.models import is_sold_as, size_in

_NAME = re.compile(r"[ _.+-]*[A-Za-z0-9][A-Za-z0-9 _.+-]*")
_BRANDS = {"nvidia", "tesla", "geforce"}
# Catalogs write RTXA6000 and RTX6000Ada for what the driver calls RTX A6000 and RTX 6000 Ada.
_JOINED = re.compile(r"([rg]tx)(pro)?(a?\d+)([a-z]*)")


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


@lru_cache(maxsize=4096)
def words(name: str) -> frozenset[str]:
    found: set[str] = set()
    for word in model_words(name):
        joined = _JOINED.fullmatch(word)
        found.update(filter(None, joined.groups()) if joined else [word])
    return frozenset(found - _BRANDS or found)


def means(name: str, model: str, memory_mib: int | None) -> bool:
    """Whether `name` means this model. Memory may meet a size: A100-40GB is an A100 with 40 GiB."""
    missing = words(name) - words(model) - set(model_words(model))
    return all(_is_size_of(word, memory_mib) for word in missing)


def near_matches(name: str, models: Iterable[str]) -> list[str]:
    from difflib import get_close_matches

    spelled = {"".join(w for w in model_words(m) if w not in _BRANDS): m for m in models}
    return [spelled[key] for key in get_close_matches("".join(model_words(name)), spelled, 4)]


def _is_size_of(word: str, memory_mib: int | None) -> bool:
    nominal = size_in(word)
    return bool(nominal and memory_mib and is_sold_as(memory_mib, nominal))
