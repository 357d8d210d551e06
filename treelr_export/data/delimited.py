"""Read a CSV or TSV file as columns of text: `sniff` detects its dialect, and `read_blocks` streams its rows.

Arrow decompresses and parses. Two steps are done here, because the libraries lose rows without an error:

- Detecting the dialect. DuckDB's `sniff_csv` reads a file with one short or blank row as a single column, skips the
  rows above a longer one, and takes a title padded with commas, or a first row of text, for the header.
- Finding where a block's last row ends. After a quote that is never closed, `pyarrow.csv.open_csv` reads the rest of
  the file into one cell.
"""

import codecs
import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from treelr_export.data.cells import Cells, Decimals, any_true, decimal_marks, is_number, matches, trimmed
from treelr_export.data.column_names import listed, loosely, numbered
from treelr_export.data.writer import unescape_formulas
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Ints

BLOCK_BYTES = 1 << 21  # also the limit on the length of one row
_CODECS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
NOT_UTF8 = "It is not UTF-8 text or Parquet. Save it as CSV in UTF-8."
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


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows of a table file, in any format."""

    columns: list[pa.Array]
    rows: Ints  # (n_rows,); each row's number, is_sequence from 1 below the header
    done: float  # the fraction of the file that has been read


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], Callable[[], float]]]:
    """A stream of the decompressed bytes, and a function that returns the fraction read."""
    with ExitStack() as stack:
        raw = pa.OSFile(str(path))  # closed when dropped, as Arrow may still be reading ahead on its own thread
        magic = raw.read(8)
        size = max(raw.size(), 1)
        raw.seek(0)
        if magic.startswith(b"PK\x03\x04"):
            archive = stack.enter_context(zipfile.ZipFile(path))
            member = _only_member(archive)
            stream = stack.enter_context(archive.open(member))
            yield stream, lambda: stream.tell() / max(member.file_size, 1)
        else:
            codec = next((codec for start, codec in _CODECS.items() if magic.startswith(start)), None)
            yield pa.CompressedInputStream(raw, codec) if codec else raw, lambda: raw.tell() / size


def _only_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    if "[Content_Types].xml" in archive.namelist() or "mimetype" in archive.namelist():
        raise TreeLRError("It is a spreadsheet workbook. Save the sheet as CSV in UTF-8.")
    members = [m for m in archive.infolist() if not m.is_dir() and not m.filename.startswith("__MACOSX/")]
    if len(members) != 1 or members[0].flag_bits & 1:
        raise TreeLRError("It is a zip file that does not hold exactly one table, with no password. Unpack it first.")
    return members[0]


def read_head(path: Path) -> tuple[str, bool]:
    """The start of the file, and whether that is all of it."""
    with _opened(path) as (stream, _):
        head = stream.read(BLOCK_BYTES)
    whole = len(head) < BLOCK_BYTES
    text = codecs.getincrementaldecoder("utf-8")().decode(head, whole)
    if "\0" in text:
        raise TreeLRError(NOT_UTF8)
    return text, whole


def read_blocks(path: Path, dialect: Dialect) -> Iterator[RowBlock]:
    """Every row that is not empty."""
    n_rows = 0
    last = None
    with _opened(path) as (stream, done):
        stream.read(dialect.n_bytes_above)
        pending = b""
        while True:
            chunk = stream.read(BLOCK_BYTES)
            pending += chunk
            if chunk.endswith(b"\r"):
                pending += stream.read(1)  # keep CR and LF in one block
            end = _end_of_rows(pending, dialect.separator) if chunk else len(pending)
            if not chunk and _end_of_rows(pending + b"\n", dialect.separator) <= end:
                end = 0  # the file ends inside a quoted cell
            if not end and pending and (not chunk or len(pending) > 2 * BLOCK_BYTES):
                raise TreeLRError(
                    f"Row {n_rows + 1} opens a quote that is never closed, or is over {BLOCK_BYTES >> 20} MB long. "
                    "Fix the row, or save the file again."
                )
            if pending[:end].strip():
                columns = _parse(pending[:end], dialect, n_rows)
                rows = np.arange(len(columns[0])) + n_rows + 1
                n_rows += len(rows)
                block = _without_empty_rows(RowBlock(columns, rows, done()))
                last = block if len(block.rows) else last
                yield block
            if not chunk:
                break
            pending = pending[end:]
    if last is not None:
        _refuse_totals(last)


def _refuse_totals(block: RowBlock) -> None:
    """A spreadsheet's last row may hold totals, which must not be read as data."""
    for column in block.columns[:2]:
        totals = np.asarray(matches(column, r"(?i)^\s*((grand )?totals?|sum):?\s*$"))
        if len(totals) > 1 and totals[-1] and totals.sum() == 1:
            raise TreeLRError(f"Row {block.rows[-1]}, the last, is marked {column[-1].as_py()!r}. Remove the totals.")


