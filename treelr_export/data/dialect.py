"""Detect how a CSV or TSV file is laid out: its separator, title, header and decimal mark.

DuckDB's `sniff_csv` is not used, because it loses rows without an error. It reads a file with one short or blank row as
a single column, skips the rows above a longer one, and takes a title padded with commas, or a first row of text, for
the header.
"""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pyarrow as pa

from treelr_export.data.cells import Decimals, decimal_marks, is_number, trimmed
from treelr_export.data.column_names import listed, loosely, numbered
from treelr_export.errors import TreeLRError

_SEPARATORS = "\t;|,"  # on a tie the comma loses, since it may be a decimal mark
_SPACED_FLOATS = re.compile(r"-?\d+\.[\de+-]+( -?\d+\.[\de+-]+)+")  # as numpy.savetxt writes a row
_N_SAMPLE_ROWS = 500
_MAX_TITLE_ROWS = 30

_Row = list[str]


@dataclass(frozen=True)
class Dialect:
    """How a delimited file is laid out."""

    separator: str
    n_bytes_above: int  # the title and the header
    names: tuple[str, ...]
    has_header: bool
    decimals: Decimals
    last_is_empty: bool  # as when every line ends with a separator


def sniff(head: str, *, whole: bool, header: bool | None, hints: Collection[str], every_row: bool = False) -> Dialect:
    """Detect the dialect from `head`, the start or the `whole` of a file. `hints` are expected column names.

    With `every_row`, no line that could be data is taken for a title or a header.
    """
    lines = io.StringIO(head, newline="").readlines()
    lines = (lines if whole else lines[:-1])[:_N_SAMPLE_ROWS]
    if lines:
        lines[0] = lines[0].removeprefix("\ufeff")
    splits = {separator: _split(lines, separator) for separator in _SEPARATORS}
    separator = max(splits, key=lambda candidate: _consistency(splits[candidate][0]))
    rows, ends = splits[separator]
    if not rows:
        raise TreeLRError("It holds no rows." if whole else "Its first line is too long for a table. Is it CSV?")
    if _width(rows) == 1 or _is_one_column_of_decimals(rows, separator):
        separator = " " if all(_SPACED_FLOATS.fullmatch(row[0]) for row in rows) else "\t"
        rows, ends = _split(lines, separator)
    width = _width(rows)
    start = _n_title_rows(rows, width)
    first = rows[start]
    body = [row for row in rows[start + 1 :] if len(row) == width]
    if len(first) != width:
        width, body = len(first), []  # the reader then names the first row that does not fit
    if header is None:
        header = _is_header(first, body, hints, every_row)
    if not header:  # a row that is mostly empty looks like a title, but only a header below it proves that it is one
        for index, row in enumerate(rows[:start]):
            is_comment = row[0].startswith(("#", "sep=")) and len(row) != width
            if len(row) == width or (every_row and not is_comment):
                start = index
                break
    above = start + 1 if header else start
    text_above = "".join(lines[: ends[above - 1]]) if above else ""
    byte_order_mark = codecs.BOM_UTF8 if head.startswith("\ufeff") else b""
    cells = trimmed(pa.array([cell for row in rows[above:] for cell in row], pa.string()))
    marks = decimal_marks(cells)
    return Dialect(
        separator=separator,
        n_bytes_above=len(byte_order_mark) + len(text_above.encode()),
        names=tuple(cell.strip() or f"Unnamed: {i}" for i, cell in enumerate(first)) if header else numbered(width),
        has_header=header,
        decimals=Decimals(marks[0] if len(marks) == 1 else None, doubt_points=separator == ";"),
        last_is_empty=not any(row[-1].strip() for row in rows[start:]),
    )


def _split(lines: Sequence[str], separator: str) -> tuple[list[_Row], list[int]]:
    """The rows that are not empty, and the line number on which each ends."""
    reader = csv.reader(lines, delimiter=separator)
    rows, ends = [], []
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                rows.append(row)
                ends.append(reader.line_num)
    except csv.Error:
        pass  # a very long cell: the rows above it are a large enough sample
    return rows, ends


