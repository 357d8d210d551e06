"""The columns that a wide model's narrow scorer leaves out. Edge rows hold 0 there, so they are tested here.

A few rows fill all of them at once, which finds a column or a weight that the reader lost. And an engine is never
given 0 in a column that it should not read, which finds a graph that reads one.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np

from treelr_export.model.arrays import Array, Dtype, Ints
from treelr_export.model.columns import Rows
from treelr_export.model.csr import SparseRows, dense_block_rows, numbers_in
from treelr_export.model.narrow import Narrowed
from treelr_export.model.scorer import Scorer

EngineCall = Callable[[Rows], Mapping[str, Array]]
_FILLED_VALUES = 1 << 19
_MIN_FILLED_ROWS, _MAX_FILLED_ROWS = 16, 256
_SPECIAL_VALUES = (np.nan, -np.inf, np.inf, float(np.finfo(np.float32).max))


def filled_rows(narrowed: Narrowed, ordinary: Callable[[int], Rows]) -> Iterator[Rows]:
    """Dense rows of the model: `ordinary` rows of the narrow scorer, with values in every other column."""
    if not narrowed.is_wide:
        return
    rng, weighted, unread = np.random.default_rng(3), narrowed.weighted, narrowed.unread
    rows = ordinary(int(np.clip(_FILLED_VALUES // narrowed.n_numeric, _MIN_FILLED_ROWS, _MAX_FILLED_ROWS)))
    size = np.abs(narrowed.weights).max(axis=1, initial=0)
    steps = np.where(size > 0, 1 / np.maximum(size, 1e-9) / np.sqrt(max(int((size > 0).sum()), 1)), 1)
    takes_missing = ~np.isnan(narrowed.if_missing).any(axis=1)
    numbers = np.zeros((len(rows), narrowed.n_numeric), rows.numbers.dtype)
    numbers[:, narrowed.kept] = rows.numbers
    for row in numbers[1:]:  # the first stays as edge rows are, in case a step refuses any other value
        row[weighted] = steps * rng.uniform(-1, 1, len(weighted))  # together they move the margin by about 1
        row[unread] = _noise(rng, len(unread))
    numbers[1, unread] = 1
    for row, value in zip(numbers[2:], _SPECIAL_VALUES, strict=False):
        row[unread] = value
    numbers[-1, weighted] = np.nan
    # Each weighted column is also missing in one row with few others, so that their sum saturates nothing.
    shared = numbers[2 + len(_SPECIAL_VALUES) : -4]
    shared[rng.integers(len(shared), size=takes_missing.sum()), weighted[takes_missing]] = np.nan
    yield Rows(numbers, rows.text)


def _noise(rng: np.random.Generator, shape: int | tuple[int, int]) -> Array:
    """Of either sign, and mostly from 0.01 to 100 in size."""
    return rng.standard_normal(shape, np.float32) ** 3 * 4


class FileInputs:
    """Gives a file's engines the model's rows: dense, a block at a time, and for a compact file only its columns."""

    def __init__(self, scorer: Scorer, narrowed: Narrowed, dtype: Dtype, positions: Ints | None) -> None:
        """`positions` are a compact file's columns among the scorer's."""
        self._narrowed, self._dtype = narrowed, dtype
        self._in_file: tuple[Ints, Ints] | None = None
        if positions is not None:
            is_text = np.array([column.is_text for column in scorer.columns])
            is_in_file = np.isin(np.arange(len(is_text)), positions)
            self._in_file = np.flatnonzero(is_in_file[~is_text]), np.flatnonzero(is_in_file[is_text])
        self._read = np.union1d(narrowed.kept, narrowed.weighted)
        self._noise_rows = max(_FILLED_VALUES // max(narrowed.n_numeric, 1), _MIN_FILLED_ROWS)

    def __call__(self, engines: Mapping[str, EngineCall], rows: Rows) -> dict[str, dict[str, Array]]:
        """Each engine's outputs."""
        width = self._narrowed.n_numeric if self._in_file is None else len(self._in_file[0])
        size = self._noise_rows if self._adds_noise(rows) else dense_block_rows(width)
        blocks = []
        for start in range(0, max(len(rows), 1), size):
            dense = self._dense(rows[start : start + size])
            blocks.append({name: engine(dense) for name, engine in engines.items()})
        return {
            name: {output: np.concatenate([block[name][output] for block in blocks]) for output in outputs}
            for name, outputs in blocks[0].items()
        }

    def _adds_noise(self, rows: Rows) -> bool:
        return self._in_file is None and isinstance(rows, SparseRows) and len(self._narrowed.unread) > 0

    def _dense(self, rows: Rows) -> Rows:
        if self._in_file is not None:
            numeric, text = self._in_file
            return Rows(np.ascontiguousarray(numbers_in(rows, numeric)), rows.text[:, text])
        if not self._adds_noise(rows):
            return rows.dense()
        numbers = self._noise[: len(rows)]
        numbers[:, self._read] = numbers_in(rows, self._read)
        return Rows(numbers, rows.text)

    @cached_property
    def _noise(self) -> Array:
        """A block of rows that is filled once. Windows on one sequence give each column many values."""
        n_columns = self._narrowed.n_numeric
        sequence = _noise(np.random.default_rng(4), n_columns + self._noise_rows - 1)
        return np.lib.stride_tricks.sliding_window_view(sequence, n_columns).astype(self._dtype, order="C")
