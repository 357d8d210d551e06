"""An ensemble's columns both ways: as the graph takes them, and as the training library does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Bools, Dtype, Floats, Ints
from treelr_export.model.columns import Column, Rows, positions
from treelr_export.readers.ensembles.checks import require
from treelr_export.readers.ensembles.thresholds import SetSplit, just_below, to_float32

_MISSING, _UNSEEN = -1, -2


class Categories:
    """The labels of one column, in the order of the library's codes. An unseen label counts as missing."""

    def __init__(self, name: str, labels: Sequence[Any] | Array, dtype: Dtype, *, saw_nan: bool = True) -> None:
        """`saw_nan` is False where the library records that the column held no NaN in training."""
        self.labels = [label.item() if isinstance(label, np.number | np.bool_) else label for label in labels]
        self._typed = labels if isinstance(labels, np.ndarray) else self.labels  # XGBoost insists on the same type
        blank = np.array([label is None or label == "" for label in self.labels], np.bool_)
        self._blank, self._named = np.flatnonzero(blank), np.flatnonzero(~blank)
        # Where training spelled a missing cell as None or "", and in no other way, an empty cell is that label.
        self._empty_code = int(self._blank[0]) if len(self._blank) == 1 and not saw_nan else _MISSING
        named = [self.labels[code] for code in self._named]
        if named and all(_holds(dtype, label) for label in named):
            self.column = Column(name)
            self._named = self._named[np.argsort(np.array(named, np.float64))]
            self._keys: list[Any] = sorted(map(float, named))
        else:
            self._keys = [str(label) for label in named]
            self.column = Column(name, tuple(self._keys))
        if len(set(self._keys)) < len(named):
            raise TreeLRError(f"Column {name!r} has two labels that are written alike. Give them one type and refit.")

    def __len__(self) -> int:
        return len(self.labels)

    def split(self, right: Bools, missing_right: bool) -> SetSplit:
        """The split that sends code k right if `right[k]`."""
        empty_right = missing_right if self._empty_code == _MISSING else bool(right[self._empty_code])
        if np.any(right[self._blank] != empty_right):
            raise TreeLRError(
                f"The trees tell an empty label in column {self.column.name!r} from a missing one, but the graph "
                "takes an empty string as missing. Replace that label with NaN or a name such as 'none', and refit."
            )
        differs = right[self._named] != missing_right
        if self.column.is_text:
            thresholds = np.flatnonzero(np.diff(differs, prepend=False)) - 0.5
        else:
            thresholds = self._intervals[differs].ravel()
        return SetSplit(np.asarray(thresholds, np.float64), missing_right, empty_right)

    def codes(self, cells: Array) -> Ints:
        """The library's code for each cell: -1 if it is missing and -2 if it is unseen."""
        import pandas as pd

        text = self.column.is_text
        place = self._index.get_indexer(pd.Index(cells, dtype=object if text else np.float64))
        empty = cells == "" if text else np.isnan(cells)
        return np.where(empty, self._empty_code, np.append(self._named, _UNSEEN)[place])

    def as_categorical(self, cells: Array) -> Any:
        import pandas as pd

        return pd.Categorical.from_codes(np.maximum(self.codes(cells), _MISSING), dtype=self._pandas_type)

    def as_labels(self, cells: Array) -> Any:
        import pandas as pd

        if not self.column.is_text and not len(self._blank):
            return cells.astype(np.float64)
        return pd.Series(np.array([*self.labels, np.nan, np.nan], object)[self.codes(cells)], dtype=object)

    @cached_property
    def _intervals(self) -> Floats:
        """(n_labels, 2): the cuts around each numeric label."""
        points = np.array(self._keys)
        return np.column_stack([just_below(points), points])

    @cached_property
    def _index(self) -> Any:
        import pandas as pd

        return pd.Index(self._keys, dtype=object if self.column.is_text else np.float64)

    @cached_property
    def _pandas_type(self) -> Any:
        import pandas as pd

        return pd.CategoricalDtype(self._typed)


def _holds(dtype: Dtype, label: object) -> bool:
    """Whether a label can travel in `X`. Past 2**24 or 2**53 an integer's unseen neighbours would round to it."""
    if isinstance(label, Integral):
        return int(label).bit_length() <= int(np.finfo(dtype).nmant) + 1
    return isinstance(label, Real) and bool(np.isfinite(float(label))) and float(np.array(label, dtype)) == label


@dataclass(frozen=True, eq=False)
class Inputs:
    names: Sequence[str]
    named: bool
    categories: Mapping[int, Categories] = field(default_factory=dict)  # by column

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        titled = self.categories
        return tuple(titled[i].column if i in titled else Column(name) for i, name in enumerate(self.names))

    def cells(self, rows: Rows) -> list[Array]:
        """Each column's cells, in order."""
        numeric, text = positions(self.columns)
        found = dict(zip(numeric, rows.numbers.T, strict=True)) | dict(zip(text, rows.text.T, strict=True))
        return [found[index] for index in range(len(self.names))]

    def native(self, rows: Rows, *, as_labels: bool = False) -> Any:
        """An array, or a frame if there are names or labels. Labels are pandas categories unless `as_labels`."""
        if not self.named and not self.categories:
            return rows.numbers
        import pandas as pd

        if not self.categories:
            return pd.DataFrame(rows.numbers, columns=list(self.names))
        cells = self.cells(rows)
        for index, categories in self.categories.items():
            cells[index] = (categories.as_labels if as_labels else categories.as_categorical)(cells[index])
        return pd.DataFrame(dict(enumerate(cells))).set_axis(list(self.names), axis=1)

    def has_no_unseen(self, rows: Rows) -> Bools:
        seen = np.ones(len(rows), np.bool_)
        cells = self.cells(rows) if self.categories else []
        for index, categories in self.categories.items():
            seen &= categories.codes(cells[index]) != _UNSEEN
        return seen


def column_names(recorded: Sequence[Any] | None, n_columns: int) -> list[str]:
    if recorded is None:
        return [f"x{index}" for index in range(n_columns)]
    require(len(set(recorded)) == len(recorded) == n_columns, f"its names do not fit its {n_columns} columns")
    return [str(name) for name in recorded]


def every_row(rows: Rows) -> Bools:
    return np.ones(len(rows), np.bool_)


def fits_float32(rows: Rows) -> Bools:
    """False for rows that hold an infinity once they are float32."""
    return np.asarray(~np.isinf(to_float32(rows.numbers)).any(axis=1))
