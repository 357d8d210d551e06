"""Convert data in memory (arrays, lists, sparse matrices, pandas, polars, Arrow) to `Rows`, and back.

Every prediction runs this, so it imports only the library that the caller's object comes from. It reads columns
directly because a data frame adapter such as narwhals costs several times more than scoring a small batch.
"""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from treelr_export.data.column_names import model_columns
from treelr_export.data.records import has_records, read_records
from treelr_export.data.values import NUMERIC_KINDS, refuse_lost_category, to_floats, to_strings
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array
from treelr_export.model.categories import KnownCategories
from treelr_export.model.columns import Column, Rows, positions

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

_MIN_ROWS_TO_ENCODE = 512  # from this many rows, dictionary encoding an Arrow column saves time


class Table(NamedTuple):
    names: tuple[str, ...]
    n_rows: int
    column: Callable[[int], Any]  # from an index to an ndarray, a list, or an array of pandas or pyarrow


class _DictionaryEncoded(NamedTuple):
    """A text column as its categories, and each row's index into them. -1 is missing."""

    categories: list[str]
    codes: Array


_PlainValues: TypeAlias = "Array | _DictionaryEncoded"


class _PandasColumn(NamedTuple):
    """A column with the pandas array that it came from, in which NaN may once have been text such as `NA`."""

    values: _PlainValues
    array: Any


_ColumnValues: TypeAlias = "_PlainValues | _PandasColumn"


def to_rows(
    X: Any,
    *,
    names: Sequence[str],
    text: Collection[str] = (),
    named: bool = True,
    absent: float = 0.0,
    first_row: int = 0,
    columns: Sequence[Column] = (),
) -> Rows:
    """Rows for a model that reads the columns `names`, of which those in `text` hold categories.

    Tables and rows that carry names are matched by name, and arrays by position. Numbers stay float32 if all are, and
    are float64 otherwise; they may be column-major, and may share memory with `X`. `absent` is the value of an entry
    that a sparse matrix does not store, and `first_row` is the number that messages give to the first row.

    With the model's `columns`, each value becomes the category that it spells; see `KnownCategories`. Without them,
    as in training, text stays as it is.
    """
    if type(X) is not np.ndarray or X.ndim == 1:
        if isinstance(X, Rows):
            return X
        table = table_of(X)
        if table is not None:
            available, n_rows, column = table
            indices = column_indices(tuple(names), available, named)
            matrix = None if text else _numeric_matrix(X, indices)
            if matrix is not None:
                return Rows(matrix, np.empty((n_rows, 0), object))
            return _gather(lambda index: column(indices[index]), n_rows, names, text, first_row, columns)
        if has_records(X):
            X = read_records(X, tuple(names), named, first_row)
        elif not is_sparse(X) or X.shape[1:] == (len(names),):  # of another width, it is refused while still sparse
            X = _array(X, absent, bool(text))
    if X.ndim != 2 or X.shape[1] != len(names):
        one_row = " For a single row, pass [row]." if X.shape == (len(names),) else ""
        raise TreeLRError(
            f"The model reads rows of {len(names)} columns, but the input has shape {X.shape}. "
            f"Pass a table, or an array of shape (n_rows, {len(names)}).{one_row}"
        )
    if text or X.dtype.kind not in NUMERIC_KINDS:
        return _gather(lambda index: X[:, index], len(X), names, text, first_row, columns)
    return Rows(X if X.dtype == np.float32 else X.astype(np.float64, copy=False), np.empty((len(X), 0), object))


def to_frame(columns: Sequence[Column], rows: Rows, *, named: bool = True) -> "pd.DataFrame":
    """The inverse of `to_rows`: a pandas frame, with None for missing text. Unnamed columns are numbered from 0."""
    import pandas as pd

    numeric, text = positions(columns)
    values: dict[int, Array | pd.Series] = dict(zip(numeric, rows.numbers.T, strict=True))
    for index, strings in zip(text, rows.text.T, strict=True):
        values[index] = pd.Series(np.where(strings == "", np.array(None), strings), dtype=object)
    frame = pd.DataFrame({index: values[index] for index in range(len(columns))})
    return frame.set_axis([column.name for column in columns], axis=1) if named else frame


def has_names(X: object) -> bool:
    """Whether `to_rows` finds column names in `X`."""
    return table_of(X) is not None or has_records(X)


def is_sparse(X: object) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(X))


def canonical_csr(X: Any) -> Any:
    """A sparse matrix as CSR, with repeated entries added up. It is copied only if it must be."""
    stored = X.tocsr()
    if not stored.has_canonical_format:
        stored = stored.copy()
        stored.sum_duplicates()
    return stored


@lru_cache(maxsize=64)
def column_indices(names: tuple[str, ...], available: tuple[str, ...], named: bool) -> list[int]:
    return model_columns(names, available, named=named)


def _is_pandas(X: object) -> bool:
    return "pandas" in sys.modules and isinstance(X, sys.modules["pandas"].DataFrame)


