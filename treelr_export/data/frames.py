"""Whatever rows a caller has (arrays, lists, sparse matrices, pandas, polars, Arrow), as `Rows`.

This is on the path of every prediction, so it imports no library that the caller's object does not come from.
"""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treelr_export.data.column_names import model_columns
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array
from treelr_export.model.columns import CategoryIds, Column, Rows, positions

_NUMERIC_KINDS = "fiub"
_PLAIN_NUMBERS = {float, int, bool, type(None), np.float32, np.float64, np.int32, np.int64}
_EXACT_INTEGERS = {2: 2.0**11, 4: 2.0**24}  # by a float's size in bytes; 2**53 for the rest
_CODED_FROM = 512  # rows; from here it pays to find an Arrow column's distinct labels first


class _Coded(NamedTuple):
    """A column of text as its distinct labels, and each cell's place among them. -1 is missing."""

    labels: list[str]
    codes: Array


_Cells: TypeAlias = "Array | _Coded"


def to_rows(
    X: Any,
    *,
    names: Sequence[str],
    text: Collection[str] = (),
    named: bool = True,
    absent: float = 0.0,
    first_row: int = 0,
    ids: Sequence[CategoryIds] = (),
) -> Rows:
    """Rows for a model that reads `names`, of which those in `text` hold labels.

    Tables are matched by name and arrays by position. Numbers stay float32 if all are, and are float64 otherwise;
    they may be column-major, and may share memory with `X`. `absent` is the value of a cell that a sparse matrix
    does not store, and `first_row` is the number that messages give to the first row. With `ids`, one for each
    text column, the text comes back as their numbers, which spares a column of categories from being spelled out.
    """
    if type(X) is not np.ndarray:
        if isinstance(X, Rows):
            return X
        if (table := _table(X)) is not None:
            found, n_rows, column = table
            places = _places(tuple(names), found, named)
            if not text and (matrix := _uniform_matrix(X, places)) is not None:
                return Rows(matrix, np.empty((n_rows, 0), object))
            return _gather(lambda index: column(places[index]), n_rows, names, text, first_row, ids)
        X = _array(X, absent, keep_objects=bool(text))
    if X.ndim != 2 or X.shape[1] != len(names):
        one_row = " For a single row, pass [row]." if X.shape == (len(names),) else ""
        raise TreeLRError(
            f"The model reads rows of {len(names)} columns, but the input has shape {X.shape}. "
            f"Pass a table, or an array of shape (n_rows, {len(names)}).{one_row}"
        )
    if text or X.dtype.kind not in _NUMERIC_KINDS:
        return _gather(lambda index: X[:, index], len(X), names, text, first_row, ids)
    return Rows(X if X.dtype == np.float32 else X.astype(np.float64, copy=False), np.empty((len(X), 0), object))


def to_frame(columns: Sequence[Column], rows: Rows, *, named: bool = True) -> Any:
    """The inverse of `to_rows`: a pandas frame, with None for missing text. Unnamed columns are numbered from 0."""
    import pandas as pd

    numeric, text = positions(columns)
    values: dict[int, Any] = dict(zip(numeric, rows.numbers.T, strict=True))
    for index, strings in zip(text, rows.text.T, strict=True):
        values[index] = pd.Series(np.where(strings == "", np.array(None), strings), dtype=object)
    frame = pd.DataFrame({index: values[index] for index in range(len(columns))})
    return frame.set_axis([column.name for column in columns], axis=1) if named else frame


def is_sparse(X: Any) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(X))


@lru_cache(maxsize=64)
def _places(names: tuple[str, ...], found: tuple[str, ...], named: bool) -> list[int]:
    return model_columns(names, found, named=named)


def _is_pandas(X: Any) -> bool:
    return "pandas" in sys.modules and isinstance(X, sys.modules["pandas"].DataFrame)


def _table(X: Any) -> tuple[tuple[str, ...], int, Callable[[int], _Cells]] | None:
    """A table's names, its length, and a function from a place to that column. None if `X` has no names."""
    if _is_pandas(X):
        # The public way makes a Series of each column, which costs more than scoring a small batch.
        array = getattr(X, "_get_column_array", lambda place: X.iloc[:, place].array)
        return tuple(map(str, X.columns.tolist())), len(X), lambda place: _from_pandas(array(place))
    if hasattr(X, "__arrow_c_stream__") and not hasattr(X, "dtype"):
        import pyarrow as pa

        try:
            table = X if isinstance(X, pa.Table | pa.RecordBatch) else pa.table(X)
        except pa.ArrowException as error:
            raise TreeLRError(f"The input is not a table of rows ({error}). Pass a table or a 2-D array.") from error
        return tuple(table.schema.names), table.num_rows, lambda place: _from_arrow(table.column(place))
    if isinstance(X, np.ndarray) and X.dtype.names and X.ndim == 1:
        fields = X.dtype.names
        return fields, len(X), lambda place: X[fields[place]]
    if isinstance(X, list | tuple) and X and all(isinstance(row, Mapping) for row in X):
        keys = list(dict.fromkeys(key for row in X for key in row))
        return tuple(map(str, keys)), len(X), lambda place: np.fromiter((row.get(keys[place]) for row in X), object)
    return None


