"""CSV as programs print it and spreadsheets save it."""

import csv
import io
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from gpuslice.core.model.errors import InputError

_HEAD, _MOST_ABOVE = 16_384, 40


class CsvTable:
    """The rows below a header. A title or a prompt may stand above that, and `,`, `;` or a tab
    may separate the cells. Column names are in lower case."""

    def __init__(self, text: str, above: int, separator: str) -> None:
        self._above = above
        self._separator = separator
        lines = io.StringIO(text, newline=None)
        for _ in range(above):
            lines.readline()
        self._reader = self._read(lines)
        first = next(self._cells(), [])
        if len(first) == 1 and separator in first[0]:
            # A spreadsheet that expected another separator has put each row in one cell.
            self._above += 1
            self._reader = self._read(map("".join, self._reader))
            first = first[0].split(separator)
        self.columns = _names(first)

    @classmethod
    def find(cls, text: str, *headers: Collection[str]) -> "CsvTable | None":
        """The table whose header has all the columns of one of the `headers`."""
        found = find_header(text, *headers)
        return found and cls(text, *found)

    @property
    def line(self) -> int:
        """The number of the last line that was read."""
        return self._above + int(self._reader.line_num)

    def rows(self, flaws: list[str] | None = None) -> Iterator[list[str]]:
        """Less empty ones. One of the wrong length is an InputError, or is noted in `flaws`."""
        width, first = len(self.columns), self.columns[0]
        for cells in self._cells():
            if not "".join(cells).strip():
                continue
            if len(cells) != width:
                flaw = f"line {self.line} has {len(cells)} fields, and the header {width}"
                if flaws is None:
                    raise InputError(flaw)
                flaws.append(flaw)
            # Files that were joined repeat their header.
            elif cells[0].strip().lower() != first or _names(cells) != self.columns:
                yield cells

    def _read(self, lines: Iterator[str]) -> Any:
        return csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)

    def _cells(self) -> Iterator[list[str]]:
        try:
            yield from self._reader
        except csv.Error as error:
            raise InputError(f"line {self.line} is cut off or is not CSV: {error}") from error


def find_header(text: str, *headers: Collection[str]) -> tuple[int, str] | None:
    """The number of lines above it, and its separator."""
    for above, line in enumerate(islice(io.StringIO(text[:_HEAD], newline=None), _MOST_ABOVE)):
        for separator in ",;\t":
            names = set(_names(line.split(separator)))
            # A command line that lists the columns is no header.
            if any(map(names.issuperset, headers)) and " --" not in line:
                return above, separator
    return None


def _names(cells: list[str]) -> list[str]:
    return [cell.strip(' \n"').lower() for cell in cells]
