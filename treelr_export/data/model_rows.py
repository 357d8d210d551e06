"""A model's input rows, from a table on disk."""

import os
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from treelr_export.data.column_names import model_columns, numbered
from treelr_export.data.delimited import RowBlock
from treelr_export.data.frames import to_rows
from treelr_export.data.tables import ReadAs, TableFile, open_table, reading
from treelr_export.model.columns import CategoryIds, Column, Rows


def stream_rows(
    table: TableFile,
    columns: Sequence[Column],
    *,
    named: bool = True,
    beside: Sequence[tuple[str, ReadAs]] = (),
    ids: Sequence[CategoryIds] = (),
) -> Iterator[tuple[Rows, RowBlock]]:
    """Stream the model's rows in constant memory. Each block comes with the `beside` columns, such as a target."""
    extra_names = table.find(name for name, _ in beside)
    extra = [(name, kind) for name, (_, kind) in zip(extra_names, beside, strict=True)]
    with reading(table.path):
        names = _match([column.name for column in columns], table, named, extra_names)
    kinds: list[ReadAs] = [frozenset(column.categories or ()) if column.is_text else "numbers" for column in columns]
    text = {name for name, column in zip(names, columns, strict=True) if column.is_text}
    for block in table.blocks([*zip(names, kinds, strict=True), *extra]):
        batch = pa.RecordBatch.from_arrays(block.columns[: len(names)], names)
        first_row = int(block.rows[0]) if len(batch) else 1
        with reading(table.path):
            rows = to_rows(batch, names=names, text=text, ids=ids, first_row=first_row)
        yield rows, RowBlock(block.columns[len(names) :], block.rows, block.done)


def read_rows(
    path: str | os.PathLike[str], columns: Sequence[Column], named: bool = True, *, header: bool | None = None
) -> Rows:
    """Every row of a file."""
    table = open_table(path, header=header, hints=[column.name for column in columns])
    blocks = [rows for rows, _ in stream_rows(table, columns, named=named)]
    return Rows(np.concatenate([rows.numbers for rows in blocks]), np.concatenate([rows.text for rows in blocks]))


def _match(wanted: Sequence[str], table: TableFile, named: bool, others: Collection[str]) -> list[str]:
    """The file's name for each column. Matching by position skips `others` and the table's `fillers`."""
    names = list(table.names)
    others = {*others, *table.fillers}
    rest = [name for name in names if name not in others]
    unnamed = not named or (table.names == numbered(len(names)) and not set(wanted) <= set(names))
    if unnamed and len(rest) == len(wanted):
        return [rest[index] for index in model_columns(wanted, rest, named=False)]
    return [names[index] for index in model_columns(wanted, names, named=named)]
