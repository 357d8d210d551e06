"""Read a CSV or TSV file as columns of text.

Arrow parses each block. Where a block's last row ends is found here, because after a quote that is never closed,
`pyarrow.csv.open_csv` reads the rest of the file into one cell, without an error.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from treelr_export.data.cells import Cells, any_true, is_number, matches, trimmed
from treelr_export.data.column_names import numbered
from treelr_export.data.dialect import Dialect
from treelr_export.data.stored import Request, RowBlock, opened
from treelr_export.data.table_source import SourceFile
from treelr_export.data.writer import unescape_formulas
from treelr_export.errors import TreeLRError

BLOCK_BYTES = 1 << 21  # also the limit on the length of one row
EmptyRows: TypeAlias = Literal["skip", "refuse", "keep"]  # what becomes of a row of separators alone


@dataclass(frozen=True)
class DelimitedFile:
    file: SourceFile
    dialect: Dialect
    empty_rows: EmptyRows
    format: ClassVar[str] = "CSV"
    fixed_columns: ClassVar[bool] = True
    types: ClassVar[Mapping[str, pa.DataType]] = {}

    @property
    def names(self) -> tuple[str, ...]:
        return self.dialect.names

    def blocks(self, names: Sequence[str], request: Request) -> Iterator[RowBlock]:
        indices = {name: index for index, name in enumerate(self.names)}
        last = None
        for block in _read_blocks(self.file, self.dialect):
            if self.empty_rows != "keep":
                block = _without_empty_rows(block, refuse=self.empty_rows == "refuse")
            last = block if len(block.rows) else last
            yield replace(block, columns=[block.columns[indices[name]] for name in names])
        if last is not None:
            _refuse_totals(last, request.categories)


def _read_blocks(file: SourceFile, dialect: Dialect) -> Iterator[RowBlock]:
    n_rows = 0
    with opened(file) as (stream, done):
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
            if end if len(dialect.names) == 1 else pending[:end].strip():
                columns = _parse(pending[:end], dialect, n_rows)
                rows = np.arange(len(columns[0])) + n_rows + 1
                n_rows += len(rows)
                yield RowBlock(columns, rows, done())
            if not chunk:
                break
            pending = pending[end:]


def _refuse_totals(block: RowBlock, categories: Collection[Collection[str]]) -> None:
    """A spreadsheet's last row may hold totals, which must not be read as data."""
    for column in block.columns[:2]:
        totals = np.asarray(matches(column, r"(?i)^\s*((grand )?totals?|sum):?\s*$"))
        if len(totals) < 2 or not totals[-1] or totals.sum() > 1:
            continue
        mark = column[-1].as_py()
        filled = trimmed(pa.array([other[-1].as_py() for other in block.columns])).drop_null()
        is_all_words = len(filled) > 1 and not any_true(is_number(filled))
        if not is_all_words and not any(mark in known or mark.strip() in known for known in categories):
            raise TreeLRError(
                f"Row {block.rows[-1]}, the last, is marked {mark!r}. Remove the totals. "
                "If the row is data, move it up, or save the table as Parquet."
            )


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


def _without_empty_rows(block: RowBlock, refuse: bool) -> RowBlock:
    def is_empty(column: Cells) -> pa.BooleanArray:
        return matches(column, r"^[\s-]*$" if len(block.columns) > 1 else r"^\s*$")  # dashes underline a header

    if not any_true(is_empty(block.columns[0])):
        return block
    empty = np.asarray(reduce(pc.and_, map(is_empty, block.columns)))
    if refuse and empty.any():
        raise TreeLRError(
            f"Row {block.rows[empty.argmax()]} is empty, so it could be a spacer or a row of missing values. "
            "Delete such rows, or pass --score-empty-rows to score them."
        )
    return block.filter(~empty)
