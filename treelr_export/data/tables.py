"""Read a table from its files, whole or a block at a time.

`open_table` opens each file in its format, and `TableFile._raw_blocks` streams the columns as they are stored.
Selecting columns, inferring types and converting text come after it, and serve every format.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa

from treelr_export.data import cells
from treelr_export.data.cells import TypeInference
from treelr_export.data.column_names import find_columns, split_lists
from treelr_export.data.delimited import DelimitedFile, EmptyRows
from treelr_export.data.dialect import Dialect
from treelr_export.data.libsvm import LibsvmFile, index_of
from treelr_export.data.stored import Request, RowBlock
from treelr_export.data.stored import reading as reading
from treelr_export.data.table_parts import Part, open_parts, table_columns
from treelr_export.data.table_source import TableLike, TableSource
from treelr_export.data.times import TimeTypeInference
from treelr_export.errors import TreeLRError

FractionCallback: TypeAlias = Callable[[float], None]  # called with the fraction done, from 0 to 1
ReadAs: TypeAlias = Literal["any", "text", "numbers", "times"] | frozenset[str]  # or the categories that a model knows


@dataclass(frozen=True)
class _FileLocation(cells.CellLocation):
    """Also names the file, for a message that is raised when all of a table's files have been read."""

    file: str = ""

    def describe_first(self, cells: cells.Cells, mask: pa.BooleanArray) -> str:
        return f"{super().describe_first(cells, mask)} of {self.file}"


