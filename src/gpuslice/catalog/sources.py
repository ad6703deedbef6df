"""All that is known of the clouds: the newest readable file of each, and the built-in tables."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpuslice.catalog.built_in import CLOUDS, built_in
from gpuslice.catalog.cache import FILE_NAME, cache_folder, listing_in
from gpuslice.catalog.machines import Machine
from gpuslice.catalog.skypilot import Listing
from gpuslice.core.model.errors import InputError
from gpuslice.core.model.units import counted


@dataclass(frozen=True)
class Source:
    path: Path
    written_at: float


@dataclass
class Catalog:
    machines: list[Machine] = field(default_factory=list)
    sources: dict[str, Source] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def find_sources(folder: Path | None) -> dict[str, list[Source]]:
    """For each cloud that is known, its files with the newest first."""
    if folder is not None:
        paths = sorted(folder.glob(f"*/{FILE_NAME}"))
        if not paths:
            cause = f"holds no CLOUD/{FILE_NAME}" if folder.is_dir() else "is not a folder"
            raise InputError(f"{folder}: {cause}; give one such as ~/.sky/catalogs/v8")
    else:
        paths = []
        skypilots = Path(os.path.expanduser("~/.sky/catalogs"))  # noqa: PTH111  # HOME may be unset
        for base, pattern in (cache_folder(), "*"), (skypilots, "v*/*"):
            with suppress(OSError):
                paths += sorted(base.glob(f"{pattern}/{FILE_NAME}"))
    found: dict[str, list[Source]] = defaultdict(list, {cloud: [] for cloud in CLOUDS})
    for path in paths:
        with suppress(FileNotFoundError):
            found[path.parent.name.lower()].append(Source(path, path.stat().st_mtime))
    return {cloud: sorted(found[cloud], key=lambda s: -s.written_at) for cloud in sorted(found)}


def load(sources: dict[str, list[Source]], named_by_user: bool) -> Catalog:
    """Loads each cloud's newest readable file. An unreadable one is an error if it was named."""
    catalog = Catalog()
    for cloud, candidates in sources.items():
        machines: list[Machine] = []
        for source in candidates:
            try:
                listing = listing_in(source.path, cloud)
            except (InputError, OSError) as error:
                if named_by_user:
                    raise
                catalog.notes.append(f"{error}. It is not used; --refresh gets a new one")
                continue
            if lack := _lack(listing, named_by_user):
                catalog.notes.append(f"{source.path}: {lack}")
            if machines := listing.machines:
                catalog.sources[cloud] = source
                break
        listed = {machine.instance_type for machine in machines}
        catalog.machines += machines
        catalog.machines += [each for name, each in built_in(cloud).items() if name not in listed]
    return catalog


def _lack(listing: Listing, named_by_user: bool) -> str | None:
    if listing.flaw:
        return f"{listing.flaw}; the rest is used"
    if listing.uncounted:
        return f"{counted(listing.uncounted, 'row')} with a GPU and no AcceleratorCount left out"
    return "lists no GPU" if named_by_user and not listing.machines else None
