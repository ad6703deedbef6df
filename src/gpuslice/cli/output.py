"""Tables and messages. Names come from other people's files, so they are printed as plain text."""

import enum
import logging
import sys
from collections.abc import Collection, Sequence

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
    cells = [["-" if cell is None else plain(str(cell)) for cell in row] for row in (header, *rows)]
    columns = range(len(header))
    widths = [min(_MOST_WIDTH, max(len(row[at]) for row in cells)) for at in columns]
    numeric = [at in right or any(isinstance(row[at], int) for row in rows) for at in columns]
    if numeric_from is not None:
        numeric[numeric_from:] = [True] * (len(header) - numeric_from)
    return "\n".join(
        "  ".join(
            row[at].rjust(widths[at]) if numeric[at] else row[at].ljust(widths[at])
            for at in columns
        ).rstrip()
        for row in cells
    )


def log_as_notes() -> None:
    """Warnings from the layers below look like the command's own notes."""
    logging.basicConfig(format="gpuslice: %(message)s")


def log_as_service() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("gpuslice").setLevel(logging.INFO)
