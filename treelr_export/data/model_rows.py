"""A model's input rows, from a table on disk."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from treelr_export.data import libsvm
from treelr_export.data.column_names import model_columns, numbered, whole_names
from treelr_export.data.frames import to_rows
from treelr_export.data.stored import RowBlock
from treelr_export.data.table_source import TableLike
from treelr_export.data.tables import ReadAs, TableFile, open_table, reading
from treelr_export.errors import TreeLRError
from treelr_export.model.columns import Column, Rows


def stream_rows(
    table: TableFile,
    columns: Sequence[Column],
    *,
    named: bool = True,
    beside: Sequence[tuple[str, ReadAs]] = (),
    absent: Callable[[], float] | None = None,
) -> Iterator[tuple[Rows, RowBlock]]:
    """`stream_batches`, with each batch as `Rows`."""
    names, text = [column.name for column in columns], {column.name for column in columns if column.is_text}
    for batch, block in stream_batches(table, columns, named=named, beside=beside, absent=absent):
        with reading(block.file):
            rows = to_rows(batch, names=names, text=text, columns=columns, first_row=first_row_of(block))
        yield rows, block


def first_row_of(block: RowBlock) -> int:
    """The number that messages give to a block's first row."""
    return int(block.rows_in_file[0]) if len(block.rows_in_file) else 1


def stream_batches(
    table: TableFile,
    columns: Sequence[Column],
    *,
    named: bool = True,
    beside: Sequence[tuple[str, ReadAs]] = (),
    absent: Callable[[], float] | None = None,
    compact: Mapping[str, Any] | None = None,
) -> Iterator[tuple[pa.RecordBatch, RowBlock]]:
    """Stream the model's columns in constant memory. Each batch comes with the `beside` columns, such as a target.

    `absent` gives the value that the model reads for an entry that a sparse file leaves out. `compact` is that entry
    of a compact file's metadata: a table that is read by position may then have all of the model's columns.
    """
    extra_names = table.find(name for name, _ in beside)
    extra = [(name, kind) for name, (_, kind) in zip(extra_names, beside, strict=True)]
    names = [column.name for column in columns]
    with reading(table.path):
        if not table.is_sparse:
            names = _match(names, table, named, extra_names, compact)
        elif any(libsvm.index_of(name) is not None for name in names):  # trained from LibSVM, with 0 for absent
            table.find(name for name in names if libsvm.index_of(name) is None)
            absent = float
        elif compact:
            names = libsvm.model_names(table.names, compact["n_columns"], table.source.first_index)
            names = [names[position] for position in compact["positions"]]
        else:
            names = libsvm.model_names(table.names, len(names), table.source.first_index)
    kinds: list[ReadAs] = [frozenset(column.categories or ()) if column.is_text else "numbers" for column in columns]
    for block in table.blocks([*zip(names, kinds, strict=True), *extra], absent or _refuse_absent, respell=False):
        batch = pa.RecordBatch.from_arrays(block.columns[: len(names)], [column.name for column in columns])
        yield batch, replace(block, columns=block.columns[len(names) :])


def _refuse_absent() -> float:
    raise TreeLRError(
        "Its rows leave entries out, which this model could read as 0 or as missing. Give CSV or Parquet."
    )


def read_rows(
    path: TableLike, columns: Sequence[Column], named: bool = True, *, header: bool | None = None, absent: float = 0.0
) -> Rows:
    """Every row of a table. `absent` is the value of an entry that a sparse file leaves out."""
    table = open_table(path, header=header, hints=[column.name for column in columns])
    if table.is_sparse and (sparse_rows := _read_sparse(table, columns, absent)) is not None:
        return sparse_rows
    blocks = [rows for rows, _ in stream_rows(table, columns, named=named, absent=lambda: absent)]
    return Rows(np.concatenate([rows.numbers for rows in blocks]), np.concatenate([rows.text for rows in blocks]))


def _read_sparse(table: TableFile, columns: Sequence[Column], absent: float) -> Rows | None:
    """A LibSVM table as `SparseRows`, if the model reads nothing but numbers from its entries."""
    from scipy import sparse

    from treelr_export.model.csr import as_sparse_rows

    if reads_entries_by_position(columns):
        blocks = stream_matrices(table, len(columns))
    elif not any(column.is_text or libsvm.index_of(column.name) is None for column in columns):
        blocks, absent = _matrices(table, [column.name for column in columns], ()), 0.0
    else:
        return None
    return as_sparse_rows(sparse.vstack([matrix for matrix, _ in blocks]), absent)


def reads_entries_by_position(columns: Sequence[Column]) -> bool:
    return not any(column.is_text or libsvm.index_of(column.name) is not None for column in columns)


def stream_matrices(table: TableFile, n_columns: int, beside: Sequence[str] = ()) -> Iterator[tuple[Any, RowBlock]]:
    """A LibSVM table as CSR matrices for a model that `reads_entries_by_position`, each with any of `libsvm.TEXT`."""
    with reading(table.path):
        names = libsvm.model_names(table.names, n_columns, table.source.first_index)
    return _matrices(table, names, beside)


def _matrices(table: TableFile, names: Sequence[str], beside: Sequence[str]) -> Iterator[tuple[Any, RowBlock]]:
    indices = np.array(list(map(libsvm.index_of, names)))
    for position, part in enumerate(table.parts):
        assert isinstance(part.stored, libsvm.LibsvmFile)
        with reading(part.title):
            for matrix, block in part.stored.matrices(indices, beside):
                yield matrix, replace(block, done=(position + block.done) / len(table.parts), file=part.title)


def _match(
    wanted: Sequence[str], table: TableFile, named: bool, others: Collection[str], compact: Mapping[str, Any] | None
) -> list[str]:
    """The file's name for each column. Matching by position skips `others` and the table's `fillers`."""
    names = list(table.names)
    others = {*others, *table.fillers}
    rest = [name for name in names if name not in others]
    in_files = [name for name in names if name not in table.parts[0].partition]
    unnamed = not named or (tuple(in_files) == numbered(len(in_files)) and not set(wanted) <= set(names))
    if compact and unnamed and len(rest) >= compact["n_columns"]:  # matched as the whole model is
        matched = _match(whole_names(wanted, compact), table, named, others, None)
        return [matched[index] for index in compact["positions"]]
    if len(rest) > len(wanted):
        rest = [name for name in rest if name not in table.parts[0].partition]
    if unnamed and len(rest) == len(wanted):
        return [rest[index] for index in model_columns(wanted, rest, named=False)]
    return [names[index] for index in model_columns(wanted, names, named=named)]