def _width(rows: Sequence[_Row]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width))


def _consistency(rows: Sequence[_Row]) -> tuple[int, bool]:
    """Ranks a separator: how many rows have the usual width (if above one), then whether no stray quote is left."""
    if not rows or (width := _width(rows)) == 1:
        return 0, False
    return sum(len(row) == width for row in rows), not any('"' in cell for cell in rows[-1])


def _is_one_column_of_decimals(rows: Sequence[_Row], separator: str) -> bool:
    """One name above lines such as 0,25."""
    if separator != "," or len(rows[0]) != 1:
        return False
    return all(re.fullmatch(r"-?\d+(,\d+([eE][+-]?\d+)?)?", ",".join(row)) for row in rows[1:])


def _n_title_rows(rows: Sequence[_Row], width: int) -> int:
    """Count the rows of text above the table: comments, and rows that are much narrower than it."""
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        filled = [cell for cell in row if cell.strip()]
        if len(row) != width:
            is_title = row[0].startswith(("#", "sep=")) or len(filled) <= max(1, width // 2)
        elif width == 2:
            is_title = not row[1].strip() and index + 1 < len(rows) and set(_cell_types(rows[index + 1])) == {"word"}
        else:
            below = rows[index + 1 : _MAX_TITLE_ROWS]
            is_title = len(filled) <= min(2, width // 3) and any(_could_be_names(other, width) for other in below)
            is_title |= (
                width > 2 and filled == row[:1] and set(_cell_types([other[0] for other in below])) == {"number"}
            )
        if not is_title or _cell_types(filled)[0] != "word":
            return index
    return 0


def _could_be_names(row: _Row, width: int) -> bool:
    return len(row) == width and len(set(row)) >= width - 1 and _cell_types(row).count("word") > width / 2


def _cell_types(cells: Sequence[str]) -> list[str]:
    numbers = is_number(trimmed(pa.array(cells, pa.string()))).to_pylist()
    return [{None: "missing", True: "number", False: "word"}[number] for number in numbers]


def _is_header(first: _Row, body: Sequence[_Row], hints: Collection[str], every_row: bool) -> bool:
    """Whether the first row holds column names. Raises where it could be names or data."""
    types = _cell_types(first)
    words = {loosely(cell) for cell, cell_type in zip(first, types, strict=True) if cell_type == "word"}
    if words & {loosely(hint) for hint in hints}:
        return True
    if not body:
        if every_row and "number" not in types:
            raise _unclear(first)
        return "number" not in types
    columns = list(zip(*body[:100], strict=True))
    below = _cell_types([cell for column in columns for cell in column])
    n_rows = len(columns[0])
    counts = [Counter(below[i * n_rows : (i + 1) * n_rows]) for i in range(len(columns))]
    numeric = [i for i, count in enumerate(counts) if count["number"] > 4 * count["word"]]
    over_numbers = Counter(types[i] for i in numeric)
    if over_numbers["word"] and over_numbers["word"] >= over_numbers["number"] + every_row:
        return True
    digits = [cell.strip() for cell, cell_type in zip(first, types, strict=True) if cell_type == "number"]
    sequences = [[str(n + start) for n in range(len(digits))] for start in (0, 1)]
    is_sequence = len(digits) > 2 and digits in sequences  # as in the column names 0, 1, 2
    has_points = all if every_row else any
    if is_sequence and (len(digits) > 5 or any(has_points("." in c for c in columns[i] if c) for i in numeric)):
        return True
    if is_sequence or over_numbers["word"]:
        raise _unclear(first)
    recurs = any(cell.strip() and cell in column for cell, column in zip(first, columns, strict=True))
    is_header = not over_numbers["number"] and not recurs and bool(words)
    if is_header and every_row:
        raise _unclear(first)
    return is_header


def _unclear(first: _Row) -> TreeLRError:
    return TreeLRError(
        f"Its first row ({listed(first, 6)}) could be column names or data. Pass --header or --no-header."
    )
