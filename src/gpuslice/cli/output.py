"""Tables and messages. Names come from other people's files, so they are printed as plain text."""

import enum
import logging
import sys
from collections.abc import Collection, Sequence
from itertools import repeat

from gpuslice.core.model.names import plain as plain

_MOST_WIDTH = 100  # a longer cell pushes its own row out of line, and not every row


class Format(enum.StrEnum):
    TABLE = "table"
    JSON = "json"


def say(message: str) -> None:
    print(f"gpuslice: {plain(message)}", file=sys.stderr)


def table(
    header: Sequence[str],
    rows: Sequence[Sequence[str | int | None]],
    numeric_from: int | None = None,
    right: Collection[int] = (),
) -> str:
    """Lays out a table. Numbers, `right` and columns from `numeric_from` on are set right."""
    columns = []
    for at, column in enumerate(zip(header, *rows, strict=False)):
        cells = ["-" if cell is None else str(cell) for cell in column]
        if not "".join(cells).isprintable():
            cells = list(map(plain, cells))
        width = min(_MOST_WIDTH, max(map(len, cells)))
        is_right = at in right or (numeric_from is not None and at >= numeric_from)
        is_right = is_right or any(issubclass(kind, int) for kind in set(map(type, column)))
        columns.append(map(str.rjust if is_right else str.ljust, cells, repeat(width)))
    return "\n".join(map(str.rstrip, map("  ".join, zip(*columns, strict=True))))


def log_as_notes() -> None:
    """Warnings from the layers below look like the command's own notes."""
    logging.basicConfig(format="gpuslice: %(message)s")


def log_as_service() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("gpuslice").setLevel(logging.INFO)
