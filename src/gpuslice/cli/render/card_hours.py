"""`gpuslice report` as a table and as CSV."""

import csv
import io
import re

from msgspec.structs import astuple

from gpuslice.cli.output import plain, table
from gpuslice.views.report.build import Report, Row

# A spreadsheet takes what starts with no letter for a formula, a number or a date, and these words
# for a truth value or a date, such as `march-1`.
_NOT_TEXT = re.compile(
    r"[^a-z]|(true|false)$|(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?)[-./ ]?[0-9][-./ 0-9]*$",
    re.IGNORECASE,
)


def as_table(report: Report, priced: bool) -> str:
    def cells(row: Row, unnamed: str) -> list[str | None]:
        hours = row.booked_card_hours, row.used_card_hours, row.unmeasured_card_hours
        cost = None if row.cost is None else f"{row.cost:.2f}"
        return [row.name or unnamed, *(f"{each:.3f}" for each in hours), cost]

    header = [report.by.removeprefix("label=").upper(), "BOOKED", "USED", "UNMEASURED", "COST"]
    rows = [*(cells(row, "(none)") for row in report.rows), cells(report.total, "(total)")]
    width = len(header) - (not priced)
    laid_out = table(header[:width], [row[:width] for row in rows], numeric_from=1)
    title = f"Card-hours from {report.since} to {report.until}"
    return "\n\n".join(filter(None, [title, laid_out, "\n".join(map(plain, report.notes))]))


def as_csv(report: Report) -> str:
    text = io.StringIO()
    # Names are quoted, so that a spreadsheet that expects `;` starts no cell inside one.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([report.by, *Row.__struct_fields__[1:]])
    writer.writerows([_as_text(row.name or ""), *astuple(row)[1:]] for row in report.rows)
    return text.getvalue()


def _as_text(name: str) -> str:
    return f"'{plain(name)}" if _NOT_TEXT.match(name) else plain(name)
