"""Our own CSV: read as people save it, written in one canonical way."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest

from autotune.errors import InputError
from autotune.workloads.columns import (
    COLUMNS,
    CellError,
    cells_of,
    check_columns,
    column_name,
    needed_columns,
    row_from_cells,
)
from autotune.workloads.row import Row

DELIMITERS = ",;\t|"
# The first that fits: a few names are too little text to guess from.
ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]
HEADER_SEARCH_LINES = 50

# A spreadsheet runs a cell that starts with one of =+-@, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@]")


def as_text_cell(text: str) -> str:
    """The cell that a spreadsheet shows as this text, and does not run."""
    return f"'{text}" if _FORMULA.match(text) else text


def _from_text_cell(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def to_csv(rows: Iterable[Row]) -> str:
    """Canonical CSV, which reads back to the same rows and has only the columns that some row needs."""
    rows = list(rows)
    needed = set().union(*map(needed_columns, rows)) or {"op", "m", "n", "k"}
    text = io.StringIO()
    columns = [column for column in COLUMNS if column in needed]
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({column: as_text_cell(cell) for column, cell in cells_of(row).items()} for row in rows)
    return text.getvalue()


def decoded(data: bytes, label: str) -> str:
    from charset_normalizer import from_bytes  # slow to import, and inline text needs none

    matches = from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match):
        raise InputError(f"{label} is not text; save a spreadsheet as CSV")
    return str(match)


def records(text: str, label: str, headings: Sequence[str], lines_above: int = 0) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of the header, then of each row that is not empty.

    The header, and with it the delimiter, is the early line that has the most of `headings`.
    """
    lines = io.StringIO(text, newline=None).readlines()
    known, line_number, delimiter = max(
        (
            (
                len({column_name(cell.strip(' "')) for cell in line[:4096].strip().split(mark)} & {*headings}),
                number,
                mark,
            )
            for number, line in islice(enumerate(lines, 1), lines_above, lines_above + HEADER_SEARCH_LINES)
            for mark in DELIMITERS
        ),
        key=lambda candidate: candidate[0],
        default=(0, 0, ""),
    )
    if known < 2:
        raise InputError(
            f"{label} has no header such as 'm,n,k' in its first {HEADER_SEARCH_LINES} lines, "
            "and is no model config, TunableOp file or cuBLASLt log"
        )
    title_lines = line_number - 1
    # Without `strict`, a quote left open would swallow the rows below it.
    reader = csv.reader(islice(lines, title_lines, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield line_number, stripped
            line_number = title_lines + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{label}, line {line_number}: {error}; check its quotes") from None


def read_csv(text: str, label: str) -> Iterator[Row]:
    columns: list[str] = []
    for line_number, cells in records(text, label, COLUMNS):
        try:
            if not columns:
                columns = [column_name(cell) for cell in cells]
                check_columns([column for column in columns if column])
            elif not (cells[0].startswith("#") and not any(cells[1:])):
                yield _row(columns, cells)
        except CellError as error:
            column = f"{columns.index(error.column) + 1} ({error.column})" if error.column in columns else error.column
            raise InputError(f"{label}, line {line_number}, column {column}: {error.reason}") from None
        except InputError as error:
            raise InputError(f"{label}, line {line_number}: {error}") from None


def _row(columns: list[str], cells: list[str]) -> Row:
    for position, (column, cell) in enumerate(zip_longest(columns, cells), 1):
        if cell and not column:
            raise CellError(
                str(position), f"{cell[:40]!r} is under no heading; quote a cell that has a delimiter in it"
            )
    return row_from_cells({column: _from_text_cell(cell) for column, cell in zip(columns, cells, strict=False)})
