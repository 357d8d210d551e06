"""Convert a column of text to timestamps. The whole column decides the order of day, month and year."""

import warnings

import pyarrow as pa
import pyarrow.compute as pc

from treelr_export.data.cells import CellLocation, Cells, TypeInference, any_true, is_number, matches, trimmed
from treelr_export.errors import TreeLRError

_YEAR_LAST = r"^(?P<first>\d{1,2})[./-] ?(?P<second>\d{1,2})[./-] ?(?P<year>\d{4}|\d{2})\b"
_SHORT_DATE = r"^(\d\d)[./-](\d\d)[./-](\d\d)\b"
_HAS_YEAR = r"\d{4}|\d[ -][A-Za-z]{3,9}[ -]\d\d"  # without one, a parser would fill in today's date
_DATE_ADVICE = "Write dates as 2024-01-31 or 2024-01-31 17:45:00."
_DAY = r"^((?:19|20)\d\d)[-_]?([01]\d)[-_]?([0-3]\d)"
# Spellings that pandas does not read, each with an example. They are applied in order.
_RESPELLINGS = (
    (r"^\[(.*)\]$|(\d)\[[\w/]+\]$", r"\1\2"),  # [31/Jan/2024:17:45:00 +0100], 2024-01-31T17:45+01:00[Europe/Paris]
    (r"(?i)^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? (\d)", r"\1"),  # Wednesday 31/01/2024
    (r"(?i)^(\d\d?:[\d:]+(?: [ap]m)?) (\d.*|[a-z]{3,} .*)", r"\2 \1"),  # 17:45 31/01/2024
    (r"^(\d\d?)/?([A-Za-z]{3})/?(\d{4}|\d\d):", r"\1 \2 \3 "),  # 31JAN24:17:45:00
    (r"^(\d\d?) (\d\d?) (\d{4})\b", r"\1.\2.\3"),  # 31 01 2024
    (r"^(\d{4})[年년] ?(\d+)[月월] ?(\d+)[日일] ?", r"\1-\2-\3 "),  # 2024年1月31日
    (r"^(\d{4})[M年년] ?(\d\d?)[月월]?$", r"\1-\2"),  # 2024M01
    (_DAY + r"[-_]([0-2]\d)[-_]?([0-5]\d)[-_]?([0-5]\d)$", r"\1-\2-\3 \4:\5:\6"),  # 20240131_174500
    (_DAY + r"[-_]([0-2]\d)[-_]?([0-5]\d)$", r"\1-\2-\3 \4:\5"),
    (_DAY + r"[-_]([0-2]\d)$", r"\1-\2-\3 \4:00"),
    (r"^(\d{4})[-_](\d\d)[-_](\d\d)[Z ]?$", r"\1-\2-\3"),  # 2024_01_31
)


def respelled(cells: Cells) -> Cells:
    """Dates in spellings that pandas reads. Null where a cell is missing."""
    cells = trimmed(cells)
    if pc.all(matches(cells, r"^\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?$|^[\d.]+$")).as_py():
        return cells
    encoded = cells.dictionary_encode()
    distinct = encoded.dictionary
    for pattern, replacement in _RESPELLINGS:
        distinct = pc.replace_substring_regex(distinct, pattern, replacement)
    return distinct.take(encoded.indices)


class TimeTypeInference(TypeInference):
    """Also infers whether the day, month or year comes first. Plain numbers, such as epoch seconds, stay numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._has_dates = self._day_first = self._month_first = False
        self._ambiguous_date = ""  # describes the first date whose day and month could be swapped
        self._short_dates: set[str] = set()  # such as 24/01/31

    def update(self, cells: Cells, location: CellLocation) -> None:
        super().update(cells, location)
        cells = respelled(cells)
        self._has_dates |= any_true(pc.invert(is_number(cells)))
        parts = pc.extract_regex(cells, _YEAR_LAST)
        first, second = (pc.struct_field(parts, name).cast(pa.int64()) for name in ("first", "second"))
        self._day_first |= any_true(pc.greater(first, 12))
        self._month_first |= any_true(pc.greater(second, 12))
        differ = pc.not_equal(first, second)
        if not self._ambiguous_date and any_true(differ):
            self._ambiguous_date = location.describe_first(cells, differ)
        short_dates = pc.utf8_slice_codeunits(cells.filter(matches(cells, _SHORT_DATE)), 0, 8)
        self._short_dates.update(pc.unique(short_dates).to_pylist())

    def dtype(self) -> pa.DataType:
        if not self._has_dates:
            return pa.int64() if self._all_integers else pa.float64()
        if self._ambiguous_date and self._day_first == self._month_first:
            raise TreeLRError(
                f"{self._ambiguous_date}, and the column does not settle whether day or month is first. {_DATE_ADVICE}"
            )
        return pa.timestamp("us")

    def to_times(self, cells: Cells, location: CellLocation) -> pa.TimestampArray:
        """Timestamps; those with a time zone are converted to UTC."""
        import pandas as pd

        typed, cells = cells, respelled(cells)
        if self._year_first():
            cells = pc.replace_substring_regex(cells, _SHORT_DATE, r"20\1-\2-\3")
        distinct = pc.unique(cells).drop_null()
        strings = pd.Series(distinct.to_pylist(), dtype=object)
        times = pd.to_datetime(strings, format="ISO8601", utc=True, errors="coerce").dt.as_unit("us")
        year_last = matches(distinct, _YEAR_LAST).to_numpy(zero_copy_only=False)
        has_year = matches(distinct, _HAS_YEAR).to_numpy(zero_copy_only=False)
        other_format = times.isna() & has_year & ~year_last
        for subset, day_first in ((year_last, self._day_first), (other_format, False)):
            with warnings.catch_warnings(action="ignore"):
                parsed = pd.to_datetime(strings[subset], format="mixed", dayfirst=day_first, utc=True, errors="coerce")
            times[subset] = parsed.dt.as_unit("us")
        result = pa.array(times.dt.tz_localize(None), pa.timestamp("us")).take(pc.index_in(cells, distinct))
        invalid = pc.or_(pc.and_(result.is_null(), cells.is_valid()), is_number(cells))
        if any_true(invalid):
            raise TreeLRError(f"{location.describe_first(typed, invalid)}, which is not a date. {_DATE_ADVICE}")
        return result

    def _year_first(self) -> bool:
        """Whether dates such as 24/01/31, read that way, are a run of days. Read day first, they would span years."""
        import pandas as pd

        dates = [f"20{date[:2]}-{date[3:5]}-{date[6:]}" for date in self._short_dates]
        if len(dates) < 3 or min(dates) < "2013":
            return False
        days = pd.to_datetime(dates, format="%Y-%m-%d", errors="coerce")
        return not days.hasnans and (days.max() - days.min()).days < 2 * len(days)
