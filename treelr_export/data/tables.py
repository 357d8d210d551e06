"""Read a table file, whole or a block at a time.

`open_table` picks the format, and `TableFile._raw_blocks` streams that format's columns as they are stored. Selecting
columns, inferring types and converting text come after it, and serve every format.
"""

import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from treelr_export.data import cells
from treelr_export.data.cells import TimeTypeInference, TypeInference
from treelr_export.data.column_names import find_columns
from treelr_export.data.delimited import NOT_UTF8, Dialect, RowBlock, read_blocks, read_head, sniff
from treelr_export.data.source import TableLike, TableSource
from treelr_export.errors import TreeLRError

FractionCallback: TypeAlias = Callable[[float], None]  # called with the fraction done, from 0 to 1
ReadAs: TypeAlias = Literal["any", "text", "numbers", "times"] | frozenset[str]  # or the categories that a model knows
_PARQUET_BLOCK_CELLS = 1 << 20


@contextmanager
def reading(path: object) -> Iterator[None]:
    """Turn any error from reading a file into a `TreeLRError` that names the file."""
    try:
        yield
    except TreeLRError as error:
        raise TreeLRError(f"{path}: {error.message}") from error
    except UnicodeDecodeError as error:
        raise TreeLRError(f"{path}: {NOT_UTF8}") from error
    except (OSError, EOFError, NotImplementedError, pa.ArrowException, zipfile.BadZipFile, zlib.error) as error:
        if isinstance(error, OSError) and error.errno:
            raise TreeLRError(f"Cannot read {path}: {os.strerror(error.errno)}. Check the path.") from error
        raise TreeLRError(f"{path} is damaged or cut off ({str(error).strip()[:200]}). Save it again.") from error


@dataclass(frozen=True)
class TableFile:
    """A table on disk. Make one with `open_table`."""

    path: Path
    names: tuple[str, ...]  # "0", "1", ... where there is no header
    dialect: Dialect | None  # None for Parquet
    source: TableSource
    fraction: float = 1.0  # of the rows to read
    seed: int = 0

    def sampled(self, fraction: float, seed: int) -> "TableFile":
        """The same table with each row kept at random, while it is read. Every pass gives the same rows."""
        if not 0 < fraction <= 1:
            raise TreeLRError(f"subsample is {fraction}, but must be a number above 0 and at most 1.")
        return replace(self, fraction=fraction, seed=seed)

    @property
    def has_header(self) -> bool:
        return self.dialect is None or self.dialect.has_header

    @property
    def fillers(self) -> set[str]:
        """Columns that hold no data: pandas' index, and the empty column after a trailing separator."""
        padding = self.names[-1:] if self.dialect and self.dialect.last_is_empty else ()
        return {"Unnamed: 0", "__index_level_0__", *padding}

    def find(self, names: Iterable[str]) -> list[str]:
        """Each name as the file spells it."""
        with reading(self.path):
            return [self.names[index] for index in find_columns(list(names), self.names)]

    def read(self, columns: Sequence[str] | None = None, **options: Any) -> pa.Table:
        """The whole table. The options are those of `batches`."""
        return pa.Table.from_batches(list(self.batches(columns, **options)))

    def batches(
        self,
        columns: Sequence[str] | None = None,
        *,
        text: Collection[str] = (),
        numbers: Collection[str] = (),
        times: Collection[str] = (),
        labels: Mapping[str, Collection[str]] | None = None,
        progress: FractionCallback | None = None,
    ) -> Iterator[pa.RecordBatch]:
        """At least one batch, all of one schema, in constant memory. Missing cells are null.

        Text that is named in `text` stays as typed, in `numbers` becomes float64, and in `times` timestamps (or
        numbers, if it is all numbers). A column in `labels` is text in which a marker such as NA is missing unless
        it is a listed value. Other columns of a CSV file become int64, float64 or text, which takes a pass over
        the file. Parquet columns that are not text keep their type. Columns are named as in `columns`.
        """
        labels = labels or {}
        kinds: dict[str, ReadAs] = dict.fromkeys(self.find(numbers), "numbers")
        kinds.update(zip(self.find(labels), map(frozenset, labels.values()), strict=True))
        kinds.update(dict.fromkeys(self.find(text), "text"))
        kinds.update(dict.fromkeys(self.find(times), "times"))
        requested = list(self.names if columns is None else columns)
        for block in self.blocks([(name, kinds.get(name, "any")) for name in self.find(requested)]):
            yield pa.RecordBatch.from_arrays(block.columns, requested)
            if progress:
                progress(block.done)

    def blocks(self, wanted: Sequence[tuple[str, ReadAs]]) -> Iterator[RowBlock]:
        """Each wanted column, read as its kind, with the rows' numbers. Names must be as `find` returns them."""
        names = [name for name, _ in wanted]
        with reading(self.path):
            inferences = self._infer_types(wanted)
            converters = [self._converter(kind, inferences.get(index)) for index, (_, kind) in enumerate(wanted)]
            for block in self._raw_blocks(names):
                columns = [
                    convert(column, cells.CellLocation(name, block.rows)) if column.type == pa.string() else column
                    for column, name, convert in zip(block.columns, names, converters, strict=True)
                ]
                yield replace(block, columns=columns)

    def _infer_types(self, wanted: Sequence[tuple[str, ReadAs]]) -> dict[int, TypeInference]:
        """One pass over the columns whose type must be inferred."""
        inferences = {
            index: TimeTypeInference() if kind == "times" else TypeInference()
            for index, (_, kind) in enumerate(wanted)
            if kind == "times" or (kind == "any" and self.dialect)
        }
        names = [wanted[index][0] for index in inferences]
        for block in self._raw_blocks(names) if inferences else ():
            for inference, name, column in zip(inferences.values(), names, block.columns, strict=True):
                if column.type == pa.string():
                    inference.update(column, cells.CellLocation(name, block.rows))
        return inferences

    def _converter(
        self, kind: ReadAs, inference: TypeInference | None
    ) -> Callable[[cells.Cells, cells.CellLocation], pa.Array]:
        """The function that converts one text column of each block."""
        declared = pa.float64() if kind == "numbers" else pa.string()
        dtype = inference.dtype() if inference else declared
        if isinstance(inference, TimeTypeInference) and pa.types.is_timestamp(dtype):
            return inference.to_times
        if dtype != pa.string():
            decimals = self.dialect.decimals if self.dialect else cells.Decimals(".")
            return lambda column, location: cells.to_numbers(column, location, decimals, dtype)
        if not self.dialect:  # Parquet stores nulls, so no text in it stands for a missing value
            return lambda column, location: column
        if kind == "text":
            return lambda column, location: cells.as_typed(column)
        known = kind if isinstance(kind, frozenset) else frozenset()
        return lambda column, location: cells.to_categories(column, location, known)

    def _raw_blocks(self, names: Sequence[str]) -> Iterator[RowBlock]:
        """At least one block of the named columns, unconverted."""
        random = np.random.default_rng(self.seed)
        for block in self._all_raw_blocks(names):
            if self.fraction < 1:
                kept = random.random(len(block.rows)) < self.fraction
                block = RowBlock([column.filter(kept) for column in block.columns], block.rows[kept], block.done)
            yield block

    def _all_raw_blocks(self, names: Sequence[str]) -> Iterator[RowBlock]:
        distinct = list(dict.fromkeys(names))
        indices = dict(zip(distinct, find_columns(distinct, self.names), strict=True))  # refuses a repeated name
        if self.dialect is None:
            yield from _parquet_blocks(self.path, names)
            return
        block = None
        for block in read_blocks(self.path, self.dialect):
            yield replace(block, columns=[block.columns[indices[name]] for name in names])
        if block is None:
            yield RowBlock([pa.array([], pa.string()) for _ in names], np.arange(0), 1.0)


