"""Find a text column's type from all its cells, so that it cannot change late in a file."""

import warnings
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from treelr_export.data.cells import Cells, Place, anywhere, is_number, matches, present
from treelr_export.errors import TreeLRError

_INTEGER = r"^[+-]?\d+$"
_YEAR_LAST = r"^(?P<first>\d{1,2})[./-] ?(?P<second>\d{1,2})[./-] ?(?P<year>\d{4}|\d{2})\b"
_HAS_YEAR = r"\d{4}|\d[ -][A-Za-z]{3,9}[ -]\d\d"  # without one, a parser would fill in today's date
_FIX = "Write dates as 2024-01-31 or 2024-01-31 17:45:00."


class Survey:
    """The type of a column, from all its cells, seen a block at a time."""

    def __init__(self) -> None:
        self._n_numbers = self._n_words = 0  # distinct cells, summed over the blocks
        self._n_cells = self._n_word_cells = 0
        self._first_word = ""
        self._integers, self._percentages, self._is_id = True, True, False

    def see(self, cells: Cells, place: Place) -> None:
        cells = present(cells)
        distinct = pc.unique(cells).drop_null()
        words = distinct.filter(pc.invert(is_number(distinct)))
        self._n_numbers += len(distinct) - len(words)
        self._n_words += len(words)
        self._n_cells += len(cells) - cells.null_count
        if len(words):
            where = pc.is_in(cells, words)
            self._n_word_cells += pc.sum(where).as_py()
            self._first_word = self._first_word or place.holds(cells, where)
        self._percentages &= not anywhere(pc.invert(matches(words, r"^-?[\d.,]+\pZ?%$")))
        self._integers &= not anywhere(pc.invert(matches(distinct, _INTEGER)))
        self._is_id |= anywhere(matches(distinct, r"^0\d"))
        long = distinct.filter(matches(distinct, r"^[+-]?\d{19,}$")).to_pylist()
        self._is_id |= any(len(cell) > 20 or abs(int(cell)) >= 2**63 for cell in long)

    def kind(self) -> Any:
        """int64, float64 or string. Integers with leading zeros, or too long for int64, are IDs and stay text."""
        if not self._n_words:
            if self._integers and self._n_numbers:
                return pa.string() if self._is_id else pa.int64()
            return pa.float64()
        if self._percentages and self._n_words >= 10:
            raise TreeLRError(
                f"{self._first_word}, a percentage. Save the column as plain numbers, in the scale that the model will "
                "be given, or name it as one of IDs."
            )
        stray = self._n_word_cells == 1 or self._n_numbers >= 10 * self._n_words
        if stray and self._n_cells >= 20 * self._n_word_cells and not self._is_id:
            raise TreeLRError(
                f"{self._first_word}, but nearly all its other cells are numbers. Fix the cell, leave it empty if "
                "it is missing, or name the column as one of IDs."
            )
        return pa.string()


class TimeSurvey(Survey):
    """Also learns whether the day or the month comes first. Plain numbers, such as epoch seconds, stay numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._dated = self._day_first = self._month_first = False
        self._doubt = ""

    def see(self, cells: Cells, place: Place) -> None:
        super().see(cells, place)
        cells = present(cells)
        self._dated |= anywhere(pc.invert(is_number(cells)))
        parts = pc.extract_regex(cells, _YEAR_LAST)
        first, second = (pc.struct_field(parts, name).cast(pa.int64()) for name in ("first", "second"))
        self._day_first |= anywhere(pc.greater(first, 12))
        self._month_first |= anywhere(pc.greater(second, 12))
        if not self._doubt and anywhere(differ := pc.not_equal(first, second)):
            self._doubt = place.holds(cells, differ)

    def kind(self) -> Any:
        if not self._dated:
            return pa.int64() if self._integers else pa.float64()
        if self._doubt and self._day_first == self._month_first:
            raise TreeLRError(f"{self._doubt}, and the column does not settle whether day or month is first. {_FIX}")
        return pa.timestamp("us")

    def to_times(self, cells: Cells, place: Place) -> Any:
        """Timestamps; those with a zone are moved to UTC."""
        import pandas as pd

        cells = present(cells)
        distinct = pc.unique(cells).drop_null()
        spelled = pd.Series(distinct.to_pylist(), dtype=object)
        times = pd.to_datetime(spelled, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
        year_last = matches(distinct, _YEAR_LAST).to_numpy(zero_copy_only=False)
        has_year = matches(distinct, _HAS_YEAR).to_numpy(zero_copy_only=False)
        for rest, day_first in ((year_last, self._day_first), (times.isna() & has_year & ~year_last, False)):
            with warnings.catch_warnings(action="ignore"):
                read = pd.to_datetime(spelled[rest], format="mixed", dayfirst=day_first, utc=True, errors="coerce")
            times[rest] = read.dt.as_unit("us")
        result = pa.array(times.dt.tz_localize(None), pa.timestamp("us")).take(pc.index_in(cells, distinct))
        if anywhere(wrong := pc.or_(pc.and_(result.is_null(), cells.is_valid()), is_number(cells))):
            raise TreeLRError(f"{place.holds(cells, wrong)}, which is not a date. {_FIX}")
        return result