def is_arrow_table(X: object) -> bool:
    """A table with the Arrow interface. One too old for it is refused, since as an array it would lose its names."""
    if hasattr(X, "dtype"):
        return False
    if not hasattr(X, "__arrow_c_stream__") and hasattr(X, "to_arrow"):
        raise TreeLRError("The table lacks Arrow's stream interface, as in polars before 1.3. Pass its to_arrow().")
    return hasattr(X, "__arrow_c_stream__")


def table_of(X: Any) -> Table | None:
    """None if `X` is not a table of named columns."""
    if _is_pandas(X):
        # The public way makes a Series of each column, which costs more than scoring a small batch.
        array = getattr(X, "_get_column_array", lambda index: X.iloc[:, index].array)
        return Table(tuple(map(str, X.columns.tolist())), len(X), array)
    if is_arrow_table(X):
        import pyarrow as pa

        try:
            table = X if isinstance(X, pa.Table | pa.RecordBatch) else pa.table(X)
        except pa.ArrowException as error:
            raise TreeLRError(f"The input is not a table of rows ({error}). Pass a table or a 2-D array.") from error
        return Table(tuple(table.schema.names), table.num_rows, table.column)
    if isinstance(X, np.ndarray) and X.dtype.names and X.ndim == 1:
        fields = X.dtype.names
        return Table(fields, len(X), lambda index: X[fields[index]])
    if isinstance(X, Mapping) and X and all(map(_is_column, X.values())):
        values = list(X.values())
        indexes = [column.index for column in values if hasattr(column, "iloc")]
        if len(set(map(len, values))) > 1 or not all(index.equals(indexes[0]) for index in indexes):
            raise TreeLRError("The dict's columns differ in length or in index. Give each a value for every row.")
        return Table(tuple(map(str, X)), len(values[0]), lambda index: _unwrapped(values[index]))
    return None


def _is_column(values: Any) -> bool:
    return (
        hasattr(values, "__len__") and not isinstance(values, str | bytes | Mapping) and getattr(values, "ndim", 1) == 1
    )


def _unwrapped(values: Any) -> Any:
    if hasattr(values, "iloc"):
        return values.array
    if hasattr(values, "to_arrow"):  # older polars cannot stream a categorical Series
        return values.to_arrow()
    if hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__"):
        import pyarrow as pa

        return pa.chunked_array(values if hasattr(values, "__arrow_c_stream__") else [values])
    return values if isinstance(values, np.ndarray | list) or hasattr(values, "isna") else list(values)


def _from_column(values: Any) -> _ColumnValues:
    if isinstance(values, np.ndarray):
        return values
    if isinstance(values, list):
        return np.fromiter(values, object, len(values))
    return _PandasColumn(_from_extension_array(values), values) if hasattr(values, "isna") else _from_arrow(values)


def _numeric_matrix(X: Any, indices: list[int]) -> Array | None:
    """Convert an all-numeric pandas frame in one step, which is much faster than a column at a time."""
    if not _is_pandas(X) or len(indices) != X.shape[1]:
        return None
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in set(X.dtypes.tolist())):
        return None
    matrix: Array = X.to_numpy()
    matrix = matrix if matrix.dtype == np.float32 else matrix.astype(np.float64, copy=False)
    return matrix if indices == sorted(indices) else matrix[:, indices]


def _from_extension_array(array: Any) -> _PlainValues:
    kind = type(array).__name__
    if kind == "Categorical":
        categories = array.categories
        if categories.inferred_type == "string" and len(categories) <= max(len(array), _MIN_ROWS_TO_ENCODE):
            return _DictionaryEncoded(np.asarray(categories.array).tolist(), array.codes)
        present = array.codes >= 0
        values = _decoded(_from_extension_array(categories.array.take(array.codes[present])))
        if present.all():
            return values
        filled = np.full(len(array), np.nan, values.dtype if values.dtype.kind == "f" else object)
        filled[present] = values
        return filled
    if kind == "ArrowStringArray":
        return _from_arrow(array.__arrow_array__())
    if kind == "NumpyExtensionArray" or isinstance(array.dtype, np.dtype):
        return np.asarray(array)
    if array.dtype.kind == "f":
        floats = getattr(array.dtype, "numpy_dtype", np.float64)
        return np.asarray(array.to_numpy(dtype=floats, na_value=np.nan))
    return _masked(array) if array.dtype.kind in "iub" else np.asarray(array.to_numpy(dtype=object, na_value=None))


def _decoded(values: _ColumnValues) -> Array:
    values = values.values if isinstance(values, _PandasColumn) else values
    return (
        np.array([*values.categories, ""], object)[values.codes] if isinstance(values, _DictionaryEncoded) else values
    )


def _masked(array: "pd.api.extensions.ExtensionArray") -> Array:
    """Nullable integers as a masked array: as floats, long IDs would lose digits."""
    missing = np.asarray(array.isna())
    dtype = getattr(array.dtype, "numpy_dtype", object)
    return np.ma.masked_array(array.to_numpy(dtype=dtype, na_value=False if array.dtype.kind == "b" else 0), missing)


