"""The columns that a model reads, and rows of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, repeat

import numpy as np

from treelr_export.model.arrays import Array, Floats, Ints

UNSEEN = -1.0


def with_current_names(state: dict[str, object]) -> dict[str, object]:
    """Migrate a pickled column or term: format version 1 stores `categories` as `labels`."""
    return {"categories" if name == "labels" else name: value for name, value in state.items()}


@dataclass(frozen=True)
class Column:
    """One input column: numbers, or text if it has `categories`.

    Inside a model a text cell is its index in `categories`, NaN if it is empty, and `UNSEEN` otherwise.
    """

    name: str
    categories: tuple[str, ...] | None = None  # distinct, and none empty

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(with_current_names(state))

    @property
    def is_text(self) -> bool:
        return self.categories is not None

    @cached_property
    def codes(self) -> dict[str, float]:
        return {label: float(code) for code, label in enumerate(self.categories or ())} | {"": np.nan}


class CategoryIds:
    """Numbers for a text column's cells: its labels in order, then an empty cell, and `unseen` for any other."""

    def __init__(self, labels: Sequence[str], unseen: int) -> None:
        self._ids, self._unseen = dict(zip((*labels, ""), count(unseen - len(labels) - 1))), unseen

    def __call__(self, cells: Collection[str]) -> Ints:
        return np.fromiter(map(self._ids.get, cells, repeat(self._unseen)), np.int64, len(cells))


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows as the graph takes them: the numeric columns in order, and the text columns in order."""

    numbers: Array  # float32 or float64, (n_rows, n_numeric); NaN is missing
    text: Array  # object holding str, (n_rows, n_text); "" is missing. Only for a Predictor, it may hold `CategoryIds`

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, which: slice | Array) -> "Rows":
        return Rows(self.numbers[which], self.text[which])


def positions(columns: Sequence[Column]) -> tuple[list[int], list[int]]:
    """Which of the columns are in `Rows.numbers`, and which in `Rows.text`."""
    return [i for i, c in enumerate(columns) if not c.is_text], [i for i, c in enumerate(columns) if c.is_text]


def encode(columns: Sequence[Column], rows: Rows) -> Floats:
    """The matrix that a model reads: float64, (n_rows, n_columns)."""
    numeric, text = positions(columns)
    matrix = np.empty((len(rows), len(columns)))
    matrix[:, numeric] = rows.numbers
    for cells, index in zip(rows.text.T, text, strict=True):
        codes = columns[index].codes
        matrix[:, index] = [codes.get(cell, UNSEEN) for cell in cells]
    return matrix


def decode(columns: Sequence[Column], matrix: Floats) -> Rows:
    """Rows that encode to `matrix`. An unseen label is spelled as an integer, which any kind of label can hold."""
    numeric, text = positions(columns)
    cells = np.empty((len(matrix), len(text)), object)
    for place, index in enumerate(text):
        column = columns[index]
        unseen = next(label for n in range(len(column.codes) + 1) if (label := str(987654321 + n)) not in column.codes)
        labels = (*(column.categories or ()), "", unseen)
        cells[:, place] = [labels[code] for code in np.nan_to_num(matrix[:, index], nan=-2).astype(np.int64)]
    return Rows(matrix[:, numeric], cells)
