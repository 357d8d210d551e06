"""A log of impressions or clicks: each row's request ID as typed, and its time in microseconds since 1970."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from treelr_export.data.table_source import TableLike
from treelr_export.data.tables import ReadAs, TableFile, open_table, reading
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Ints

_PANDAS_UNITS = {"": "s", "secs": "s", "mins": "min", "d": "D"}
_MICROSECOND = timedelta(microseconds=1)
_LONGEST_WINDOW = timedelta(days=3650)
_LAST_SECOND = 7_258_118_400  # the year 2200; a number such as 20240131120000 is then not taken for milliseconds


@dataclass(frozen=True)
class EventLog:
    table: TableFile
    ids: tuple[str, ...]  # in the file's spelling
    time: str

    def events(self, *, first_position: int = 0, skip_missing_times: bool = False) -> Iterator[pa.RecordBatch]:
        """At least one Arrow batch of `position`, `id` and `time_us`. Positions count up from `first_position`.

        A row with no time is refused, unless `skip_missing_times` is set.
        """
        kinds: dict[str, ReadAs] = dict.fromkeys(self.ids, "text")
        kinds[self.time] = "times"
        for block in self.table.blocks(list(kinds.items())):
            columns = dict(zip(kinds, block.columns, strict=True))
            has_time = pc.invert(pc.is_null(columns[self.time], nan_is_null=True))
            with reading(self.table.path):
                position = pc.index(has_time, False).as_py()
                if position >= 0 and not skip_missing_times:
                    raise TreeLRError(
                        f"Column {self.time!r} is empty in row {block.rows[position]}. Give every row a time."
                    )
                columns = {name: column.filter(has_time) for name, column in columns.items()}
                batch = {
                    "position": pa.array(np.arange(len(columns[self.time]), dtype=np.int64) + first_position),
                    "id": _request_key([columns[name] for name in self.ids]),
                    "time_us": _microseconds(columns[self.time], self.time),
                }
            first_position += len(batch["position"])
            yield pa.record_batch(batch)


def open_log(rows: TableLike, ids: Sequence[str], time: str) -> EventLog:
    """Each of `ids` may be a list, such as `a,b`."""
    table = open_table(rows, hints=[*ids, *(name for names in ids for name in names.split(",")), time])
    try:
        id_names, (time_name,) = table.find_listed(ids), table.find([time])
    except TreeLRError as error:
        raise TreeLRError(
            f"{error.message} Name the columns with --id and --time, or --click-id and --click-time."
        ) from error
    if time_name in id_names:
        raise TreeLRError(f"Column {time!r} cannot be both the ID and the time. Check --id and --time.")
    return EventLog(table, tuple(id_names), time_name)


def _request_key(columns: list[pa.Array]) -> pa.Array:
    """The ID columns as one text; null if any is empty."""
    texts = [pc.utf8_trim_whitespace(_as_integers(column).cast(pa.string())) for column in columns]
    return pc.binary_join_element_wise(*(pc.if_else(pc.equal(text, ""), None, text) for text in texts), "\x1f")


def _as_integers(ids: pa.Array) -> pa.Array:
    """pandas saves integers as floats in a column with missing values."""
    if not pa.types.is_floating(ids.type):
        return ids
    values = ids.to_numpy(zero_copy_only=False)
    if (np.spacing(np.abs(values)) > 1).any() or (values % 1 > 0).any():
        raise TreeLRError("Its IDs were saved as floats, which may have lost their last digits. Save them as text.")
    return pa.array(values, from_pandas=True).cast(pa.int64())


def _microseconds(column: pa.Array, name: str) -> pa.Array:
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        zone = getattr(column.type, "tz", None)
        return column.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return pa.array(_from_numbers(column.to_numpy(zero_copy_only=False), f"Column {name!r}"))
    raise TreeLRError(f"Column {name!r} holds {column.type}, but times are expected. Name the column of times.")


def _from_numbers(numbers: Array, where: str) -> Ints:
    """Seconds, milli-, micro- or nanoseconds since 1970: for any date after 1973 the size tells which."""
    size = np.abs(numbers.astype(np.float64))
    per_second = 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], size, side="right")
    out_of_range = numbers[~(size / per_second < _LAST_SECOND)]
    if len(out_of_range):
        raise TreeLRError(
            f"{where} holds {out_of_range[0]}, which is not a count of seconds (or milli-, micro- or nanoseconds) "
            "since 1970. Write dates as 2024-01-31 17:45:00."
        )
    return np.asarray(np.rint(numbers * (1e6 / per_second)), np.int64)


def time_microseconds(time: str | datetime) -> int:
    """A time that the user typed, in microseconds. With no time zone it counts as UTC, as in the logs."""
    if isinstance(time, str) and re.fullmatch(r"\d+(\.\d*)?", time):
        return int(_from_numbers(np.array([float(time)]), "--now")[0])
    parsed = pd.to_datetime(time, format="ISO8601", utc=True, errors="coerce")
    if pd.isna(parsed):
        raise TreeLRError(f"--now is {time!r}, which is not a time. Write it as 2024-01-31T17:45:00.")
    return int(parsed.as_unit("us").asm8.astype(np.int64))


def time_text(microseconds: int) -> str:
    return str(pd.Timestamp(microseconds, unit="us"))


def window_microseconds(window: str | timedelta) -> int:
    """A waiting window, such as `90s`, `10m`, `2h` or `1d`, in microseconds. A plain number is seconds."""
    duration = window if isinstance(window, timedelta) else timedelta(0)
    # pandas is handed only a number and a unit: it ignores commas, and would read "1,5h" as 15 hours.
    if match := re.fullmatch(r"(\d+\.?\d*) ?([a-z]*)", str(window).strip().lower()):
        number, unit = match.groups()
        with suppress(ValueError, OverflowError):
            duration = pd.Timedelta(number + _PANDAS_UNITS.get(unit, unit))
    if not _MICROSECOND <= duration <= _LONGEST_WINDOW:
        raise TreeLRError(f"The window is {str(window)!r}, but must be a length of time such as 90s, 10m, 2h or 1d.")
    return round(duration / _MICROSECOND)