def _uniform_matrix(X: Any, places: list[int]) -> Array | None:
    """A pandas frame of floats in one step, which costs far less than a column at a time."""
    if not _is_pandas(X) or len(places) != X.shape[1]:
        return None
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in set(X.dtypes.tolist())):
        return None
    matrix: Array = X.to_numpy()
    matrix = matrix if matrix.dtype == np.float32 else matrix.astype(np.float64, copy=False)
    return matrix if places == sorted(places) else matrix[:, places]


def _from_pandas(array: Any) -> _Cells:
    if type(array) is np.ndarray:
        return array
    kind = type(array).__name__
    if kind == "Categorical":
        labels = array.categories
        if labels.inferred_type == "string" and len(labels) <= max(len(array), _CODED_FROM):
            return _Coded(np.asarray(labels.array).tolist(), array.codes)
        present = array.codes >= 0
        cells = _spelled_out(_from_pandas(labels.array.take(array.codes[present])))
        if present.all():
            return cells
        filled = np.full(len(array), np.nan, cells.dtype if cells.dtype.kind == "f" else object)
        filled[present] = cells
        return filled
    if kind == "ArrowStringArray":
        return _from_arrow(array.__arrow_array__())
    if kind == "NumpyExtensionArray" or isinstance(array.dtype, np.dtype):
        return np.asarray(array)
    if array.dtype.kind == "f":
        floats = getattr(array.dtype, "numpy_dtype", np.float64)
        return np.asarray(array.to_numpy(dtype=floats, na_value=np.nan))
    return _masked(array) if array.dtype.kind in "iub" else np.asarray(array.to_numpy(dtype=object, na_value=None))


def _spelled_out(cells: _Cells) -> Array:
    return np.array([*cells.labels, ""], object)[cells.codes] if isinstance(cells, _Coded) else cells


def _masked(array: Any) -> Array:
    """Integers with gaps, kept as integers: as floats, long IDs would lose digits."""
    missing = np.asarray(array.isna())
    dtype = getattr(array.dtype, "numpy_dtype", object)
    return np.ma.masked_array(array.to_numpy(dtype=dtype, na_value=False if array.dtype.kind == "b" else 0), missing)


def _from_arrow(column: Any) -> _Cells:
    import pyarrow as pa

    column = column.chunk(0) if isinstance(column, pa.ChunkedArray) and column.num_chunks == 1 else column
    if isinstance(column, pa.DictionaryArray) and _is_string(labels := column.dictionary):
        is_whole = not labels.null_count and not column.null_count
        if is_whole and len(labels) <= max(len(column), _CODED_FROM):
            return _Coded(_as_numpy(labels).tolist(), _as_numpy(column.indices))
    if pa.types.is_dictionary(column.type):
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        kind = pa.large_string() if pa.types.is_string_view(column.type.value_type) else column.type.value_type
        column = pa.chunked_array([chunk.dictionary.cast(kind).take(chunk.indices) for chunk in chunks], kind)
    if _is_string(column):
        column = column.fill_null("") if column.null_count else column
        if len(column) < _CODED_FROM or 2 * len(column[:_CODED_FROM].unique()) > _CODED_FROM:
            return _as_numpy(column)
        return _from_arrow(pa.table([column.dictionary_encode()], [""]).combine_chunks().column(0))
    if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
        filled = column.fill_null(pa.scalar(0).cast(column.type))
        return np.ma.masked_array(np.asarray(filled), np.asarray(column.is_null()))
    return _as_numpy(column)


def _is_string(column: Any) -> bool:
    return str(column.type) in ("string", "large_string")


def _as_numpy(column: Any) -> Array:
    array: Array = column.to_numpy(zero_copy_only=False)
    return array


