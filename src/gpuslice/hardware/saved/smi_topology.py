"""Links and NUMA nodes from saved output of `nvidia-smi topo -m`."""

import re
from collections.abc import Sequence

from msgspec import Struct

from gpuslice.core.model.errors import InputError
from gpuslice.core.model.units import counted
from gpuslice.core.placing.links import LINK, PATHS, SELF, UNKNOWN
from gpuslice.hardware.saved.smi_faults import ERROR

# nvidia-smi underlines its header even in a file, and a paste may lose just the escape character.
_STYLE = re.compile(r"\x1b?\[[0-9;]{0,9}m")
_HEADER = re.compile(r"GPU[0-9]{1,3} (GPU[0-9]{1,3}|CPU Affinity|NIC0|mlx\w+)\b.*")
_CARD = re.compile(r"GPU([0-9]{1,3})")


class Row(Struct, frozen=True):
    index: int
    links: str
    numa: int | None


def is_topology(text: str) -> bool:
    return any(_HEADER.fullmatch(line) for line in _lines(text[:4000]))


def rows_from_topology(text: str) -> list[Row]:
    """Parses the matrix into a row for each card. The link to a card that it lacks is unknown."""
    lines = _lines(ERROR.sub(UNKNOWN, text))
    start, *others = (at for at, line in enumerate(lines) if _HEADER.fullmatch(line))
    if others:
        raise InputError(
            f"line {others[0] + 1} starts a second matrix; give each node its own file"
        )
    devices, _, rest = lines[start].partition("CPU Affinity")
    columns, numa_columns = devices.split(), rest.count("NUMA")
    indexes = [int(found[1]) for found in map(_CARD.fullmatch, columns) if found]
    count = len(indexes)
    links: list[list[str]] = []
    numas = []
    for number, line in enumerate(lines[start + 1 :], start + 2):
        name, *cells = line.split() or [""]
        if not _CARD.fullmatch(name):
            continue
        due = columns[len(links)] if len(links) < count else "no card's"
        if name != due:
            raise InputError(f"line {number} is the row of {name}, where {due} is due")
        if len(cells) < len(columns):
            raise InputError(f"line {number} is cut off: {name} has no link to {columns[-1]}")
        if cells[len(links)] == UNKNOWN:
            cells[len(links)] = SELF
        links.append(cells[:count])
        # With an empty cell the columns cannot be told apart. A list of nodes is no node either.
        after = cells[len(columns) :]
        numa = after[1] if len(after) == numa_columns + 1 > 1 else ""
        numas.append(int(numa) if re.fullmatch(r"[0-9]{1,4}", numa) else None)
    rows = []
    for index, row, node in zip(indexes, checked_links(links, count), numas, strict=True):
        by_index = dict(zip(indexes, row.split(), strict=True))
        padded = (by_index.get(at, UNKNOWN) for at in range(max(indexes) + 1))
        rows.append(Row(index, " ".join(padded), node))
    return rows


def checked_links(rows: Sequence[Sequence[str]], cards: int) -> list[str]:
    if len(rows) != cards:
        raise InputError(f"has {counted(len(rows), 'row')} for {counted(cards, 'card')}")
    for at, row in enumerate(rows):
        if len(row) != cards:
            raise InputError(
                f"card {at} has {counted(len(row), 'link')} for {counted(cards, 'card')}"
            )
        for other, link in enumerate(row):
            between = f"the link from card {at} to card {other} is {link[:20]!r}"
            if at == other and link != SELF:
                raise InputError(f"{between}; it must be {SELF}")
            if at != other and (link == SELF or not LINK.fullmatch(link)):
                raise InputError(f"{between}; it must be NV and a number, or {', '.join(PATHS)}")
            if other < at and link != rows[other][at] and UNKNOWN not in (link, rows[other][at]):
                raise InputError(f"{between}, and {rows[other][at]!r} the other way")
    return [" ".join(row) for row in rows]


def _lines(text: str) -> list[str]:
    return [" ".join(line.split()) for line in _STYLE.sub("", text).splitlines()]
