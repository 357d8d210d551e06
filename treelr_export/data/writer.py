"""Write a table a block at a time, so that it appears whole or not at all."""

import gzip
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from treelr_export.data.atomic import replacing, spare_inputs
from treelr_export.data.cells import anywhere, guard_formulas, matches
from treelr_export.errors import TreeLRError

_SEPARATORS = {".csv": ",", ".txt": ",", ".tsv": "\t", ".tab": "\t"}


@contextmanager
def writing_table(
    path: str | os.PathLike[str], *, inputs: Iterable[str | os.PathLike[str]] = ()
) -> Iterator[Callable[[Any], None]]:
    """Yield a function that appends an Arrow batch or table. Call it at least once, always with one schema.

    The name's ending picks the format: .csv or .tsv, either with .gz, or .parquet. None of `inputs` is overwritten.
    """
    path = Path(path)
    name = path.name.lower()
    ending = Path(name.removesuffix(".gz")).suffix
    if ending not in _SEPARATORS and not name.endswith((".parquet", ".pq")):
        raise TreeLRError(f"Cannot tell which format to write {path} in. End its name with .csv, .tsv or .parquet.")
    spare_inputs(path, inputs)
    with replacing(path) as draft, draft.open("wb") as file:
        if ending not in _SEPARATORS:
            with _parquet(file) as write:
                yield write
        elif name.endswith(".gz"):
            with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as packed:
                yield _delimited(packed.write, _SEPARATORS[ending])
        else:
            yield _delimited(file.write, _SEPARATORS[ending])


@contextmanager
def _parquet(file: IO[bytes]) -> Iterator[Callable[[Any], None]]:
    writer = None

    def write(batch: Any) -> None:
        nonlocal writer
        if writer is None:
            # Scores neither repeat nor compress, and trying costs more than computing them.
            text = [field.name for field in batch.schema if pa.types.is_string(field.type)]
            packed = {field.name: "none" if pa.types.is_floating(field.type) else "snappy" for field in batch.schema}
            writer = pq.ParquetWriter(
                file, batch.schema, use_dictionary=text, compression=packed, write_statistics=False
            )
        writer.write(batch)

    try:
        yield write
    finally:
        if writer is not None:
            writer.close()


def _delimited(put: Callable[[Any], object], separator: str) -> Callable[[Any], None]:
    started = False

    def write(batch: Any) -> None:
        nonlocal started
        names = batch.schema.names
        if not started:
            started = True
            put(_lines([_cells(pa.array([name]), name, separator) for name in names], separator))
        for part in batch.to_batches() if isinstance(batch, pa.Table) else [batch]:
            put(_lines([_cells(*pair, separator) for pair in zip(part.columns, names, strict=True)], separator))

    return write


def _lines(columns: list[Any], separator: str) -> Any:
    lines = pc.binary_join_element_wise(*columns, separator)
    lines = pc.binary_join_element_wise(pc.if_else(pc.equal(lines, ""), '""', lines), "\n", "")
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()


def _cells(column: Any, name: str, separator: str) -> Any:
    """Text, quoted only where needed."""
    try:
        cells = column.cast(pa.string()).fill_null("")
    except pa.ArrowException as error:
        raise TreeLRError(f"Column {name!r} holds {column.type}, which CSV cannot. Write a .parquet file.") from error
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return cells
    cells = guard_formulas(cells)
    if anywhere(special := matches(cells, f'[{separator};"\r\n]')):
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
        cells = pc.if_else(special, quoted, cells)
    return cells