@dataclass(frozen=True)
class TableFile:
    """A table on disk, in one file or several. Make one with `open_table`."""

    source: TableSource
    parts: tuple[Part, ...]
    names: tuple[str, ...]  # "0", "1", ... where there is no header
    types: Mapping[str, pa.DataType]  # of the columns that are stored with one; the others are cells of text
    fraction: float = 1.0  # of the rows to read
    seed: int = 0

    def sampled(self, fraction: float, seed: int) -> "TableFile":
        """The same table with each row kept at random, while it is read. Every pass gives the same rows."""
        if not 0 < fraction <= 1:
            raise TreeLRError(f"subsample is {fraction}, but must be a number above 0 and at most 1.")
        return replace(self, fraction=fraction, seed=seed)

    @property
    def path(self) -> str:
        """What messages call the table."""
        return str(self.source)

    @property
    def dialect(self) -> Dialect | None:
        """That of the first file, if it is CSV."""
        return _dialect(self.parts[0])

    @property
    def has_header(self) -> bool:
        return self.dialect.has_header if self.dialect else not self.is_sparse

    @property
    def is_sparse(self) -> bool:
        """Whether it is LibSVM, whose rows leave entries out."""
        return isinstance(self.parts[0].stored, LibsvmFile)

    @property
    def stores_zeros(self) -> bool:
        """Whether it is sparse, and yet some entry is written out as 0."""
        return any(isinstance(part.stored, LibsvmFile) and part.stored.stores_zeros for part in self.parts)

    @property
    def fillers(self) -> set[str]:
        """Columns that hold no data: pandas' index, and the empty column after a trailing separator."""
        padding = self.dialect.names[-1:] if self.dialect and self.dialect.last_is_empty else ()
        return {"Unnamed: 0", "__index_level_0__", *padding}

    def find(self, names: Iterable[str]) -> list[str]:
        """Each name as the file spells it."""
        with reading(self.path):
            return [self.names[index] for index in find_columns(list(names), self.names)]

    def find_listed(self, lists: Sequence[str]) -> list[str]:
        """As `find`, for lists such as `a,b`."""
        return list(dict.fromkeys(self.find(split_lists(lists, self.names))))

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
        the file. Parquet and JSON columns that are not text keep their type.
        Columns are named as in `columns`.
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

    def blocks(
        self, wanted: Sequence[tuple[str, ReadAs]], absent: Callable[[], float] = float, *, respell: bool = True
    ) -> Iterator[RowBlock]:
        """Each wanted column, read as its kind, with the rows' numbers. Names must be as `find` returns them.

        `absent` gives the value of an entry that a sparse file leaves out, and is called only if there is one. Without
        `respell`, a column of a model's categories stays as typed, for a caller that applies that rule itself.
        """
        names = [name for name, _ in wanted]
        request = Request(
            categories=[kind for _, kind in wanted if isinstance(kind, frozenset)],
            as_typed=set(names) - {name for name, kind in wanted if kind != "text"},
            absent=absent,
        )
        inferences = self._infer_types(wanted, request)
        converted_part = None
        if not respell:
            wanted = [(name, "text" if isinstance(kind, frozenset) else kind) for name, kind in wanted]
        for part, block in self._raw_blocks(names, request):
            if part is not converted_part:
                converted_part = part
                with reading(self.path):
                    converters = [
                        self._converter(kind, inferences.get(index), name in self.types, _dialect(part))
                        for index, (name, kind) in enumerate(wanted)
                    ]
            with reading(block.file):
                columns = [
                    convert(column, cells.CellLocation(name, block.rows_in_file))
                    if column.type == pa.string()
                    else column
                    for column, name, convert in zip(block.columns, names, converters, strict=True)
                ]
            yield replace(block, columns=columns)

    def _infer_types(self, wanted: Sequence[tuple[str, ReadAs]], request: Request) -> dict[int, TypeInference]:
        """One pass over the columns whose type must be inferred."""
        inferences = {
            index: TimeTypeInference() if kind == "times" else TypeInference()
            for index, (name, kind) in enumerate(wanted)
            if kind == "times" or (kind == "any" and name not in self.types)
        }
        names = [wanted[index][0] for index in inferences]
        for _, block in self._raw_blocks(names, request) if inferences else ():
            for inference, name, column in zip(inferences.values(), names, block.columns, strict=True):
                if column.type == pa.string():
                    location = cells.CellLocation(name, block.rows_in_file)
                    if len(self.source.files) > 1:
                        location = _FileLocation(name, block.rows_in_file, file=block.file)
                    with reading(block.file):
                        inference.update(column, location)
        return inferences

    def _converter(
        self, kind: ReadAs, inference: TypeInference | None, is_typed: bool, dialect: Dialect | None
    ) -> Callable[[cells.Cells, cells.CellLocation], pa.Array]:
        """The function that converts one text column of each block."""
        declared = pa.float64() if kind == "numbers" else pa.string()
        dtype = inference.dtype() if inference else declared
        if isinstance(inference, TimeTypeInference) and pa.types.is_timestamp(dtype):
            return inference.to_times
        if dtype != pa.string():
            decimals = dialect.decimals if dialect else cells.Decimals(".")
            return lambda column, location: cells.to_numbers(column, location, decimals, dtype)
        if is_typed:  # Parquet and JSON store nulls, so no text in them stands for a missing value
            return lambda column, location: column
        if kind == "text":
            return lambda column, location: cells.as_typed(column)
        known = kind if isinstance(kind, frozenset) else frozenset()
        return lambda column, location: cells.to_categories(column, location, known)

    def _raw_blocks(self, names: Sequence[str], request: Request) -> Iterator[tuple[Part, RowBlock]]:
        """At least one block of the named columns, unconverted, each with its file."""
        distinct = {name: index for index, name in enumerate(dict.fromkeys(names))}
        types = self.types
        if self.is_sparse:
            types = {name: pa.float64() for name in distinct if index_of(name) is not None}
        else:
            self.find(distinct)  # refuses a name that the table has twice
        random = np.random.default_rng(self.seed) if self.fraction < 1 else None
        n_rows_above, is_empty = 0, True
        for position, part in enumerate(self.parts):
            n_rows = 0
            with reading(part.title):
                for block in part.blocks(list(distinct), part.spellings(self.names), types, request):
                    n_rows, is_empty = int(block.rows.max(initial=n_rows)), False
                    if random is not None:
                        block = block.filter(random.random(len(block.rows)) < self.fraction)
                    columns = [block.columns[distinct[name]] for name in names]
                    done = (position + block.done) / len(self.parts)
                    yield part, RowBlock(columns, block.rows + n_rows_above, done, block.file, n_rows_above)
            n_rows_above += n_rows
        if is_empty:
            columns = [pa.nulls(0, types.get(name, pa.string())) for name in names]
            yield self.parts[0], RowBlock(columns, np.arange(0), 1.0, self.path)


def _dialect(part: Part) -> Dialect | None:
    return part.stored.dialect if isinstance(part.stored, DelimitedFile) else None


def open_table(
    rows: TableLike, *, header: bool | None = None, hints: Collection[str] = (), empty_rows: EmptyRows = "skip"
) -> TableFile:
    """Detect the files' format and columns. If `header` is None it is detected, with `hints` as expected names.

    Unless `empty_rows` is "skip", nothing that could be a row of data is left out.
    """
    source = TableSource.of(rows)
    parts = open_parts(source, header, hints, empty_rows)
    return TableFile(source, tuple(parts), *table_columns(parts))
