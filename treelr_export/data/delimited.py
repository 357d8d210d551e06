"""The cells of a CSV or TSV file as text, a block at a time."""

import codecs
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from treelr_export.data.cells import anywhere, matches, unguard_formulas
from treelr_export.data.column_names import numbered
from treelr_export.data.dialect import Dialect
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Ints

BLOCK_BYTES = 1 << 21  # also the limit on the length of one row
_CODECS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
NOT_UTF8 = "It is not UTF-8 text or Parquet. Save it as CSV in UTF-8."


@dataclass(frozen=True)
class Block:
    columns: list[Any]  # Arrow arrays
    rows: Ints  # (n_rows,); each row's number, counted from 1 below the header
    done: float  # the share of the file that has been read


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Callable[[], float]]]:
    """The file's bytes, unpacked, and a function that gives the share read."""
    with ExitStack() as stack:
        raw = pa.OSFile(str(path))  # closed when dropped, as Arrow may still be reading ahead on its own thread
        magic, size = raw.read(8), max(raw.size(), 1)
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


def read_blocks(path: Path, dialect: Dialect) -> Iterator[Block]:
    """Every row that holds anything."""
    n_rows, last = 0, None
    with _opened(path) as (stream, done):
        stream.read(dialect.n_bytes_above)
        pending = b""
        while True:
            fresh = stream.read(BLOCK_BYTES)
            pending += fresh + stream.read(1) if fresh.endswith(b"\r") else fresh  # never part CR from LF
            end = _end_of_rows(pending, dialect.separator) if fresh else len(pending)
            if not fresh and _end_of_rows(pending + b"\n", dialect.separator) <= end:
                end = 0
            if not end and pending and (not fresh or len(pending) > 2 * BLOCK_BYTES):
                raise TreeLRError(
                    f"Row {n_rows + 1} opens a quote that is never closed, or is over {BLOCK_BYTES >> 20} MB long. "
                    "Fix the row, or save the file again."
                )
            if pending[:end].strip():
                columns = _parse(pending[:end], dialect, n_rows)
                rows = np.arange(len(columns[0])) + n_rows + 1
                n_rows += len(rows)
                block = _without_empty_rows(Block(columns, rows, done()))
                last = block if len(block.rows) else last
                yield block
            if not fresh:
                break
            pending = pending[end:]
    if last is not None:
        _refuse_totals(last)


def _refuse_totals(block: Block) -> None:
    """A spreadsheet's last row may add up the others, and would pass for one more row."""
    for column in block.columns[:2]:
        totals = np.asarray(matches(column, r"(?i)^\s*((grand )?totals?|sum):?\s*$"))
        if totals[-1] and totals.sum() == 1 < len(totals):
            raise TreeLRError(f"Row {block.rows[-1]}, the last, is marked {column[-1].as_py()!r}. Remove the totals.")


def _end_of_rows(data: bytes, separator: str) -> int:
    """Where the last whole row ends. A line break inside a quoted cell ends no row."""
    if b'"' not in data:
        return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    gap = rf"\x{ord(separator):02x}"
    rest = rf"[^{gap}\r\n]*"
    cell = rf'(?:"(?:[^"]|"")*"(?:[^"{gap}\r\n]{rest})?|[^"{gap}\r\n]{rest})?'
    rows = pc.extract_regex(pa.array([data], pa.binary()), rf"^(?P<rows>(?:{cell}(?:{gap}{cell})*[\r\n])*)")
    return int(pc.binary_length(rows.field("rows"))[0].as_py())


def _parse(data: bytes, dialect: Dialect, n_rows_above: int) -> list[Any]:
    names, misfits = numbered(len(dialect.names)), []

    def on_misfit(row: Any) -> str:
        if not row.text.strip(" \t" + dialect.separator):
            return "skip"
        misfits.append(row)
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
                invalid_row_handler=on_misfit,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        if not misfits:
            raise
        row = misfits[0]
        raise TreeLRError(
            f"Row {n_rows_above + row.number} has {row.actual_columns} cells, but the table has {len(names)} "
            f"columns: {row.text[:80]!r}. Fix or remove the row, and quote any cell that holds {dialect.separator!r}."
        ) from None
    columns = [column.combine_chunks() for column in table.columns]
    if f'{dialect.separator} "'.encode() in data:  # Arrow sees no quote after a space
        columns = [pc.replace_substring_regex(column, r'^ +"([^"]*)" *$', r"\1") for column in columns]
    return list(map(unguard_formulas, columns)) if b"'" in data else columns


def _without_empty_rows(block: Block) -> Block:
    def blank(column: Any) -> Any:
        return matches(column, r"^[\s-]*$" if len(block.columns) > 1 else r"^\s*$")  # dashes rule off a header

    if not anywhere(blank(block.columns[0])):
        return block
    kept = pc.invert(reduce(pc.and_, map(blank, block.columns)))
    return Block([column.filter(kept) for column in block.columns], block.rows[np.asarray(kept)], block.done)