def _from_arrow(column: "pa.Array | pa.ChunkedArray") -> _PlainValues:
    import pyarrow as pa

    column = column.chunk(0) if isinstance(column, pa.ChunkedArray) and column.num_chunks == 1 else column
    if isinstance(column, pa.DictionaryArray) and _is_string(column.dictionary):
        categories = column.dictionary
        has_nulls = categories.null_count or column.null_count
        if not has_nulls and len(categories) <= max(len(column), _MIN_ROWS_TO_ENCODE):
            return _DictionaryEncoded(_as_numpy(categories).tolist(), _as_numpy(column.indices))
    if pa.types.is_dictionary(column.type):
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        value_type = pa.large_string() if pa.types.is_string_view(column.type.value_type) else column.type.value_type
        column = pa.chunked_array(
            [chunk.dictionary.cast(value_type).take(chunk.indices) for chunk in chunks], value_type
        )
    if _is_string(column):
        column = column.fill_null("") if column.null_count else column
        if len(column) < _MIN_ROWS_TO_ENCODE or 2 * len(column[:_MIN_ROWS_TO_ENCODE].unique()) > _MIN_ROWS_TO_ENCODE:
            return _as_numpy(column)
        return _from_arrow(pa.table([column.dictionary_encode()], [""]).combine_chunks().column(0))
    if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
        filled = column.fill_null(pa.scalar(0).cast(column.type))
        return np.ma.masked_array(np.asarray(filled), np.asarray(column.is_null()))
    return _as_numpy(column)


def _is_string(column: "pa.Array | pa.ChunkedArray") -> bool:
    return str(column.type) in ("string", "large_string")


def _as_numpy(column: "pa.Array | pa.ChunkedArray") -> Array:
    array: Array = column.to_numpy(zero_copy_only=False)
    return array


def _array(X: Any, absent: float, keep_objects: bool) -> Array:
    if is_sparse(X):
        if absent == 0:
            return np.asarray(X.toarray())
        stored = canonical_csr(X).tocoo()
        dense = np.full(X.shape, absent, np.float32 if X.dtype == np.float32 else np.float64)
        dense[stored.row, stored.col] = stored.data
        return dense
    if isinstance(X, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(X), np.array(None), X.data.astype(object))
    if not isinstance(X, list | tuple):
        return np.asarray(X)
    try:
        if not keep_objects:
            array = np.array(X)
            if array.dtype.kind in NUMERIC_KINDS:
                return array
        return np.array(X, object)
    except ValueError as error:
        raise TreeLRError("The rows differ in length. Give every row a value, or None, for each column.") from error


def _gather(
    column: Callable[[int], Any],
    n_rows: int,
    names: Sequence[str],
    text: Collection[str],
    first_row: int,
    columns: Sequence[Column],
) -> Rows:
    """Build `Rows` one column at a time."""
    text = set(text)
    numeric = [numbers_of(column(i), name, first_row) for i, name in enumerate(names) if name not in text]
    all_float32 = all(values.dtype == np.float32 for values in numeric)
    numbers = np.empty((n_rows, len(numeric)), np.float32 if all_float32 else np.float64, order="F")
    for position, floats in enumerate(numeric):
        numbers[:, position] = floats
    text_matrix = np.empty((n_rows, len(names) - len(numeric)), object)
    for position, index in enumerate(index for index, name in enumerate(names) if name in text):
        known = columns[index].known if columns else None
        text_matrix[:, position] = categories_of(column(index), names[index], first_row, known)
    return Rows(numbers, text_matrix)


def numbers_of(column: Any, name: str, first_row: int) -> Array:
    """One of a `Table`'s columns as numbers of any type, with NaN for a missing value."""
    return to_floats(_decoded(_from_column(column)), name, first_row)


def categories_of(column: Any, name: str, first_row: int, known: KnownCategories | None) -> Array:
    """One of a `Table`'s columns as an object array of the categories that it spells, with "" for a missing value."""
    values = _from_column(column)
    if isinstance(values, _PandasColumn):
        values = _checked_text(values, name, first_row, known)
    if isinstance(values, _DictionaryEncoded):
        return _respelled([*values.categories, ""], known).take(values.codes)
    return _respelled(to_strings(values, name, first_row, known), known)


def _checked_text(text: _PandasColumn, name: str, first_row: int, known: KnownCategories | None) -> _PlainValues:
    if known and known.read_as_nan:
        texts = text.array.categories if hasattr(text.array, "categories") else _decoded(text.values)
        refuse_lost_category(np.asarray(text.array.isna()), np.asarray(texts), name, first_row, known)
    return text.values


def _respelled(strings: Collection[str], known: KnownCategories | None) -> Array:
    respellings = known.respellings(strings) if known else None
    return np.asarray(list(map(respellings.get, strings, strings)) if respellings else strings, object)
