"""The tables of `show-gpus`. On a narrow terminal they fold, and never cut a value short."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from gpuslice.catalog.device_memory import least_mib
from gpuslice.catalog.machines import as_fraction
from gpuslice.catalog.search import Offering
from gpuslice.cli.output import plain, table
from gpuslice.cli.own_cards import OwnCard
from gpuslice.core.model.units import counted

_Columns = dict[str, list[str | None]]
_Fold = dict[str, list[str]]  # the columns that go under a column, on a second line of each row

_LEFT = ("NODE", "MODEL", "MIG", "GPU", "CLOUD", "INSTANCE_TYPE", "REGION")
_SHORT = {"HOURLY_PRICE": "PRICE/H", "HOURLY_SPOT_PRICE": "SPOT/H"}
_MAY_GO_IF_UNKNOWN = ("PRICE/H", "SPOT/H", "REGION")
_STALE_SECONDS = 7 * 86400


def own_cards(cards: Sequence[OwnCard], by_node: bool, width: int | None) -> str:
    alike = defaultdict(list)
    for each in cards:
        card = each.state.card
        mig = card.mig_kind or "no"
        alike[each.node if by_node else "", card.model or "unknown", card.total_mib, mig].append(
            each
        )
    keys = sorted(alike, key=lambda key: (key[0], key[1], key[2] or 0, key[3]))
    groups = [alike[key] for key in keys]
    columns: _Columns = {"NODE": [key[0] for key in keys]} if by_node else {}
    columns |= {
        "MODEL": [key[1] for key in keys],
        "COUNT": [str(len(group)) for group in groups],
        "DEVICE_MEM": [_mib(key[2]) for key in keys],
        "FREE": [_mib(_free(group)) for group in groups],
        "LARGEST_SHARE": [_mib(_largest(group)) for group in groups],
        "MIG": [key[3] for key in keys],
    }
    text = _fitted(columns, [{}, {"NODE": ["MODEL"]}] if by_node else [{}], width)
    obstacles = Counter("oversold" if c.state.oversold else c.obstacle for c in cards if c.obstacle)
    if reasons := [f"{counted(n, 'card')} {why}" for why, n in obstacles.most_common()]:
        text += "\n\n" + wrapped(f"Cannot give a share: {'; '.join(reasons)}.", width)
    return text


def offerings(rows: Sequence[Offering], width: int | None) -> str:
    columns: _Columns = {
        "GPU": [row.gpu for row in rows],
        "QTY": [str(row.quantity) for row in rows],
        "CLOUD": [row.cloud for row in rows],
        "INSTANCE_TYPE": [row.instance_type for row in rows],
        "DEVICE_MEM": [_device_memory(row) for row in rows],
        "vCPUs": [None if row.vcpus is None else str(row.vcpus) for row in rows],
        "HOST_MEM": [_gib(row.host_memory_mib) for row in rows],
        "HOURLY_PRICE": [_dollars(row.price, row) for row in rows],
        "HOURLY_SPOT_PRICE": [_dollars(row.spot_price, row) for row in rows],
        "REGION": [row.region for row in rows],
    }
    whole = _laid_out(columns, {})
    if _fits(whole, width):
        return whole
    short = {_SHORT.get(name, name): cells for name, cells in columns.items()}
    short["QTY"] = [str(as_fraction(r.quantity) if r.quantity < 1 else r.quantity) for r in rows]
    short = {n: cells for n, cells in short.items() if n not in _MAY_GO_IF_UNKNOWN or any(cells)}
    fold: _Fold = {"INSTANCE_TYPE": ["CLOUD", "REGION"]}
    if "PRICE/H" in short:
        fold["PRICE/H"] = ["SPOT/H"]
    tighter = fold | {"HOST_MEM": ["vCPUs"]}
    return _fitted(short, [{}, fold, tighter, tighter | {"GPU": ["QTY"]}], width)


def remarks(
    rows: Sequence[Offering], matching: int, ages: Mapping[str, float], width: int | None
) -> str:
    """The notes under the table of offerings. `ages` are those of the clouds' files, in seconds."""
    lines = []
    if len(rows) < matching:
        lines.append(f"One machine for each GPU, of {matching}. Name a GPU or give --all for more.")
    priced = [row for row in rows if row.price or row.spot_price]
    if any(row.instance_type is None for row in priced):
        lines.append("+ The devices alone. The machine that they are added to costs extra.")
    clouds = sorted({row.cloud for row in priced}, key=lambda cloud: (ages[cloud], cloud))
    by_age = defaultdict(list)
    for cloud in clouds:
        by_age[_age(ages[cloud])].append(cloud)
    if len(by_age) == 1:
        lines.append(f"Prices are in US dollars, as saved {next(iter(by_age))} ago.")
    elif by_age:
        parts = [f"{age} ago ({', '.join(sorted(names))})" for age, names in by_age.items()]
        lines.append(f"Prices are in US dollars, as saved {'; '.join(parts)}.")
    if clouds and ages[clouds[-1]] > _STALE_SECONDS:
        lines[-1] += " --refresh renews them."
    if bare := sorted({row.cloud for row in rows} - ages.keys()):
        lines.append(f"No prices or regions for {', '.join(bare)}: --refresh downloads them.")
    return "\n".join(wrapped(line, width) for line in lines or ["The catalog has no prices here."])


