"""Read LibSVM text: on each line a label, perhaps `qid:N`, and then `index:value` for each entry that is stored.

scikit-learn's reader is not used, because it guesses the first index, names no row in its errors, and would make
scoring import a training library.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treelr_export.data.cells import as_typed
from treelr_export.data.stored import MAX_COLUMNS, Request, RowBlock, line_blocks
from treelr_export.data.table_source import SourceFile
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Ints
from treelr_export.model.columns import MAX_MODEL_COLUMNS

PREFIX = "libsvm_"  # the column of index 3 is named libsvm_3
TEXT = ("label", "qid")
_NUMBER = r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?|(?i:nan|inf|infinity))"
_ENTRY = rf"(?:0|[1-9]\d{{0,17}}):{_NUMBER}"
_LINE = rf"^(?:\+?(?P<label>{_NUMBER})\s)?\s*(?:qid:(?P<qid>\d+)\s)?\s*(?P<entries>(?:{_ENTRY}\s+)*)$"


class _Lines(NamedTuple):
    text: dict[str, pa.Array]  # label and qid
    lines: Ints  # (n_entries,); the position of each entry's line in the block
    indices: Ints
    values: Array


@dataclass(frozen=True)
class LibsvmFile:
    file: SourceFile
    names: tuple[str, ...]  # label and qid if any line has them, then the indices that occur
    types: Mapping[str, pa.DataType]
    stores_zeros: bool
    format: ClassVar[str] = "LibSVM"
    fixed_columns: ClassVar[bool] = False

    def blocks(self, names: Sequence[str], request: Request) -> Iterator[RowBlock]:
        if min(len(names), len(self.names)) > MAX_COLUMNS:
            raise TreeLRError(
                f"It has over {MAX_COLUMNS:,} different indices. Score such rows with a file exported with --compact, "
                "or in Python, as a SciPy sparse matrix."
            )
        wanted = np.array(sorted(index for index in map(index_of, names) if index is not None), np.int64)
        column_names = list(map(name_of, wanted.tolist()))
        for lines, rows, done in line_blocks(self.file, len(names), b"#"):
            parsed = _parse(lines, rows)
            used = np.isin(parsed.indices, wanted)
            shape = len(wanted), len(rows)
            dense = np.full(shape, request.absent() if used.sum() < shape[0] * shape[1] else 0.0)
            dense[np.searchsorted(wanted, parsed.indices[used]), parsed.lines[used]] = parsed.values[used]
            columns = parsed.text | dict(zip(column_names, map(pa.array, dense), strict=True))
            yield RowBlock([columns[name] for name in names], rows, done)

    def matrices(self, indices: Ints, text: Sequence[str] = ()) -> Iterator[tuple[Any, RowBlock]]:
        """Blocks of rows as CSR matrices, with a column for each of these distinct indices, and any of `TEXT`."""
        from scipy import sparse

        order = np.argsort(indices)
        for lines, rows, done in line_blocks(self.file, 1, b"#"):
            parsed = _parse(lines, rows)
            column = order[np.minimum(np.searchsorted(indices, parsed.indices, sorter=order), len(order) - 1)]
            used = indices[column] == parsed.indices
            entries = parsed.values[used], (parsed.lines[used], column[used])
            block = RowBlock([as_typed(parsed.text[name]) for name in text], rows, done)
            yield sparse.csr_matrix(entries, (len(rows), len(order))), block


def name_of(index: int) -> str:
    return f"{PREFIX}{index}"


def index_of(name: str) -> int | None:
    digits = name.removeprefix(PREFIX)
    return int(digits) if name.startswith(PREFIX) and digits.isdecimal() else None


def is_libsvm(head: str) -> bool:
    """Whether most of the first lines fit the format, and some have entries."""
    lines = [text + " " for line in head.lstrip("\ufeff").splitlines()[:500] if (text := line.split("#")[0].strip())]
    entries = pc.struct_field(pc.extract_regex(pa.array(lines, pa.string()), _LINE), "entries")
    return 2 * entries.null_count <= len(lines) and any(entries.to_pylist()) and not _is_clock(lines)


def _is_clock(lines: Sequence[str]) -> bool:
    """Whether the lines could as well be a TSV file of a number and a time of day."""
    return all(re.fullmatch(r"([^\s:]*\t)?[012]?\d:[0-5]\d ", line) for line in lines if ":" in line)


def open_libsvm(file: SourceFile) -> LibsvmFile:
    indices = np.empty(0, np.int64)
    stores_zeros = False
    has_text = dict.fromkeys(TEXT, False)
    for lines, rows, _ in line_blocks(file, 1, b"#"):
        parsed = _parse(lines, rows)
        indices = np.union1d(indices, parsed.indices)
        stores_zeros |= bool((parsed.values == 0).any())
        for name, cells in parsed.text.items():
            has_text[name] |= pc.any(pc.not_equal(cells, "")).as_py()
        if len(indices) > MAX_MODEL_COLUMNS:
            raise TreeLRError(f"It has over {MAX_MODEL_COLUMNS:,} different indices. Hash them into fewer columns.")
    types = dict.fromkeys(map(name_of, indices.tolist()), pa.float64())
    return LibsvmFile(file, (*(name for name in has_text if has_text[name]), *types), types, stores_zeros)


def _parse(lines: list[str], rows: Ints) -> _Lines:
    parts = pc.extract_regex(pc.binary_join_element_wise(pa.array(lines, pa.string()), "", " "), _LINE)
    if parts.null_count:
        line = pc.index(parts.is_null(), True).as_py()
        raise TreeLRError(
            f"Row {rows[line]} is not in the LibSVM format of the others: {lines[line][:80]!r}. "
            "Write a label and then index:value for each entry, as in 1 3:0.5 7:2."
        )
    split = pc.ascii_split_whitespace(parts.field("entries"))
    is_entry = pc.not_equal(split.flatten(), "")
    pairs = pc.split_pattern(split.flatten().filter(is_entry), ":")
    entry_lines = np.asarray(pc.list_parent_indices(split).filter(is_entry))
    indices = np.asarray(pc.list_element(pairs, 0).cast(pa.int64()))
    values = np.asarray(pc.utf8_ltrim(pc.list_element(pairs, 1), "+").cast(pa.float64()))
    if ((np.diff(indices) <= 0) & (np.diff(entry_lines) == 0)).any():
        order = np.lexsort((indices, entry_lines))
        repeated = order[1:][(np.diff(indices[order]) == 0) & (np.diff(entry_lines[order]) == 0)]
        if len(repeated):
            raise TreeLRError(
                f"Row {rows[entry_lines[repeated[0]]]} has index {indices[repeated[0]]} twice. Keep one of the entries."
            )
    return _Lines({name: parts.field(name) for name in TEXT}, entry_lines, indices, values)


def model_names(names: Sequence[str], n_columns: int, first_index: int | None) -> list[str]:
    """The columns that a model reads by position, given the table's. Raises unless the first index is certain."""
    indices = [index for index in map(index_of, names) if index is not None]
    lowest, highest = min(indices, default=1), max(indices, default=0)
    starts = (0, 1) if first_index is None else (first_index,)
    possible = [start for start in starts if start <= lowest and highest < start + n_columns]
    if not possible:
        counted_from = "" if first_index is None else f", counted from {first_index} by --first-index"
        raise TreeLRError(
            f"Its indices run from {lowest} to {highest}, but the model reads {n_columns} columns{counted_from}. "
            "Give rows with the indices that the model was trained on."
        )
    if len(possible) > 1:
        raise TreeLRError(
            f"Its indices run from {lowest} to {highest}, so the first of the model's {n_columns} columns could be "
            "index 0 or index 1. Pass --first-index 0 if XGBoost or LightGBM read the training file, or if "
            "scikit-learn wrote this one. Pass --first-index 1 if it counts from 1, as LIBSVM does."
        )
    return [name_of(possible[0] + position) for position in range(n_columns)]