def _end_of_rows(data: bytes, separator: str) -> int:
    """The offset after the last complete row. A line break inside a quoted cell does not end a row."""
    if b'"' not in data:
        return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    delimiter = rf"\x{ord(separator):02x}"
    rest = rf"[^{delimiter}\r\n]*"
    cell = rf'(?:"(?:[^"]|"")*"(?:[^"{delimiter}\r\n]{rest})?|[^"{delimiter}\r\n]{rest})?'
    rows = pc.extract_regex(pa.array([data], pa.binary()), rf"^(?P<rows>(?:{cell}(?:{delimiter}{cell})*[\r\n])*)")
    return int(pc.binary_length(rows.field("rows"))[0].as_py())


def _parse(data: bytes, dialect: Dialect, n_rows_above: int) -> list[Cells]:
    names = numbered(len(dialect.names))
    invalid_rows = []

    def on_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(" \t" + dialect.separator):
            return "skip"
        invalid_rows.append(row)
        return "error"

    data.decode()  # raises unless it is UTF-8
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                newlines_in_values=True,
                ignore_empty_lines=len(names) > 1,
                invalid_row_handler=on_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        if not invalid_rows:
            raise
        row = invalid_rows[0]
        raise TreeLRError(
            f"Row {n_rows_above + row.number} has {row.actual_columns} cells, but the table has {len(names)} "
            f"columns: {row.text[:80]!r}. Fix or remove the row, and quote any cell that holds {dialect.separator!r}."
        ) from None
    columns = [column.combine_chunks() for column in table.columns]
    if f'{dialect.separator} "'.encode() in data:  # Arrow sees no quote after a space
        columns = [pc.replace_substring_regex(column, r'^ +"([^"]*)" *$', r"\1") for column in columns]
    return list(map(unescape_formulas, columns)) if b"'" in data else columns


def _without_empty_rows(block: RowBlock) -> RowBlock:
    def is_empty(column: Cells) -> pa.BooleanArray:
        return matches(column, r"^[\s-]*$" if len(block.columns) > 1 else r"^\s*$")  # dashes underline a header

    if not any_true(is_empty(block.columns[0])):
        return block
    kept = pc.invert(reduce(pc.and_, map(is_empty, block.columns)))
    return RowBlock([column.filter(kept) for column in block.columns], block.rows[np.asarray(kept)], block.done)


def sniff(head: str, *, whole: bool, header: bool | None, hints: Collection[str]) -> Dialect:
    """Detect the dialect from `head`, the start or the `whole` of a file. `hints` are expected column names."""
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
        header = _is_header(first, body, hints)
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


def _is_header(first: _Row, body: Sequence[_Row], hints: Collection[str]) -> bool:
    """Whether the first row holds column names. Raises where it could be names or data."""
    types = _cell_types(first)
    words = {loosely(cell) for cell, cell_type in zip(first, types, strict=True) if cell_type == "word"}
    if words & {loosely(hint) for hint in hints}:
        return True
    if not body:
        return "number" not in types
    columns = list(zip(*body[:100], strict=True))
    below = _cell_types([cell for column in columns for cell in column])
    n_rows = len(columns[0])
    counts = [Counter(below[i * n_rows : (i + 1) * n_rows]) for i in range(len(columns))]
    numeric = [i for i, count in enumerate(counts) if count["number"] > 4 * count["word"]]
    over_numbers = Counter(types[i] for i in numeric)
    if over_numbers["word"] and over_numbers["word"] >= over_numbers["number"]:
        return True
    digits = [cell.strip() for cell, cell_type in zip(first, types, strict=True) if cell_type == "number"]
    sequences = [[str(n + start) for n in range(len(digits))] for start in (0, 1)]
    is_sequence = len(digits) > 2 and digits in sequences  # as in the column names 0, 1, 2
    if is_sequence and (len(digits) > 5 or any("." in cell for i in numeric for cell in columns[i])):
        return True
    if is_sequence or over_numbers["word"]:
        raise TreeLRError(
            f"Its first row ({listed(first, 6)}) could be column names or data. Pass --header or --no-header."
        )
    recurs = any(cell.strip() and cell in column for cell, column in zip(first, columns, strict=True))
    return not over_numbers["number"] and not recurs and bool(words)
