"""Score a sparse matrix from its stored entries, at a cost that does not depend on the columns that go unread."""

from typing import Any

import numpy as np

from treelr_export.kernel.runtime import Kernel
from treelr_export.model.arrays import Array, Ints

_BLOCK_ROWS = 512
_MAX_BLOCK_BYTES = 2**26


class SparseScorer:
    """`kernel` takes a matrix of only the columns `read`, of the `n_columns`."""

    def __init__(self, kernel: Kernel, read: Ints, n_columns: int) -> None:
        self._kernel, self._n_read = kernel, len(read)
        self._position = np.full(n_columns, -1, np.int32)
        self._position[read] = np.arange(len(read))
        self._block_rows = min(max(_MAX_BLOCK_BYTES // (8 * len(read) + 8), 1), _BLOCK_ROWS)

    def fill(self, X: Any, absent: float, scores: Array, part: slice) -> None:
        """Score some rows of a CSR matrix that has no repeated entries."""
        stop = min(part.stop, len(scores))
        for start in range(part.start, stop, self._block_rows):
            end = min(start + self._block_rows, stop)
            starts = X.indptr[start : end + 1]
            entries = slice(starts[0], starts[-1])
            position = self._position.take(X.indices[entries])
            block = np.full(
                (self._n_read + 1, end - start), absent, self._kernel.dtype
            )  # the last takes what is unread
            with np.errstate(over="ignore"):
                block[position, np.repeat(np.arange(end - start), np.diff(starts))] = X.data[entries]
            self._kernel.fill(block[:-1].T, scores[start:end])
