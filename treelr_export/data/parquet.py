"""Read a Parquet file, and the partition columns in the folder names above a file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from treelr_export.data.stored import BLOCK_CELLS, Request, RowBlock


@dataclass(frozen=True)
class ParquetFile:
    path: Path
    names: tuple[str, ...]
    types: Mapping[str, pa.DataType]
    format: ClassVar[str] = "Parquet"
    fixed_columns: ClassVar[bool] = True

    def blocks(self, names: Sequence[str], request: Request) -> Iterator[RowBlock]:
        n_rows = 0
        with pa.OSFile(str(self.path)) as source:
            file = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 18)
            size = min(max(BLOCK_CELLS // max(len(names), 1), 1024), 1 << 16)
            for batch in file.iter_batches(size, columns=names, use_threads=False):
                rows = np.arange(n_rows + 1, n_rows + 1 + batch.num_rows)
                n_rows += batch.num_rows
                columns = [_decode(batch.column(name)) for name in names]
                yield RowBlock(columns, rows, n_rows / max(file.metadata.num_rows, 1))


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15" or path.suffix.lower() == ".parquet"


def open_parquet(path: Path) -> ParquetFile:
    with pa.OSFile(str(path)) as source:
        schema = pq.ParquetFile(source).schema_arrow
    return ParquetFile(path, *_columns(schema.remove_metadata()))


@lru_cache(maxsize=4)  # so that the files of a folder share one copy
def _columns(schema: pa.Schema) -> tuple[tuple[str, ...], dict[str, pa.DataType]]:
    return tuple(schema.names), {field.name: _decode(pa.nulls(0, field.type)).type for field in schema}


def _decode(column: pa.Array) -> pa.Array:
    """Decode a dictionary column, and cast all of Arrow's text types to `string`."""
    if pa.types.is_dictionary(column.type):
        return _decode(column.dictionary).take(column.indices)
    is_text = pa.types.is_large_string(column.type) or pa.types.is_string_view(column.type)
    return column.cast(pa.string()) if is_text else column


def partition_cells(folders: Sequence[str]) -> dict[str, str]:
    """The columns that Hive-style folder names stand for, as text: `hour=02` is the cell 02."""
    folders = [folder for folder in folders if re.match(r"[^=]+=", folder)]
    if not folders:
        return {}
    from urllib.parse import unquote

    import pyarrow.dataset as ds

    cells = {}
    for folder in folders:
        name = unquote(folder.partition("=")[0])
        partitioning = ds.HivePartitioning(pa.schema({name: pa.string()}))
        cells[name] = ds.get_partition_keys(partitioning.parse(f"/{folder}/file")).get(name) or ""
    return cells
