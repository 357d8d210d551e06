"""An ensemble's input columns and categories, converted between the graph's form and the training library's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Bools, Dtype, Floats, Ints
from treelr_export.model.columns import Column, Rows, positions
from treelr_export.readers.ensembles.common import require
from treelr_export.readers.ensembles.thresholds import SetSplit, just_below, to_float32

if TYPE_CHECKING:
    import pandas as pd

_MISSING = -1
_UNSEEN = -2


class Categories:
    """The categories of one column, in the order of the library's codes. An unseen category counts as missing.

    `saw_nan` is False where the library records that the column held no NaN in training.
    """

    def __init__(self, name: str, values: Sequence[Any] | Array, dtype: Dtype, *, saw_nan: bool = True) -> None:
        self.values = [value.item() if isinstance(value, np.number | np.bool_) else value for value in values]
        self._typed_values = values if isinstance(values, np.ndarray) else self.values  # XGBoost checks the dtype
        is_empty = np.array([value is None or value == "" for value in self.values], np.bool_)
        self._empty_codes = np.flatnonzero(is_empty)
        # If training spelled a missing value as None or "", and in no other way, an empty input is that category.
        self._code_if_empty = int(self._empty_codes[0]) if len(self._empty_codes) == 1 and not saw_nan else _MISSING
        # The keys are the other categories as the graph takes them: sorted numbers, or else strings.
        self._key_codes = np.flatnonzero(~is_empty)
        non_empty = [self.values[code] for code in self._key_codes]
        if non_empty and all(_is_exact_in(dtype, value) for value in non_empty):
            self.column = Column(name)
            self._key_codes = self._key_codes[np.argsort(np.array(non_empty, np.float64))]
            self._keys: list[Any] = sorted(map(float, non_empty))
        else:
            self._keys = [str(value) for value in non_empty]
            self.column = Column(name, tuple(self._keys))
        if len(set(self._keys)) < len(non_empty):
            raise TreeLRError(
                f"Column {name!r} has two categories that are written alike. Give them one type and refit."
            )

    def __len__(self) -> int:
        return len(self.values)

    def split(self, right: Bools, missing_right: bool) -> SetSplit:
        """The split that sends code k right if `right[k]`."""
        empty_right = missing_right if self._code_if_empty == _MISSING else bool(right[self._code_if_empty])
        if np.any(right[self._empty_codes] != empty_right):
            raise TreeLRError(
                f"The trees tell an empty category in column {self.column.name!r} from a missing value, but the graph "
                "takes an empty string as missing. Replace that category with NaN or a name such as 'none', and refit."
            )
        differs = right[self._key_codes] != missing_right
        if self.column.is_text:
            thresholds = np.flatnonzero(np.diff(differs, prepend=False)) - 0.5
        else:
            thresholds = self._intervals[differs].ravel()
        return SetSplit(np.asarray(thresholds, np.float64), missing_right, empty_right)

    def codes(self, column_values: Array) -> Ints:
        """The library's code for each value: -1 if it is missing and -2 if it is unseen."""
        import pandas as pd

        text = self.column.is_text
        position = self._index.get_indexer(pd.Index(column_values, dtype=object if text else np.float64))
        empty = column_values == "" if text else np.isnan(column_values)
        return np.where(empty, self._code_if_empty, np.append(self._key_codes, _UNSEEN)[position])

    def as_categorical(self, column_values: Array) -> "pd.Categorical":
        import pandas as pd

        return pd.Categorical.from_codes(np.maximum(self.codes(column_values), _MISSING), dtype=self._pandas_dtype)

    def as_objects(self, column_values: Array) -> "Floats | pd.Series":
        import pandas as pd

        if not self.column.is_text and not len(self._empty_codes):
            return column_values.astype(np.float64)
        return pd.Series(np.array([*self.values, np.nan, np.nan], object)[self.codes(column_values)], dtype=object)

    @cached_property
    def _intervals(self) -> Floats:
        """(n_keys, 2): the two thresholds that isolate each numeric category."""
        points = np.array(self._keys)
        return np.column_stack([just_below(points), points])

    @cached_property
    def _index(self) -> "pd.Index":
        import pandas as pd

        return pd.Index(self._keys, dtype=object if self.column.is_text else np.float64)

    @cached_property
    def _pandas_dtype(self) -> "pd.CategoricalDtype":
        import pandas as pd

        return pd.CategoricalDtype(self._typed_values)


def _is_exact_in(dtype: Dtype, category: object) -> bool:
    """Whether a category can be passed in `X`. Past 2**24 or 2**53, unseen integers nearby would round to it."""
    if isinstance(category, Integral):
        return int(category).bit_length() <= int(np.finfo(dtype).nmant) + 1
    return (
        isinstance(category, Real)
        and bool(np.isfinite(float(category)))
        and float(np.array(category, dtype)) == category
    )


@dataclass(frozen=True, eq=False)
class EnsembleInputs:
    """The columns that an ensemble was fitted on."""

    names: Sequence[str]
    named: bool  # False if the names are made up, because training used a plain array
    categories: Mapping[int, Categories] = field(default_factory=dict)  # by column

    @cached_property
    def columns(self) -> tuple[Column, ...]:
        return tuple(
            self.categories[index].column if index in self.categories else Column(name)
            for index, name in enumerate(self.names)
        )

    def column_values(self, rows: Rows) -> list[Array]:
        """Each column's values, in order."""
        numeric, text = positions(self.columns)
        by_index = dict(zip(numeric, rows.numbers.T, strict=True)) | dict(zip(text, rows.text.T, strict=True))
        return [by_index[index] for index in range(len(self.names))]

    def native(self, rows: Rows, *, as_objects: bool = False) -> "Array | pd.DataFrame":
        """The rows as the library takes them: an array, or a data frame if there are names or categories.

        Categorical columns have pandas' category dtype, unless `as_objects` asks for the plain values.
        """
        if not self.named and not self.categories:
            return rows.numbers
        import pandas as pd

        if not self.categories:
            return pd.DataFrame(rows.numbers, columns=list(self.names))
        column_values = self.column_values(rows)
        for index, categories in self.categories.items():
            convert = categories.as_objects if as_objects else categories.as_categorical
            column_values[index] = convert(column_values[index])
        return pd.DataFrame(dict(enumerate(column_values))).set_axis(list(self.names), axis=1)

    def has_no_unseen(self, rows: Rows) -> Bools:
        seen = np.ones(len(rows), np.bool_)
        column_values = self.column_values(rows) if self.categories else []
        for index, categories in self.categories.items():
            seen &= categories.codes(column_values[index]) != _UNSEEN
        return seen


def column_names(recorded: Sequence[object] | None, n_columns: int) -> list[str]:
    if recorded is None:
        return [f"x{index}" for index in range(n_columns)]
    require(len(set(recorded)) == len(recorded) == n_columns, f"its names do not fit its {n_columns} columns")
    return [str(name) for name in recorded]


def every_row(rows: Rows) -> Bools:
    return np.ones(len(rows), np.bool_)


def fits_float32(rows: Rows) -> Bools:
    """False for rows that hold an infinity once they are float32."""
    return np.asarray(~np.isinf(to_float32(rows.numbers)).any(axis=1))
