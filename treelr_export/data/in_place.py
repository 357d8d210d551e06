"""A table's columns in the forms that the kernel reads in place; `kernel.python.sources` lists them."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from ctypes import CFUNCTYPE, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from treelr_export.data.frames import is_arrow_table
from treelr_export.errors import TreeLRError

_AS_ARROW = {"ArrowStringArray", "ArrowExtensionArray", "StringArray", "IntegerArray", "FloatingArray"}  # of pandas


def source_of(column: Any) -> object:
    """From one of a `frames.Table`'s columns. None if it has no such form."""
    kind: type = type(column)
    return _converter(kind)(column)


@cache
def _converter(kind: type) -> Callable[[Any], object]:
    """It is chosen once for each type, as a small batch takes less time to score than its columns to inspect."""
    if kind in (np.ndarray, list):
        return lambda column: column
    if kind.__name__ in _AS_ARROW and hasattr(kind, "__arrow_array__"):
        return lambda column: _capsules(column.__arrow_array__())
    if kind.__name__ == "Categorical":
        return lambda column: (column.codes, source_of(column.categories.array))
    if kind.__name__ == "NumpyExtensionArray":
        return np.asarray
    return _capsules if hasattr(kind, "__arrow_c_array__") or hasattr(kind, "num_chunks") else lambda _: None


def _capsules(array: Any) -> object:
    n_chunks = getattr(array, "num_chunks", None)
    whole = array if n_chunks is None else array.chunk(0) if n_chunks == 1 else array.combine_chunks()
    return whole.__arrow_c_array__()


def arrow_columns(X: Any) -> tuple[str, ...] | None:
    """The names in a table of pyarrow or polars, whose `arrow_batches` can be read more than once."""
    if (pa := sys.modules.get("pyarrow")) and isinstance(X, pa.Table | pa.RecordBatch):
        return tuple(X.schema.names)
    is_polars = (pl := sys.modules.get("polars")) and isinstance(X, pl.DataFrame)
    return tuple(X.columns) if is_polars and is_arrow_table(X) else None


class _Stream(ctypes.Structure):
    """The start of an ArrowArrayStream."""

    _fields_ = tuple((name, CFUNCTYPE(c_int, c_void_p, c_void_p)) for name in ("get_schema", "get_next"))


class _Batch(ctypes.Structure):
    """An ArrowSchema and an ArrowArray. Each ends with the function that releases it, and its private data."""

    _fields_ = (
        *(("schema", c_int64 * 7), ("release_schema", CFUNCTYPE(None, c_void_p)), ("schema_data", c_void_p)),
        *(("length", c_int64), ("array", c_int64 * 7), ("release", CFUNCTYPE(None, c_void_p)), ("data", c_void_p)),
    )


_SCHEMA, _ARRAY = b"arrow_schema", b"arrow_array"  # a capsule keeps the address of its name
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def arrow_batches(X: Any) -> Iterator[tuple[object, int]]:
    """For each batch, its pair of capsules, valid until the next, and its number of rows."""
    if not hasattr(X, "num_rows"):
        return _streamed_batches(X)
    return ((batch.__arrow_c_array__(), len(batch)) for batch in (X.to_batches() if hasattr(X, "to_batches") else [X]))


def _streamed_batches(X: Any) -> Iterator[tuple[object, int]]:
    """Converting a table of polars to one of pyarrow would take longer than scoring a small batch."""
    capsule, batch = X.__arrow_c_stream__(None), _Batch()
    address = _capsule_pointer(capsule, b"arrow_array_stream")
    stream, schema = _Stream.from_address(address), ctypes.addressof(batch)
    array = schema + _Batch.length.offset
    capsules = _capsule(schema, _SCHEMA, None), _capsule(array, _ARRAY, None)
    _check(stream.get_schema(address, schema))
    try:
        _check(stream.get_next(address, array))
        while batch.release:
            try:
                yield capsules, batch.length
            finally:
                batch.release(array)
            _check(stream.get_next(address, array))
    finally:
        batch.release_schema(schema)


def _check(code: int) -> None:
    if code:
        raise TreeLRError(f"The table cannot be read through Arrow's interface (error {code}). Pass a dict of columns.")
