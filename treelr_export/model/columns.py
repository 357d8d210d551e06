"""The columns that a model reads, and rows of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np

from treelr_export.model.arrays import Array, Floats
from treelr_export.model.categories import KnownCategories

UNSEEN = -1.0
MAX_MODEL_COLUMNS = 5_000_000


def with_current_names(state: dict[str, object]) -> dict[str, object]:
    """Migrate a pickled column or term: format version 1 stores `categories` as `labels`."""
    return {"categories" if name == "labels" else name: value for name, value in state.items()}


@dataclass(frozen=True)
class Column:
    """One input column: numbers, or text if it has `categories`.

    Inside a model a text value is its index in `categories`, NaN if it is missing, and `UNSEEN` otherwise.
    """

    name: str
    categories: tuple[str, ...] | None = None  # distinct, and none empty

    def __getstate__(self) -> dict[str, object]:
        return {"name": self.name, "categories": self.categories}  # without the cached properties

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(with_current_names(state))

    @property
    def is_text(self) -> bool:
        return self.categories is not None

    @cached_property
    def codes(self) -> dict[str, float]:
        return {category: float(code) for code, category in enumerate(self.categories or ())} | {"": np.nan}

    @cached_property
    def known(self) -> KnownCategories:
        return KnownCategories(self.codes)


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows as the graph takes them: the numeric columns in order, and the text columns in order."""

    numbers: Array  # float32 or float64, (n_rows, n_numeric); NaN is missing
    text: Array  # object holding str, (n_rows, n_text); "" is missing

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, which: slice | Array) -> "Rows":
        return Rows(self.numbers[which], self.text[which])

    def dense(self) -> "Rows":
        """These rows, unless they are `SparseRows`."""
        return self


def positions(columns: Sequence[Column]) -> tuple[list[int], list[int]]:
    """Which of the columns are in `Rows.numbers`, and which in `Rows.text`."""
    numeric = [index for index, column in enumerate(columns) if not column.is_text]
    text = [index for index, column in enumerate(columns) if column.is_text]
    return numeric, text


def encode(columns: Sequence[Column], rows: Rows) -> Floats:
    """The matrix that a model reads: float64, (n_rows, n_columns)."""
    numeric, text = positions(columns)
    matrix = np.empty((len(rows), len(columns)))
    matrix[:, numeric] = rows.numbers
    for values, index in zip(rows.text.T, text, strict=True):
        codes = columns[index].codes
        matrix[:, index] = [codes.get(value, UNSEEN) for value in values]
    return matrix


def decode(columns: Sequence[Column], matrix: Floats) -> Rows:
    """Rows that encode to `matrix`. An unseen category is spelled as an integer, which is valid in any column."""
    numeric, text = positions(columns)
    values = np.empty((len(matrix), len(text)), object)
    for position, index in enumerate(text):
        column = columns[index]
        unseen = next(category for category in map(str, count(987654321)) if category not in column.codes)
        categories = (*(column.categories or ()), "", unseen)
        values[:, position] = [categories[code] for code in np.nan_to_num(matrix[:, index], nan=-2).astype(np.int64)]
    return Rows(matrix[:, numeric], values)