def _laid_out(columns: _Columns, fold: _Fold) -> str:
    upper = [name for name in columns if not any(name in names for names in fold.values())]
    rows: list[list[str | None]] = []
    for row in zip(*([name, *cells] for name, cells in columns.items()), strict=True):
        cell = dict(zip(columns, row, strict=True))
        rows.append([cell[name] for name in upper])
        if fold:
            under = ([cell[n] or "-" for n in fold.get(name, ()) if n in cell] for name in upper)
            first, *others = [", ".join(cells) for cells in under]
            rows.append([f"  {first}", *others])
    return table(upper, rows[1:], right=[at for at, name in enumerate(upper) if name not in _LEFT])


def _fits(text: str, width: int | None) -> bool:
    return width is None or max(map(len, text.split("\n"))) <= width


def _fitted(columns: _Columns, folds: Sequence[_Fold], width: int | None) -> str:
    for fold in folds:
        if _fits(text := _laid_out(columns, fold), width):
            break
    return text


def wrapped(text: str, width: int | None) -> str:
    return plain(text) if width is None else textwrap.fill(plain(text), width)


def _free(cards: Sequence[OwnCard]) -> int | None:
    """The cards' free MiB together. One oversold card's excess takes nothing from another."""
    sizes = [each.state.free_in_service_mib(each.closed is not None) for each in cards]
    return None if None in sizes else sum(max(size or 0, 0) for size in sizes)


def _largest(cards: Sequence[OwnCard]) -> int | None:
    sizes = [each.largest_share_mib for each in cards]
    return None if None in sizes else max(size or 0 for size in sizes)


def _mib(size: int | None) -> str | None:
    return None if size is None else f"{size} MiB"


def _gib(mib: int | None) -> str | None:
    """A size in GiB, rounded down as every capacity is."""
    return None if mib is None else f"{mib * 10 // 1024 / 10:g} GiB"


def _device_memory(row: Offering) -> str | None:
    if row.device_memory_mib is None and (least := least_mib(row.gpu, row.quantity)):
        return f">={_gib(least)}"
    return _gib(row.device_memory_mib)


def _dollars(price: float | None, row: Offering) -> str | None:
    return None if price is None else f"${price:.3f}{'' if row.instance_type else '+'}"


def _age(seconds: float) -> str:
    for unit, length in ("day", 86400), ("hour", 3600), ("minute", 60):
        if seconds >= length:
            return counted(int(seconds // length), unit)
    return "less than a minute"
