"""CSV as programs print it and spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from gpuslice.core.model.errors import InputError

_HEAD = 16_384
_BETWEEN_WORDS = re.compile(r"(?<=[a-z])[ -](?=[a-z])")


class CsvTable:
    """The rows below a header. A title or a prompt may stand above that, and `,`, `;` or a tab
    may separate the cells. Column names are in lower case, with `_` between words."""

    def __init__(self, text: str, above: int, separator: str, strict: bool) -> None:
        self._strict = strict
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
        self.refuse_repeated(self.columns)

    @classmethod
    def find(cls, text: str, *headers: Collection[str], strict: bool = False) -> "CsvTable | None":
        """The table whose header has all the columns of one of the `headers`. With `strict`, a
        quote that is left open, as in a file that is cut off, is an error."""
        found = find_header(text, *headers)
        return found and cls(text, *found, strict)

    @property
    def line(self) -> int:
        """The number of the last line that was read."""
        return self._above + int(self._reader.line_num)

    def rows(self, flaws: list[str] | None = None) -> Iterator[list[str]]:
        """Less empty ones. One of the wrong length is an InputError, or is noted in `flaws`."""
        width = len(self.columns)
        for cells in self._cells():
            if not "".join(cells).strip():
                continue
            if len(cells) != width:
                flaw = f"line {self.line} has {len(cells)} fields, and the header {width}"
                if flaws is None:
                    raise InputError(flaw)
                flaws.append(flaw)
            else:
                yield cells

    def refuse_repeated(self, names: list[str]) -> None:
        """A reader that takes several names for a column asks again with its own."""
        if twice := [name for name, times in Counter(names).items() if name and times > 1]:
            raise InputError(f"line {self.line}: the column {twice[0][:100]} is there twice")

    def is_header(self, cells: list[str]) -> bool:
        """Whether a row repeats the header, as in files that were joined."""
        return _names(cells[:1]) == self.columns[:1] and _names(cells) == self.columns

    def _read(self, lines: Iterator[str]) -> Any:
        return csv.reader(
            lines, delimiter=self._separator, skipinitialspace=True, strict=self._strict
        )

    def _cells(self) -> Iterator[list[str]]:
        try:
            yield from self._reader
        except csv.Error as error:
            raise InputError(f"line {self.line} is cut off or is not CSV: {error}") from error


def find_header(text: str, *headers: Collection[str]) -> tuple[int, str] | None:
    """The number of lines above it, and its separator."""
    for above, line in enumerate(io.StringIO(text[:_HEAD], newline=None)):
        for separator in ",;\t":
            names = set(_names(line.split(separator)))
            # A command line that lists the columns is no header.
            if any(map(names.issuperset, headers)) and " --" not in line:
                return above, separator
    return None


def _names(cells: list[str]) -> list[str]:
    return [_BETWEEN_WORDS.sub("_", cell.strip(' \n"').lower()) for cell in cells]
