"""Rows whose numbers stay in a sparse matrix, so that they cost what they store."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from treelr_export.model.arrays import Array, Bools, Floats, Ints
from treelr_export.model.columns import Rows

_DENSE_VALUES = 1 << 24


@dataclass(frozen=True, eq=False)
class SparseRows(Rows):
    numbers: Any  # a CSR matrix with no repeated entry
    absent: float = 0.0  # the value of an entry that is not stored

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, which: slice | Array) -> "SparseRows":
        return replace(self, numbers=self.numbers[which], text=self.text[which])

    def dense(self) -> Rows:
        stored = self.numbers.tocoo()
        numbers = np.full(stored.shape, self.absent, stored.dtype)
        numbers[stored.row, stored.col] = stored.data
        return Rows(numbers, self.text)

    def storing(self, columns: Ints) -> "SparseRows":
        """The same values in these columns, all stored, zeros too. Any other absent entry becomes 0."""
        stored, filled = self.numbers.tocoo(), numbers_in(self, columns)
        others = ~np.isin(stored.col, columns)
        row = np.concatenate([stored.row[others], np.repeat(np.arange(len(self)), len(columns))])
        column = np.concatenate([stored.col[others], np.tile(columns, len(self))])
        values = np.concatenate([stored.data[others], filled.ravel()])
        return SparseRows(sparse.csr_matrix((values, (row, column)), stored.shape), self.text)


def as_sparse_rows(X: Any, absent: float) -> SparseRows:
    """A copy of any of SciPy's sparse matrices."""
    numbers = sparse.csr_matrix(X, dtype=np.float32 if X.dtype == np.float32 else np.float64, copy=True)
    numbers.sum_duplicates()
    return SparseRows(numbers, np.empty((X.shape[0], 0), object), absent)


def numbers_in(rows: Rows, columns: Ints) -> Array:
    """Some columns of `rows.numbers`, dense."""
    return replace(rows, numbers=rows.numbers[:, columns]).dense().numbers


def dense_block_rows(n_columns: int, *, as_frame: bool = False) -> int:
    """How many rows to make dense at once. A library spends as long on a frame's column as on thousands of values."""
    return max(_DENSE_VALUES // max(n_columns, 1), 256 if as_frame else 16)


def row_blocks(n_rows: int, n_columns: int, *, as_frame: bool = False) -> Iterator[slice]:
    """Runs of rows that are small enough to make dense. There is at least one."""
    size = dense_block_rows(n_columns, as_frame=as_frame)
    return (slice(start, start + size) for start in range(0, max(n_rows, 1), size))


def extremes(numbers: Any) -> Floats:
    """(n_rows, 2): each row's largest magnitude, and NaN if it holds one. That is all that input checks look for."""
    if not sparse.issparse(numbers):
        largest = np.fmax.reduce(np.abs(numbers), axis=1, initial=0)
        return np.column_stack([largest, np.where(np.isnan(numbers).any(axis=1), np.nan, 0)])
    stored, found = numbers.tocoo(), np.zeros((numbers.shape[0], 2))
    np.fmax.at(found[:, 0], stored.row, np.abs(stored.data, dtype=np.float64))
    found[stored.row[np.isnan(stored.data)], 1] = np.nan
    return found


def summary(rows: Rows) -> Rows:
    """Dense rows that pass the same checks for NaN and infinities as these."""
    return Rows(extremes(rows.numbers), rows.text) if isinstance(rows, SparseRows) else rows


def columns_with_nan(rows: Rows) -> Bools:
    if not isinstance(rows, SparseRows):
        return np.asarray(np.isnan(rows.numbers).any(axis=0))
    stored, n_columns = rows.numbers, rows.numbers.shape[1]
    found = np.isnan(rows.absent) & (np.bincount(stored.indices, minlength=n_columns) < len(rows))
    found[stored.indices[np.isnan(stored.data)]] = True
    return np.asarray(found)