def _array(X: Any, absent: float, keep_objects: bool) -> Array:
    if is_sparse(X):
        if absent == 0:
            return np.asarray(X.toarray())
        stored = X.tocoo(copy=True)
        stored.sum_duplicates()
        dense = np.full(X.shape, absent, np.float32 if X.dtype == np.float32 else np.float64)
        dense[stored.row, stored.col] = stored.data
        return dense
    if isinstance(X, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(X), np.array(None), X.data.astype(object))
    if not isinstance(X, list | tuple):
        return np.asarray(X)
    try:
        if not keep_objects and (array := np.array(X)).dtype.kind in _NUMERIC_KINDS:
            return array
        return np.array(X, object)
    except ValueError as error:
        raise TreeLRError("The rows differ in length. Give every row a value, or None, for each column.") from error


def _gather(
    column: Callable[[int], _Cells],
    n_rows: int,
    names: Sequence[str],
    text: Collection[str],
    first_row: int,
    ids: Sequence[CategoryIds],
) -> Rows:
    text = set(text)
    numeric = [_numbers(_spelled_out(column(i)), name, first_row) for i, name in enumerate(names) if name not in text]
    single = all(cells.dtype == np.float32 for cells in numeric)
    numbers = np.empty((n_rows, len(numeric)), np.float32 if single else np.float64, order="F")
    for place, values in enumerate(numeric):
        numbers[:, place] = values
    labels = np.empty((n_rows, len(names) - len(numeric)), np.int64 if ids else object)
    for place, index in enumerate(i for i, name in enumerate(names) if name in text):
        cells = column(index)
        if isinstance(cells, _Coded):
            labels[:, place] = ids[place]([*cells.labels, ""]).take(cells.codes) if ids else _spelled_out(cells)
        else:
            spelled = _labels(cells, names[index], first_row)
            labels[:, place] = ids[place](spelled) if ids else spelled
    return Rows(numbers, labels)


def _is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def _numbers(cells: Array, name: str, first_row: int) -> Array:
    """Integers past 2**53 are rounded, as every training library rounds them. Labels that long are text columns."""
    if cells.dtype.kind in _NUMERIC_KINDS:
        return np.where(cells.mask, np.nan, cells.data) if isinstance(cells, np.ma.MaskedArray) else cells
    if set(map(type, cells)) <= _PLAIN_NUMBERS:
        with suppress(OverflowError):
            return cells.astype(np.float64)
    numbers = np.empty(len(cells))
    for row, cell in enumerate(cells):
        try:
            if isinstance(cell, np.datetime64 | np.timedelta64 | np.complexfloating):
                raise TypeError
            numbers[row] = np.nan if _is_missing(cell) or (isinstance(cell, str) and not cell) else float(cell)
        except (TypeError, ValueError, OverflowError):
            raise TreeLRError(
                f"Column {name!r} holds {_shown(cell)} in row {first_row + row}, but the model expects a number. "
                "Fix the cell, or leave it empty if it is missing."
            ) from None
    return numbers


def _labels(cells: Array, name: str, first_row: int) -> Array | list[str]:
    if cells.dtype.kind in "iub":
        spelled = np.array(list(map(str, np.asarray(cells).tolist())), object)
        spelled[np.ma.getmaskarray(cells)] = ""
        return spelled
    if cells.dtype == object and set(map(type, cells)) <= {str}:
        return cells
    return [cell if type(cell) is str else _label(cell, name, row) for row, cell in enumerate(cells, first_row)]


def _label(cell: Any, name: str, row: int) -> str:
    if _is_missing(cell):
        return ""
    if isinstance(cell, str):
        return str.__str__(cell)
    if isinstance(cell, int | np.integer | np.bool_) and not isinstance(cell, np.timedelta64):
        return str(cell)
    if isinstance(cell, Decimal) and cell.is_finite():
        return str(int(cell)) if cell == int(cell) else str(float(cell))
    if not isinstance(cell, float | np.floating):
        raise TreeLRError(
            f"Column {name!r} holds {_shown(cell)} in row {row}, but the model expects a label. "
            "Pass text or integers, spelled as they were in training."
        )
    if not float(cell).is_integer():
        return "" if cell != cell else str(cell)
    if abs(float(cell)) >= _EXACT_INTEGERS.get(getattr(cell, "itemsize", 8), 2.0**53):
        raise TreeLRError(
            f"Column {name!r} holds the float {cell} in row {row}, which is too large to be an exact ID: its last "
            "digits are already lost. Read the column as text or as integers (in pandas, dtype='Int64')."
        )
    return str(int(cell))


def _shown(cell: Any) -> str:
    return f"text ({str(cell)[:60]!r})" if isinstance(cell, str) else f"a {type(cell).__name__} ({str(cell)[:60]})"
