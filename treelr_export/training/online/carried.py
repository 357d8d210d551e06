"""The impressions' columns on their way through a join. DuckDB never sees them, so they come out as they went in."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice, pairwise
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from treelr_export.data.cells import CellLocation, TypeInference, any_true, matches
from treelr_export.data.parquet import ParquetFile
from treelr_export.data.tables import ReadAs, TableFile
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Ints
from treelr_export.training.online.event_logs import EventLog

_BUCKET_BYTES = 32 << 20
_BUCKET_ROWS = 1 << 18
_CHANGED = "A table changed while it was read. Run the command again once its files are complete."


class CarriedColumns:
    """Every column of the impressions, read from `logs`: the new impressions, and any that an earlier join held.

    Cells of a CSV file stay text. Only where the output is `typed` do columns of numbers and the time get their types.
    """

    def __init__(self, logs: Sequence[EventLog], *, typed: bool) -> None:
        self._logs, self._typed = logs, typed
        self.names = list(logs[0].table.names)
        self._number_types = self._infer_numbers()
        self._fields, self._categories = _stored_fields(logs[0].table)

    def tables(self) -> Iterator[pa.Table]:
        """Blocks of rows, all of one schema. The held impressions come first."""
        streams = [self._read(log) for log in self._logs]
        firsts = [next(stream) for stream in streams]
        types = [self._common_type([first[index].type for first in firsts]) for index in range(len(self.names))]
        for first, stream in reversed(list(zip(firsts, streams, strict=True))):
            for columns in chain([first], stream):
                cast = [_cast(*arguments) for arguments in zip(columns, types, self.names, strict=True)]
                yield pa.Table.from_arrays(cast, self.names)

    def as_stored(self, table: pa.Table) -> pa.Table:
        """With the types of a Parquet file that reading simplifies: dictionaries, and the other kinds of text."""
        for index, name in enumerate(self.names):
            field, column = self._fields.get(name), table.column(index)
            if field is None or not self._typed:
                continue
            if name in self._categories:
                with _naming(name):
                    column = _encoded(column.combine_chunks(), self._categories[name], field.type)
            elif field.type == pa.null():
                column = pa.nulls(len(column)) if self._is_always_null(name) else column
            elif column.type == pa.string():
                column = _cast(column, field.type, name)
            field = field.with_type(column.type).with_nullable(field.nullable or len(self._logs) > 1)
            table = table.set_column(index, field, column)
        return table

    def _is_always_null(self, name: str) -> bool:
        return all(part.stored.types.get(name) == pa.null() for log in self._logs for part in log.table.parts)

    def _read(self, log: EventLog) -> Iterator[list[pa.Array]]:
        wanted: list[tuple[str, ReadAs]] = []
        for name, spelling in zip(self.names, log.table.find(self.names), strict=True):
            if self._typed and name == self._logs[0].time and name not in self._logs[0].table.types:
                wanted.append((log.time, "times"))
            else:
                wanted.append((spelling, "any" if name in self._number_types else "text"))
        return (block.columns for block in log.table.blocks(wanted))

    def _infer_numbers(self) -> dict[str, pa.DataType]:
        """The columns of cells to write as numbers. In a comma-separated output, another decimal mark would mislead."""
        log = self._logs[0]
        decimals = log.table.dialect.decimals if log.table.dialect else None
        if not self._typed and not (decimals and (decimals.mark == "," or decimals.doubt_points)):
            return {}
        names = [name for name in self.names if name not in log.table.types and name not in log.ids]
        inferences = {name: TypeInference() for name in names}
        has_long_integers = set()
        for table in (log.table for log in self._logs if names):
            for block in table.blocks([(name, "text") for name in table.find(names)]):
                for name, column in zip(names, block.columns, strict=True):
                    cells = _cast(column, pa.string(), name).fill_null("")
                    inferences[name].update(cells, CellLocation(name, block.rows))
                    if any_true(matches(cells, r"^\s*[+-]?\d{16,}\s*$")):
                        has_long_integers.add(name)
        types = {}
        for name, inference in inferences.items():
            with suppress(TreeLRError):  # a mix of numbers and words is text
                dtype = inference.dtype()
                if (dtype == pa.int64() and self._typed) or (dtype == pa.float64() and name not in has_long_integers):
                    types[name] = dtype
        return types

    def _common_type(self, types: list[pa.DataType]) -> pa.DataType:
        if len(set(types)) > 1 and not self._typed:
            return pa.string()
        with suppress(pa.ArrowException):
            schemas = [pa.schema({"column": dtype}) for dtype in types]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        return types[0]


def reordered(tables: Iterable[pa.Table], ranks: Array, spool: IO[bytes]) -> Iterator[pa.Table]:
    """Sort rows in bounded memory, into at least one table. `ranks` has each row's new position, or -1 to drop it.

    Rows go to `spool` in buckets of consecutive ranks, and each bucket is then sorted in memory.
    """
    pieces: dict[int, list[tuple[int, int, int]]] = defaultdict(list)  # offset, bytes of ranks, bytes of rows
    n_read = bucket_rows = 0
    for table in tables:
        table_ranks = np.asarray(ranks[n_read : n_read + len(table)])
        if len(table_ranks) < len(table):
            raise TreeLRError(_CHANGED)
        if not n_read:
            yield table.slice(0, 0)
            bucket_rows = min(max(_BUCKET_BYTES * len(table) // max(table.nbytes, 1), 1), _BUCKET_ROWS)
        n_read += len(table)
        order = np.argsort(table_ranks)[np.count_nonzero(table_ranks < 0) :]
        buckets, starts = np.unique(table_ranks[order] // bucket_rows, return_index=True)
        for bucket, (start, stop) in zip(buckets.tolist(), pairwise([*starts, len(order)]), strict=True):
            rows, offset = order[start:stop], spool.tell()
            sizes = spool.write(table_ranks[rows].tobytes()), spool.write(_serialized(_take(table, rows)))
            pieces[bucket].append((offset, *sizes))
    if n_read != len(ranks):
        raise TreeLRError(_CHANGED)
    for bucket in sorted(pieces):
        bucket_ranks, parts = [], []
        for offset, rank_bytes, row_bytes in pieces[bucket]:
            spool.seek(offset)
            bucket_ranks.append(np.frombuffer(spool.read(rank_bytes), ranks.dtype))
            parts.append(pa.ipc.open_stream(spool.read(row_bytes)).read_all())
        yield _take(pa.concat_tables(parts), np.argsort(np.concatenate(bucket_ranks)))


def _serialized(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _take(table: pa.Table, rows: Ints) -> pa.Table:
    def take(column: pa.ChunkedArray) -> pa.Array:
        try:
            return column.take(rows)
        except pa.ArrowNotImplementedError:  # as for the view types
            whole = column.combine_chunks()
            return pa.concat_arrays([whole.slice(row, 1) for row in rows.tolist()])

    return pa.Table.from_arrays([take(column) for column in table.columns], schema=table.schema)


def _stored_fields(table: TableFile) -> tuple[dict[str, pa.Field], dict[str, pa.Array]]:
    """The fields of the first file if it is Parquet, and the categories of its dictionary columns, in their order."""
    stored = table.parts[0].stored
    if not isinstance(stored, ParquetFile):
        return {}, {}
    with pa.OSFile(str(stored.path)) as source:
        file = pq.ParquetFile(source)
        fields = {field.name: field for field in file.schema_arrow}
        names = [name for name, field in fields.items() if pa.types.is_dictionary(field.type)]
        categories = {name: pa.array([], fields[name].type.value_type) for name in names}
        for batch in islice(file.iter_batches(1, columns=names), bool(names)):
            categories = {name: batch.column(name).dictionary for name in names}
    if len(table.parts) > 1:  # another file may hold nulls
        fields = {name: field.with_nullable(True) for name, field in fields.items()}
    return fields, categories


def _encoded(values: pa.Array, categories: pa.Array, dtype: pa.DictionaryType) -> pa.Array:
    values = values.cast(categories.type)
    categories = pc.unique(pa.concat_arrays([categories, values.drop_null()]))
    indices = pc.index_in(values, categories).cast(dtype.index_type)
    return pa.DictionaryArray.from_arrays(indices, categories, ordered=dtype.ordered)


def _cast(column: pa.Array, dtype: pa.DataType, name: str) -> pa.Array:
    with _naming(name):
        return column if column.type == dtype else column.cast(dtype)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise TreeLRError(
            f"Column {name!r} does not fit one type in all the impressions ({error}). Save it with one type in every "
            "file, and hold impressions in the format of their log."
        ) from error