def _parquet_blocks(path: Path, names: Sequence[str]) -> Iterator[RowBlock]:
    distinct = list(dict.fromkeys(names))
    n_rows = 0
    with pa.OSFile(str(path)) as source:
        file = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 18)
        size = min(max(_PARQUET_BLOCK_CELLS // max(len(distinct), 1), 1024), 1 << 16)
        for batch in file.iter_batches(size, columns=distinct, use_threads=False):
            rows = np.arange(n_rows + 1, n_rows + 1 + batch.num_rows)
            n_rows += batch.num_rows
            yield RowBlock(
                [_decode(batch.column(name)) for name in names], rows, n_rows / max(file.metadata.num_rows, 1)
            )
        if not n_rows:
            empty = file.schema_arrow.empty_table()
            yield RowBlock([_decode(empty.column(name).combine_chunks()) for name in names], np.arange(0), 1.0)


def _decode(column: pa.Array) -> pa.Array:
    """Decode a dictionary column, and cast all of Arrow's text types to `string`."""
    if pa.types.is_dictionary(column.type):
        return _decode(column.dictionary).take(column.indices)
    is_text = pa.types.is_large_string(column.type) or pa.types.is_string_view(column.type)
    return column.cast(pa.string()) if is_text else column


def open_table(rows: TableLike, *, header: bool | None = None, hints: Collection[str] = ()) -> TableFile:
    """Detect a file's format and columns. If `header` is None it is detected, with `hints` as expected names."""
    source = TableSource.of(rows)
    if len(source.files) > 1 or source.encoding:
        raise TreeLRError(f"Cannot read {source}. Give one CSV or Parquet file, in UTF-8.")
    path = source.files[0].path
    with reading(path):
        with path.open("rb") as file:
            is_parquet = file.read(5) == b"PAR1\x15" or path.suffix.lower() == ".parquet"
        if is_parquet:
            with pa.OSFile(str(path)) as stream:
                return TableFile(path, tuple(pq.ParquetFile(stream).schema_arrow.names), None, source)
        head, whole = read_head(path)
        dialect = sniff(head, whole=whole, header=header, hints=hints)
        return TableFile(path, dialect.names, dialect, source)
