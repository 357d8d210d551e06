"""Dates and times in a column of text."""

import warnings
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from treelr_export.errors import TreeLRError
from treelr_export.files.cells import Cells, Place, Survey, anywhere, is_number, matches, present

_YEAR_LAST = r"^(?P<first>\d{1,2})[./-] ?(?P<second>\d{1,2})[./-] ?(?P<year>\d{4}|\d{2})\b"
_HAS_YEAR = r"\d{4}|\d[ -][A-Za-z]{3,9}[ -]\d\d"  # without one, a parser would fill in today's date
_FIX = "Write dates as 2024-01-31 or 2024-01-31 17:45:00."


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
