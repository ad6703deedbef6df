"""What `show-gpus` finds and prints, and what it says when nothing matches."""

import time
from collections import Counter
from pathlib import Path

import msgspec

from gpuslice.catalog import names
from gpuslice.catalog.search import Offering, Wish, is_in, offerings, one_of_each_gpu
from gpuslice.catalog.sources import Catalog, find_sources, load
from gpuslice.cli.output import Format, say
from gpuslice.cli.own_cards import OwnCard, OwnCards
from gpuslice.cli.render import show_gpus_tables as tables
from gpuslice.cli.render.top_report import text_width
from gpuslice.core.model.errors import InputError

_MOST_NAMED = 12
_MOST_CLOUDS_NAMED = 4


def read_catalog(folder: Path | None, clouds: list[str], wish: Wish) -> Catalog:
    sources = find_sources(folder)
    if unknown := [cloud for cloud in clouds if cloud not in sources]:
        more = "" if folder else "; --refresh downloads others"
        raise InputError(
            f"--cloud: nothing is known of {unknown[0][:40]!r}, only of {', '.join(sources)}{more}"
        )
    catalog = load({cloud: sources[cloud] for cloud in clouds or sources}, folder is not None)
    if wish.name is not None and not names.is_name(wish.name):
        raise InputError(_no_such_gpu(wish.name, catalog, []))
    return catalog


def show(
    wish: Wish, own: OwnCards, catalog: Catalog, everything: bool, all_regions: bool, output: Format
) -> bool:
    """Prints the cards and offerings that meet `wish`, and returns whether there were any."""
    named = [c for c in own.cards if wish.names(c.state.card.model, c.state.card.total_mib)]
    cards = [c for c in named if wish.is_met_by(c.state.card.model, c.state.card.total_mib)]
    found = offerings(catalog.machines, wish, all_regions)
    notes = [*own.notes, _own_just_short(wish, named), *catalog.notes]
    if not found and not (cards and wish.name and not _named_machines(wish, catalog)):
        notes.append(_why_none(wish, catalog, own.cards, is_own=bool(named)))
    for note in filter(None, notes):
        say(note)

    if output is Format.JSON:
        print(_as_json(cards, found, catalog))
    elif cards or found:
        shown = found if everything or all_regions or wish.name else one_of_each_gpu(found)
        width = text_width()
        parts = [tables.own_cards(cards, everything, width)] if cards else []
        if shown:
            ages = {cloud: time.time() - s.written_at for cloud, s in catalog.sources.items()}
            remarks = tables.remarks(shown, len(found), ages, width)
            parts += [tables.offerings(shown, width), remarks]
        if short := _offered_just_short(wish, catalog):
            parts.append(tables.wrapped(short, width))
        print("\n\n".join(parts))
    return bool(cards or found)


def _own_just_short(wish: Wish, own: list[OwnCard]) -> str | None:
    sizes = Counter((each.state.card.model, each.state.card.total_mib) for each in own)
    short = [
        f"{count} {model} with {size} MiB"
        for (model, size), count in sizes.items()
        if wish.is_just_missed_by(model, size)
    ]
    return (
        f"your cards just short of {wish.least_memory_mib} MiB: {_some(short)}" if short else None
    )


def _offered_just_short(wish: Wish, catalog: Catalog) -> str | None:
    if wish.least_memory_mib is None:
        return None
    of_any_size = msgspec.structs.replace(wish, least_memory_mib=None)
    short = {
        f"{each.gpu} at {each.cloud} with {each.device_memory_mib} MiB"
        for each in offerings(catalog.machines, of_any_size, all_regions=False)
        if wish.is_just_missed_by(each.gpu, each.device_memory_mib)
    }
    return f"Just short of {wish.least_memory_mib} MiB: {_some(sorted(short))}." if short else None


def _as_json(cards: list[OwnCard], found: list[Offering], catalog: Catalog) -> str:
    from gpuslice.cli.render.reports import as_json, card_report

    reports = [
        msgspec.to_builtins(card_report(each.node, each.state, each.closed))
        | {"largest_share_mib": each.largest_share_mib}
        for each in cards
    ]
    sources = [
        {
            "cloud": cloud,
            "path": bytes(source.path).decode(errors="replace"),
            "updated": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(source.written_at)),
        }
        for cloud, source in catalog.sources.items()
    ]
    return as_json({"cards": reports, "offerings": found, "catalogs": sources})


def _named_machines(wish: Wish, catalog: Catalog) -> list[Offering]:
    return offerings(catalog.machines, Wish(name=wish.name), all_regions=True)


def _why_none(wish: Wish, catalog: Catalog, own: list[OwnCard], is_own: bool) -> str:
    named = _named_machines(wish, catalog)
    if wish.name is not None and not named and not is_own:
        more = "" if catalog.sources else ". --refresh downloads more clouds"
        return _no_such_gpu(wish.name, catalog, own) + more
    subject = "no offering" if wish.name is None else f"no offering of {wish.name}"
    if wish.region is not None and not any(is_in(each.region, wish.region) for each in named):
        if regions := sorted({each.region for each in named if each.region}):
            return f"{subject} is in {wish.region}; there are some in {_some(regions)}"
        return f"{subject} has a known region; --refresh downloads them"
    if named and not any(wish.is_met_by(e.gpu, e.device_memory_mib, e.quantity) for e in named):
        most = max(each.device_memory_mib or 0 for each in named)
        limit = f"; the most is {most} MiB" if most else ""
        return f"{subject} is known to have {wish.least_memory_mib} MiB on one device{limit}"
    counts = sorted({each.quantity for each in named})
    if counts and wish.quantity is not None and wish.quantity not in counts:
        return f"{subject} has {wish.quantity:g}; the quantities are {_some(counts)}"
    return f"{subject} meets all the filters"


def _no_such_gpu(name: str, catalog: Catalog, own: list[OwnCard]) -> str:
    models = {each.state.card.model for each in own} | {each.gpu for each in catalog.machines}
    clouds = sorted({each.cloud for each in catalog.machines})
    where = f" at {', '.join(clouds)}" if 0 < len(clouds) <= _MOST_CLOUDS_NAMED else ""
    near = names.near_matches(name[:60], sorted(models))
    advice = f"near matches: {', '.join(near)}" if near else "leave out the name to see them all"
    return f"no such GPU as {name[:60]!r}{where}; {advice}"


def _some(items: list[str] | list[float]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(map(str, items[:_MOST_NAMED])) + more
