"""Open each file of a table in its format, and line up the files' columns by name."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import pyarrow as pa

from treelr_export.data import delimited, json_lines, libsvm, parquet
from treelr_export.data.column_names import listed, search
from treelr_export.data.delimited import DelimitedFile, EmptyRows
from treelr_export.data.dialect import sniff
from treelr_export.data.stored import Request, RowBlock, StoredFile, read_head, reading
from treelr_export.data.table_source import SourceFile, TableSource
from treelr_export.errors import TreeLRError


@dataclass(frozen=True)
class Part:
    """One file of a table."""

    title: str
    stored: StoredFile
    partition: Mapping[str, str]  # the cells that its folders' names stand for

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.stored.names, *self.partition)

    def spellings(self, names: Sequence[str]) -> dict[str, str]:
        """How this file spells each of the table's columns that it has."""
        return _spellings(tuple(names), self.names)

    def blocks(
        self, names: Sequence[str], spellings: Mapping[str, str], types: Mapping[str, pa.DataType], request: Request
    ) -> Iterator[RowBlock]:
        """The table's distinct columns `names`, in the table's `types`."""
        if isinstance(self.stored, libsvm.LibsvmFile):  # any index can be read, whether or not it occurs
            spellings = dict(zip(names, names, strict=True))
        in_file = [spellings[name] for name in names if name in spellings and spellings[name] not in self.partition]
        request = replace(request, as_typed={spellings.get(name, name) for name in request.as_typed})
        for block in self.stored.blocks(in_file, request):
            columns = dict(zip(in_file, block.columns, strict=True))
            columns |= {name: pa.repeat(cell, len(block.rows)) for name, cell in self.partition.items()}
            lined_up = [
                _cast(columns[spellings[name]], name, types.get(name))
                if name in spellings
                else _cast(pa.nulls(len(block.rows)), name, types.get(name))
                for name in names
            ]
            yield RowBlock(lined_up, block.rows, block.done, self.title)


@lru_cache(maxsize=4)
def _spellings(names: tuple[str, ...], in_file: tuple[str, ...]) -> dict[str, str]:
    if names == in_file:
        return dict(zip(names, names, strict=True))
    pairs = zip(names, search(names, in_file), strict=True)
    return {name: in_file[index] for name, index in pairs if index is not None}


def _cast(column: pa.Array, name: str, dtype: pa.DataType | None) -> pa.Array:
    """A column in the table's type, or as cells if it has none."""
    if column.type == (dtype or pa.string()):
        return column
    try:
        if dtype is not None:
            return column.cast(dtype)
        exact = column.cast(pa.float64()) if pa.types.is_floating(column.type) else column
        return exact.cast(pa.string()).fill_null("")
    except pa.ArrowException as error:
        raise TreeLRError(
            f"Column {name!r} holds {column.type}, which does not fit its type in the other files ({error}). "
            "Save it with one type in all of them."
        ) from error


def open_parts(source: TableSource, header: bool | None, hints: Collection[str], empty_rows: EmptyRows) -> list[Part]:
    """Every file that is not empty. The first one decides the format, and whether there is a header."""
    parts: list[Part] = []
    for file, folders in zip(source.files, source.partition_folders(), strict=True):
        with reading(file.title):
            stored = _open(file, header, hints, empty_rows, parts[0].stored if parts else None)
            if stored is None:
                continue
            if isinstance(stored, DelimitedFile):
                header = stored.dialect.has_header
            cells = parquet.partition_cells(folders)
            in_file = _spellings(tuple(cells), stored.names)
            parts.append(Part(file.title, stored, {name: cells[name] for name in cells if name not in in_file}))
            _check_same_columns(parts[-1], parts[0])
    if not parts:
        raise TreeLRError(f"{source}: It holds no rows.")
    return parts


def _open(
    file: SourceFile, header: bool | None, hints: Collection[str], empty_rows: EmptyRows, first: StoredFile | None
) -> StoredFile | None:
    if parquet.is_parquet(file.path):
        return parquet.open_parquet(file.path)
    head, whole = read_head(file, delimited.BLOCK_BYTES)
    if whole and not head.lstrip("\ufeff").strip():
        return None
    if json_lines.is_json(head):
        return json_lines.open_json_lines(file)
    if isinstance(first, libsvm.LibsvmFile) or libsvm.is_libsvm(head):
        return libsvm.open_libsvm(file)
    dialect = sniff(head, whole=whole, header=header, hints=hints, every_row=empty_rows != "skip")
    if first is not None and dialect.names == first.names:
        dialect = replace(dialect, names=first.names)  # so that the files share one copy
    return DelimitedFile(file, dialect, empty_rows)


def _check_same_columns(part: Part, first: Part) -> None:
    if part.stored.format != first.stored.format:
        raise TreeLRError(
            f"It reads as {part.stored.format}, but {first.title} is {first.stored.format}. Give files of one format."
        )
    if not part.stored.fixed_columns or part.names == first.names:
        return
    spellings = part.spellings(first.names)
    lacking = [name for name in first.names if name not in spellings]
    extra = [name for name in part.names if name not in spellings.values()]
    differences = [f"{verb} {listed(names)}" for verb, names in (("lacks", lacking), ("adds", extra)) if names]
    if differences:
        raise TreeLRError(
            f"Its columns differ from those of {first.title}: it {' and '.join(differences)}. "
            "Give every file the same columns, or leave this one out."
        )


def table_columns(parts: Sequence[Part]) -> tuple[tuple[str, ...], dict[str, pa.DataType]]:
    """The names of all the files' columns, and the type of each that the files agree on."""
    names = parts[0].names
    seen: dict[str, set[pa.DataType | None]] = {}
    for part in parts:
        with reading(part.title):
            known = set(part.spellings(names).values())
            names += tuple(name for name in part.names if name not in known)
            for name, spelling in part.spellings(names).items():
                seen.setdefault(name, set()).add(part.stored.types.get(spelling))
    if isinstance(parts[0].stored, libsvm.LibsvmFile):
        names = tuple(sorted(names, key=lambda name: -1 if (index := libsvm.index_of(name)) is None else index))
    return names, {name: dtype for name, dtypes in seen.items() if (dtype := _common_type(dtypes)) is not None}


def _common_type(dtypes: set[pa.DataType | None]) -> pa.DataType | None:
    if None in dtypes or dtypes == {pa.null()}:
        return None
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if {pa.uint64(), pa.int64()} <= dtypes:
        return None  # no type holds both, but cells do
    if any(map(pa.types.is_floating, dtypes)) and any(map(pa.types.is_integer, dtypes)):
        dtypes = dtypes | {pa.float64()}
    try:
        schemas = [pa.schema({"column": dtype}) for dtype in dtypes]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None
