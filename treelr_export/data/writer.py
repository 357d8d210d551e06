"""Write a table atomically, a block at a time.

CSV lines are joined with Arrow's string functions, because `pyarrow.csv.CSVWriter` cannot quote only the cells that
need it: it quotes all text or refuses any that holds a separator. It also writes a missing value in a table of one
column as a blank line, which readers skip.
"""

import gzip
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from treelr_export._format import counted
from treelr_export.data.atomic import replacing
from treelr_export.data.cells import Cells, any_true, matches
from treelr_export.data.overwrite import Kind, check_output
from treelr_export.errors import TreeLRError

_SEPARATORS = {".csv": ",", ".txt": ",", ".tsv": "\t", ".tab": "\t"}
# A phone number with spaces, or a row of signs, begins like a formula but does not parse as one.
_NO_FORMULA = r"^([+-]\d+( \d+)+|[+-]+)$"

_Append: TypeAlias = Callable[[pa.RecordBatch | pa.Table], None]


@contextmanager
def writing_table(
    path: str | os.PathLike[str],
    *,
    inputs: Iterable[str | os.PathLike[str]] = (),
    on_escape: Callable[[int], object] = int,
) -> Iterator[_Append]:
    """Yield a function that appends an Arrow batch or table. Call it at least once, always with one schema.

    The name's ending picks the format: .csv or .tsv, either with .gz, or .parquet.
    It may replace another table, but none of `inputs`.
    `on_escape` is called with the number of cells in each block that gained an apostrophe, so as not to be formulas.
    """
    path = Path(path)
    name = path.name.lower()
    ending = Path(name.removesuffix(".gz")).suffix
    if ending not in _SEPARATORS and not name.endswith((".parquet", ".pq")):
        raise TreeLRError(f"Cannot tell which format to write {path} in. End its name with .csv, .tsv or .parquet.")
    check_output(path, Kind.TABLE, inputs)
    with replacing(path) as temporary, temporary.open("wb") as file:
        if ending not in _SEPARATORS:
            with _parquet(file) as write:
                yield write
        elif name.endswith(".gz"):
            with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as compressed:
                yield _delimited(compressed.write, _SEPARATORS[ending], on_escape)
        else:
            yield _delimited(file.write, _SEPARATORS[ending], on_escape)


@contextmanager
def _parquet(file: IO[bytes]) -> Iterator[_Append]:
    writer = None

    def write(batch: pa.RecordBatch | pa.Table) -> None:
        nonlocal writer
        if writer is None:
            # Scores neither repeat nor compress, and trying costs more than computing them.
            text = [field.name for field in batch.schema if pa.types.is_string(field.type)]
            text += [field.name for field in batch.schema if pa.types.is_dictionary(field.type)]  # to keep their order
            compression = {
                field.name: "none" if pa.types.is_floating(field.type) else "snappy" for field in batch.schema
            }
            writer = pq.ParquetWriter(
                file, batch.schema, use_dictionary=text, compression=compression, write_statistics=False
            )
        writer.write(batch)

    try:
        yield write
    finally:
        if writer is not None:
            writer.close()


def _delimited(
    write_bytes: Callable[[pa.Buffer], object], separator: str, on_escape: Callable[[int], object]
) -> _Append:
    started = False

    def write_rows(columns: Sequence[pa.Array], names: Sequence[str]) -> None:
        cells, n_escaped = zip(*(_cells(*pair, separator) for pair in zip(columns, names, strict=True)), strict=True)
        write_bytes(_lines(list(cells), separator))
        on_escape(sum(n_escaped))

    def write(batch: pa.RecordBatch | pa.Table) -> None:
        nonlocal started
        names = batch.schema.names
        if not started:
            started = True
            write_rows([pa.array([name]) for name in names], names)
        for part in batch.to_batches() if isinstance(batch, pa.Table) else [batch]:
            write_rows(part.columns, names)

    return write


def _lines(columns: list[Cells], separator: str) -> pa.Buffer:
    lines = pc.binary_join_element_wise(*columns, separator)
    lines = pc.binary_join_element_wise(pc.if_else(pc.equal(lines, ""), '""', lines), "\n", "")
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()


def _cells(column: pa.Array, name: str, separator: str) -> tuple[Cells, int]:
    """Text, quoted only where needed, and the number of cells that were escaped."""
    try:
        cells = column.cast(pa.string()).fill_null("")
    except pa.ArrowException as error:
        raise TreeLRError(
            f"Column {name!r} holds {column.type}, which CSV cannot store. Write a .parquet file."
        ) from error
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return cells, 0
    cells, n_escaped = _escape_formulas(cells)
    needs_quotes = matches(cells, f'[{separator};"\r\n]')
    if any_true(needs_quotes):
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
        cells = pc.if_else(needs_quotes, quoted, cells)
    return cells, n_escaped


def _is_formula(cells: Cells) -> pa.BooleanArray:
    """Whether a cell begins like a formula, ignoring leading apostrophes."""
    signed_number = r"^'*\s*[+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*$"
    return pc.and_not(matches(cells, r"(?s)^'*(\s*[=+\-@].|[\t\r])"), matches(cells, signed_number))


def _escape_formulas(cells: Cells) -> tuple[Cells, int]:
    """Put an apostrophe before what a spreadsheet would run, so that it stays text."""
    if not any_true(matches(cells, r"^['\s=+\-@]")):
        return cells, 0
    runs = pc.and_not(_is_formula(cells), matches(cells, _NO_FORMULA))
    return pc.if_else(runs, pc.binary_join_element_wise("'", cells, ""), cells), runs.true_count


def escape_notice(n_cells: int) -> str:
    """What a report says of the cells that `_escape_formulas` changed."""
    return (
        f"{counted(n_cells, 'cell')} gained a leading apostrophe, since a spreadsheet would run such text as a "
        "formula. Write a .parquet file to keep it as it is."
    )


def unescape_formulas(cells: Cells) -> Cells:
    """The inverse of `_escape_formulas`."""
    escaped = pc.starts_with(cells, "'")
    if not any_true(escaped):
        return cells
    return pc.if_else(pc.and_(escaped, _is_formula(cells)), pc.utf8_slice_codeunits(cells, 1), cells)
