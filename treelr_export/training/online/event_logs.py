"""A log of impressions or clicks: each row's request ID as typed, and its time in microseconds since 1970."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from treelr_export.data.tables import Kind, TableFile, open_table, reading
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Ints

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_SECONDS |= {"d": 86400, "day": 86400}
_LONGEST_WINDOW = timedelta(days=3650)
_LAST_SECOND = 7_258_118_400  # the year 2200; a number such as 20240131120000 is then no count of milliseconds


@dataclass(frozen=True)
class EventLog:
    table: TableFile
    ids: tuple[str, ...]  # in the file's spelling
    time: str

    def events(
        self, carried: Sequence[str] = (), *, typed: bool = False, first_place: int = 0, dated_only: bool = False
    ) -> Iterator[Any]:
        """At least one Arrow batch of `place`, `id`, `time_us`, and the `carried` columns as `c0`, `c1`, ...

        Carried cells stay as typed, unless `typed` is set or they would mean other numbers in a file with commas
        between its cells. A row with no time is refused, or with `dated_only` left out.
        """
        decimals = self.table.dialect.decimals if self.table.dialect else None
        typed |= decimals is not None and (decimals.mark == "," or decimals.doubt_points)
        kinds: dict[str, Kind] = dict.fromkeys(self.ids, "text")
        kinds[self.time] = "times"
        others = [name for name in self.table.find(carried) if name not in kinds]
        kinds.update(dict.fromkeys(others, "any" if typed else "text"))
        for block in self.table.blocks(list(kinds.items())):
            columns = dict(zip(kinds, block.columns, strict=True))
            dated = pc.invert(pc.is_null(columns[self.time], nan_is_null=True))
            with reading(self.table.path):
                if not dated_only and (place := pc.index(dated, False).as_py()) >= 0:
                    raise TreeLRError(
                        f"Column {self.time!r} is empty in row {block.rows[place]}. Give every row a time."
                    )
                columns = {name: column.filter(dated) for name, column in columns.items()}
                batch = {
                    "place": pa.array(np.asarray(block.rows, np.int64) + first_place).filter(dated),
                    "id": _key([columns[name] for name in self.ids]),
                    "time_us": _microseconds(columns[self.time], self.time),
                }
            yield pa.record_batch(batch | {f"c{i}": columns[name] for i, name in enumerate(self.table.find(carried))})


def open_log(path: str | os.PathLike[str], ids: Sequence[str], time: str) -> EventLog:
    table = open_table(path, hints=[*ids, time])
    try:
        *found, found_time = table.find([*ids, time])
    except TreeLRError as error:
        raise TreeLRError(f"{error} Name the columns with --id and --time, or --click-id and --click-time.") from error
    if found_time in found:
        raise TreeLRError(f"Column {time!r} cannot be both the ID and the time. Check --id and --time.")
    return EventLog(table, tuple(found), found_time)


def _key(columns: list[Any]) -> Any:
    """The ID columns as one text; null if any is empty."""
    texts = [pc.utf8_trim_whitespace(_whole(column).cast(pa.string())) for column in columns]
    return pc.binary_join_element_wise(*(pc.if_else(pc.equal(text, ""), None, text) for text in texts), "\x1f")


def _whole(ids: Any) -> Any:
    """pandas saves integers as floats in a column with gaps."""
    if not pa.types.is_floating(ids.type):
        return ids
    values = ids.to_numpy(zero_copy_only=False)
    if (np.spacing(np.abs(values)) > 1).any() or (values % 1 > 0).any():
        raise TreeLRError("Its IDs were saved as floats, which may have lost their last digits. Save them as text.")
    return pa.array(values, from_pandas=True).cast(pa.int64())


def _microseconds(column: Any, name: str) -> Any:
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
    if len(wrong := numbers[~(size / per_second < _LAST_SECOND)]):
        raise TreeLRError(
            f"{where} holds {wrong[0]}, which is not a count of seconds (or milli-, micro- or nanoseconds) since 1970. "
            "Write dates as 2024-01-31 17:45:00."
        )
    return np.asarray(np.rint(numbers * (1e6 / per_second)), np.int64)


def moment(time: str | datetime) -> int:
    """A time that the user typed, in microseconds. One with no zone is taken as it stands, like those in the logs."""
    if isinstance(time, str) and re.fullmatch(r"\d+(\.\d*)?", time):
        return int(_from_numbers(np.array([float(time)]), "--now")[0])
    parsed = pd.to_datetime(time, format="ISO8601", utc=True, errors="coerce")
    if pd.isna(parsed):
        raise TreeLRError(f"--now is {time!r}, which is not a time. Write it as 2024-01-31T17:45:00.")
    return int(parsed.as_unit("us").asm8.astype(np.int64))


def time_text(microseconds: int) -> str:
    return str(pd.Timestamp(microseconds, unit="us"))


def span(window: str | timedelta) -> int:
    """A waiting window, such as `90s`, `10m`, `2h` or `1d`, in microseconds. A plain number is seconds."""
    seconds = window.total_seconds() if isinstance(window, timedelta) else 0.0
    if match := re.fullmatch(r"(\d+\.?\d*) ?([a-z]*)", str(window).strip().lower()):
        unit = match[2] or "s"
        seconds = float(match[1]) * _SECONDS.get(unit, _SECONDS.get(unit.removesuffix("s"), 0))
    if not 0 < seconds <= _LONGEST_WINDOW.total_seconds():
        raise TreeLRError(f"The window is {str(window)!r}, but must be a length of time such as 90s, 10m, 2h or 1d.")
    return round(seconds * 1e6)
