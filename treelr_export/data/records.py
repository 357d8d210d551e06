"""Rows that each carry their names: dicts, pandas Series, named tuples, dataclasses, Spark Rows, NumPy records."""

import dataclasses
import difflib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from treelr_export.data.column_names import listed, model_columns, numbered, search
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array

_Keys: TypeAlias = tuple[Any, ...]
_Record: TypeAlias = tuple[_Keys, Sequence[Any]]  # a row's keys and values
_UNNAMED = {list, tuple, np.ndarray}


def has_records(X: Any) -> bool:
    """Whether `X` is such a row, or a sequence that holds one."""
    if (record := _record(X, ())) is not None:
        # A Series with no names could as well be a column.
        return isinstance(X, Mapping) or record[0] != tuple(range(len(record[0])))
    if not isinstance(X, Sequence) or set(map(type, X)) <= _UNNAMED:
        return False
    return any(_record(row, ()) for row in X)


def keys_of(X: Any) -> set[object]:
    """Every key in an `X` that `has_records`."""
    records = [record] if (record := _record(X, ())) else [_record(row, ()) for row in X]
    return {key for keys, _ in filter(None, records) for key in keys}


def read_records(X: Any, names: tuple[str, ...], named: bool, first_row: int) -> Array:
    """An object array in the order of `names`, for an `X` that `has_records`."""
    if record := _record(X, names):
        return _matrix([record], names, named, first_row)
    records = [_record(row, names) for row in X]
    if None in records:
        raise TreeLRError(
            f"Row {first_row + records.index(None)} has no column names, but other rows do. Pass rows of one kind."
        )
    return _matrix(list(filter(None, records)), names, named, first_row)


def _record(row: Any, names: tuple[str, ...]) -> _Record | None:
    if type(row) is dict or isinstance(row, Mapping):
        return tuple(row), tuple(row.values())
    if fields := getattr(row, "__fields__", None) or getattr(type(row), "_fields", None):
        if not isinstance(row, Sequence):
            return tuple(fields), [getattr(row, field) for field in fields]
        # `itertuples` calls a column `_2` if its name is no identifier, which leaves only its position.
        in_order = len(fields) == len(names) and all(field in (names[i], f"_{i}") for i, field in enumerate(fields))
        return names if in_order else tuple(fields), tuple(row)
    if isinstance(row, np.void) and row.dtype.names:
        return row.dtype.names, [row[field] for field in row.dtype.names]
    if dataclasses.is_dataclass(row):
        keys = tuple(field.name for field in dataclasses.fields(row))
        return keys, [getattr(row, key) for key in keys]
    if hasattr(type(row), "keys") and getattr(row, "ndim", 1) == 1:  # a Series, or a row of sqlite3
        return tuple(row.keys()), list(getattr(row, "array", row))
    return None


def _matrix(records: list[_Record], names: tuple[str, ...], named: bool, first_row: int) -> Array:
    rows_with: dict[_Keys, list[int]] = defaultdict(list)
    for row, (keys, _) in enumerate(records):
        rows_with[keys].append(row)
    every_key = tuple(dict.fromkeys(str(key) for keys in rows_with for key in keys))
    if every_key and (not named or set(every_key) == set(numbered(len(every_key)))):
        every_key = numbered(len(every_key)) if named else every_key
        names = tuple(every_key[index] for index in model_columns(names, every_key, named=named))
    indices = {keys: _search(names, tuple(map(str, keys))) for keys in rows_with}
    if any(None in key_indices for key_indices in indices.values()):
        _refuse_misspelt_keys(names, indices, {keys: first_row + rows[0] for keys, rows in rows_with.items()})
    matrix = np.empty((len(records), len(names)), object)  # filled with None, which is missing
    for keys, rows in rows_with.items():
        values = np.fromiter(chain.from_iterable(records[row][1] for row in rows), object, len(rows) * len(keys))
        present = {position: index for position, index in enumerate(indices[keys]) if index is not None}
        selected = values.reshape(len(rows), len(keys))[:, list(present.values())]
        if selected.shape == matrix.shape:
            return selected
        matrix[np.ix_(rows, list(present))] = selected
    return matrix


@lru_cache(maxsize=64)
def _search(names: tuple[str, ...], keys: tuple[str, ...]) -> list[int | None]:
    return search(names, keys)


def _refuse_misspelt_keys(
    names: tuple[str, ...], indices: Mapping[_Keys, list[int | None]], first_rows: Mapping[_Keys, int]
) -> None:
    """A key that the model does not read could be an absent column, misspelt, unless some row has both."""
    absent = {
        keys: {name for name, index in zip(names, key_indices, strict=True) if index is None}
        for keys, key_indices in indices.items()
    }
    could_be: dict[Any, set[str]] = {}
    first_row: dict[Any, int] = {}
    for keys, key_indices in indices.items():
        for index in sorted(set(range(len(keys))).difference(key_indices)):
            could_be[keys[index]] = could_be.get(keys[index], absent[keys]) & absent[keys]
            first_row.setdefault(keys[index], first_rows[keys])
    suspects = {str(key): key for key, columns in could_be.items() if columns}
    if suspects:
        name = min(could_be[next(iter(suspects.values()))], key=names.index)
        keys_beside = [text for text, key in suspects.items() if name in could_be[key]]
        key = difflib.get_close_matches(name, keys_beside, n=1, cutoff=0)[0]
        raise TreeLRError(
            f"Column {name!r} is missing from row {first_row[suspects[key]]}, which has {key!r}, a key that the model "
            f"does not read. If that is {name!r}, rename it. If the value is missing, give {name!r} as None. "
            f"The model reads {listed(names)}."
        )
