"""How a text table is laid out, from its first lines: the separator, any title, the header, the decimal mark."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pyarrow as pa

from treelr_export.data.cells import Decimals, is_number, marks_shown, present
from treelr_export.data.column_names import listed, loosely, numbered
from treelr_export.errors import TreeLRError

_SEPARATORS = "\t;|,"  # on a tie the comma loses, since it may be a decimal mark
_SPACED_FLOATS = re.compile(r"-?\d+\.[\de+-]+( -?\d+\.[\de+-]+)+")  # as numpy.savetxt writes a row
_N_SAMPLE_ROWS = 500
_MAX_TITLE_ROWS = 30

_Row = list[str]


@dataclass(frozen=True)
class Dialect:
    separator: str
    n_bytes_above: int  # the title and the header
    names: tuple[str, ...]
    has_header: bool
    decimals: Decimals
    last_is_empty: bool  # as when every line ends with a separator


def sniff(head: str, *, whole: bool, header: bool | None, hints: Collection[str]) -> Dialect:
    """`head` is the start of the file, or the `whole` of it. `hints` are names that a header would hold."""
    lines = io.StringIO(head, newline="").readlines()
    lines = (lines if whole else lines[:-1])[:_N_SAMPLE_ROWS]
    if lines:
        lines[0] = lines[0].removeprefix("\ufeff")
    separator, (rows, ends) = max(((s, _split(lines, s)) for s in _SEPARATORS), key=lambda tried: _fit(tried[1][0]))
    if not rows:
        raise TreeLRError("It holds no rows." if whole else "Its first line is too long for a table. Is it CSV?")
    if _width(rows) == 1 or _is_one_column_of_decimals(rows, separator):
        separator = " " if all(_SPACED_FLOATS.fullmatch(row[0]) for row in rows) else "\t"
        rows, ends = _split(lines, separator)
    width = _width(rows)
    start = _n_title_rows(rows, width)
    first, body = rows[start], [row for row in rows[start + 1 :] if len(row) == width]
    if len(first) != width:
        width, body = len(first), []  # the reader then names the first row that does not fit
    if header is None:
        header = _is_header(first, body, hints)
    above = start + header
    cells = present(pa.array([cell for row in rows[above:] for cell in row], pa.string()))
    marks = marks_shown(cells)
    return Dialect(
        separator=separator,
        n_bytes_above=len("".join(lines[: ends[above - 1] if above else 0]).encode()) + 3 * head.startswith("\ufeff"),
        names=tuple(cell.strip() or f"Unnamed: {i}" for i, cell in enumerate(first)) if header else numbered(width),
        has_header=header,
        decimals=Decimals(marks[0] if len(marks) == 1 else None, doubt_points=separator == ";"),
        last_is_empty=not any(row[-1].strip() for row in rows[start:]),
    )


def _split(lines: Sequence[str], separator: str) -> tuple[list[_Row], list[int]]:
    """The rows that hold anything, and how many lines have been read at the end of each."""
    reader, rows, ends = csv.reader(lines, delimiter=separator), [], []
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                rows.append(row)
                ends.append(reader.line_num)
    except csv.Error:
        pass  # a very long cell: the rows above it are sample enough
    return rows, ends


def _width(rows: Sequence[_Row]) -> int:
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width))


def _fit(rows: Sequence[_Row]) -> tuple[int, bool]:
    """How many rows agree on a width above one, and whether the quotes came out whole."""
    if not rows or (width := _width(rows)) == 1:
        return 0, False
    return sum(len(row) == width for row in rows), not any('"' in cell for cell in rows[-1])


def _is_one_column_of_decimals(rows: Sequence[_Row], separator: str) -> bool:
    """One name above lines such as 0,25."""
    if separator != "," or len(rows[0]) != 1:
        return False
    return all(re.fullmatch(r"-?\d+(,\d+([eE][+-]?\d+)?)?", ",".join(row)) for row in rows[1:])


def _n_title_rows(rows: Sequence[_Row], width: int) -> int:
    """Rows of words above the table: comments, and lines that fill far less than its width."""
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        filled = [cell for cell in row if cell.strip()]
        if len(row) != width:
            is_title = row[0].startswith(("#", "sep=")) or len(filled) <= max(1, width // 2)
        elif width == 2:
            is_title = not row[1].strip() and index + 1 < len(rows) and set(_kinds(rows[index + 1])) == {"word"}
        else:
            below = rows[index + 1 : _MAX_TITLE_ROWS]
            is_title = len(filled) <= min(2, width // 3) and any(_could_be_names(other, width) for other in below)
            is_title |= width > 2 and filled == row[:1] and set(_kinds([other[0] for other in below])) == {"number"}
        if not is_title or _kinds(filled)[0] != "word":
            return index
    return 0


def _could_be_names(row: _Row, width: int) -> bool:
    return len(row) == width and len(set(row)) >= width - 1 and _kinds(row).count("word") > width / 2


def _kinds(cells: Sequence[str]) -> list[str]:
    numbers = is_number(present(pa.array(cells, pa.string()))).to_pylist()
    return [{None: "missing", True: "number", False: "word"}[number] for number in numbers]


def _is_header(first: _Row, body: Sequence[_Row], hints: Collection[str]) -> bool:
    kinds = _kinds(first)
    words = {loosely(cell) for cell, kind in zip(first, kinds, strict=True) if kind == "word"}
    if words & {loosely(hint) for hint in hints}:
        return True
    if not body:
        return "number" not in kinds
    columns = list(zip(*body[:100], strict=True))
    below = _kinds([cell for column in columns for cell in column])
    n_rows = len(columns[0])
    counts = [Counter(below[i * n_rows : (i + 1) * n_rows]) for i in range(len(columns))]
    numeric = [i for i, count in enumerate(counts) if count["number"] > 4 * count["word"]]
    over_numbers = Counter(kinds[i] for i in numeric)
    if over_numbers["word"] and over_numbers["word"] >= over_numbers["number"]:
        return True
    digits = [cell.strip() for cell, kind in zip(first, kinds, strict=True) if kind == "number"]
    counted = len(digits) > 2 and digits in ([str(n + start) for n in range(len(digits))] for start in (0, 1))
    if counted and (len(digits) > 5 or any("." in cell for i in numeric for cell in columns[i])):
        return True
    if counted or over_numbers["word"]:
        raise TreeLRError(
            f"Its first row ({listed(first, 6)}) could be column names or data. Pass --header or --no-header."
        )
    recurs = any(cell.strip() and cell in column for cell, column in zip(first, columns, strict=True))
    return not over_numbers["number"] and not recurs and bool(words)
