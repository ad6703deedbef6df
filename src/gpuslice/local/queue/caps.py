"""What the administrator lets each user book at once."""

import os
import stat
import tomllib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gpuslice.core.model import units
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.quotas import ONE_CARD, Allowance, Charge, Metered
from gpuslice.files.reading import read_utf8
from gpuslice.local.durations import seconds_of
from gpuslice.local.store.records import user_name

CAPS_PATH = Path("/etc/gpuslice/caps.toml")


class Cap(Struct, frozen=True):
    """None is no cap."""

    card_parts: int | None = None
    memory_mib: int | None = None
    jobs: int | None = None
    seconds: int | None = None

    def allowances(self, held: Charge) -> tuple[Allowance, ...]:
        limits = {Metered.CARDS: self.card_parts, Metered.MEMORY: self.memory_mib}
        return tuple(
            Allowance("the cap", metered, limit, held.of(metered))
            for metered, limit in limits.items()
            if limit is not None
        )

    def describe(self) -> str:
        amounts = [each.metered.describe(each.limit) for each in self.allowances(Charge())]
        jobs = [] if self.jobs is None else [units.counted(self.jobs, "job")]
        return " and ".join(amounts + jobs)


class Caps(Struct, frozen=True):
    default: Cap = Cap()
    users: dict[str, Cap] = {}

    def of(self, uid: int) -> Cap:
        return self.users.get(str(uid), self.users.get(user_name(uid), self.default))


class _Written(Struct, forbid_unknown_fields=True):
    cards: Annotated[float, Meta(ge=0, le=1000)] | None = None
    memory: str | None = None
    jobs: units.Count | None = None
    time: str | None = None

    def over(self, default: Cap) -> Cap:
        return Cap(
            default.card_parts if self.cards is None else round(self.cards * ONE_CARD),
            default.memory_mib
            if self.memory is None
            else units.capacity_mib(units.as_quantity(self.memory)),
            default.jobs if self.jobs is None else self.jobs,
            default.seconds if self.time is None else seconds_of(self.time),
        )


class _File(Struct, forbid_unknown_fields=True):
    default: _Written = msgspec.field(default_factory=_Written)
    users: dict[str, _Written] = {}


def read_caps(path: Path = CAPS_PATH) -> Caps:
    try:
        real = path.resolve(strict=True)
    except FileNotFoundError:
        return Caps()
    for each in (real, *real.parents, *(folder.resolve() for folder in path.parents)):
        _refuse_unless_roots(each, each.stat(), path)
    text = read_utf8(real).decode() if real.stat().st_size else ""
    try:
        written = msgspec.convert(tomllib.loads(text), _File)
        default = written.default.over(Cap())
        return Caps(default, {user: each.over(default) for user, each in written.users.items()})
    except (ValueError, RecursionError, InputError) as error:
        raise InputError(f"{path}: {error}") from error


def _refuse_unless_roots(each: Path, status: os.stat_result, path: Path) -> None:
    # In a folder like /tmp, others can add entries, but cannot replace root's.
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
    if status.st_uid != 0 or (shared and not sticky):
        raise InputError(
            f"{path} is not trusted, since others than root can write {each}; as root, run "
            f"`chown root {each}; chmod go-w {each}`"
        )
