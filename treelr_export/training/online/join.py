"""Label impressions from clicks by request ID, within a waiting window (He et al. 2014, section 4).

DuckDB does the join and the sort, on disk where they outgrow memory. It sees only IDs, times and row positions, in
columns with names of ours, so no path, column name or cell of the user's is ever part of a query.
"""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from itertools import chain
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from treelr_export.data.column_names import loosely
from treelr_export.data.table_source import TableLike
from treelr_export.data.writer import escape_notice, writing_table
from treelr_export.errors import TreeLRError, names_arguments
from treelr_export.training.online.carried import CarriedColumns, reordered
from treelr_export.training.online.event_logs import (
    EventLog,
    open_log,
    time_microseconds,
    time_text,
    window_microseconds,
)

FIRST_CLICK = "first_click_time"  # the column in which a held impression carries its click to the next join
HELD_TIME = "held_impression_time"  # and its time, if that is text: a few rows may not tell the day from the month
_BATCH_ROWS = 1 << 16

_REQUESTS = """
CREATE TABLE requests AS
SELECT id, time_us, min(position) AS position FROM impressions
JOIN (SELECT id, min(time_us) AS time_us FROM impressions GROUP BY id) USING (id, time_us) GROUP BY id, time_us
"""
_FIRST_CLICKS = """
CREATE TABLE first_clicks AS
SELECT c.id, min(c.time_us) AS earliest, min(c.time_us) FILTER (c.time_us >= i.time_us) AS first_after
FROM clicks c LEFT JOIN requests i USING (id) WHERE c.id IS NOT NULL GROUP BY c.id
"""
_OUTCOMES = """
CREATE TABLE outcomes AS
SELECT i.position, i.time_us, i.time_us + $window > $now AS held, c.id IS NOT NULL AS has_click,
       coalesce(c.first_after <= i.time_us + $window, false) AS clicked, c.first_after, c.earliest
FROM requests i LEFT JOIN first_clicks c USING (id)
"""
_IN_ORDER = """
SELECT position, clicked::TINYINT AS label, make_timestamp(coalesce(first_after, earliest)) AS first_click,
       make_timestamp(time_us) AS time
FROM outcomes ORDER BY time_us, position
"""
_COUNTS = """
SELECT
    (SELECT count(*) FROM impressions) AS n_impressions,
    count(*) FILTER (NOT held) AS n_labelled,
    count(*) FILTER (held) AS n_held,
    (SELECT count(id) FROM impressions) - count(*) AS n_duplicate_impressions,
    (SELECT count(*) - count(id) FROM impressions) AS n_impressions_without_id,
    (SELECT count(*) FROM clicks) AS n_clicks,
    count(*) FILTER (clicked AND NOT held) AS n_joined_clicks,
    count(*) FILTER (has_click AND held) AS n_held_clicks,
    count(*) FILTER (NOT held AND NOT clicked AND first_after IS NOT NULL) AS n_late_clicks,
    count(*) FILTER (NOT held AND has_click AND first_after IS NULL) AS n_early_clicks,
    (SELECT count(*) FROM first_clicks) - count(*) FILTER (has_click) + (SELECT count(*) - count(id) FROM clicks)
        AS n_unmatched_clicks,
    (SELECT count(id) FROM clicks) - (SELECT count(*) FROM first_clicks) AS n_duplicate_clicks
FROM outcomes
"""


@dataclass(frozen=True)
class Join:
    """Every impression and every click is in exactly one of the counts that follow its total."""

    output: str
    held_output: str | None
    window_seconds: float
    now: str  # windows that end after this time are still open
    n_impressions: int
    n_labelled: int
    n_held: int
    n_duplicate_impressions: int
    n_impressions_without_id: int
    n_clicks: int
    n_joined_clicks: int
    n_held_clicks: int
    n_late_clicks: int
    n_early_clicks: int
    n_unmatched_clicks: int
    n_duplicate_clicks: int
    n_escaped: int = 0  # cells of the labelled impressions that gained an apostrophe

    @property
    def click_coverage(self) -> float | None:
        """The fraction of clicks that became labels, leaving out repeats and those of held impressions."""
        n_eligible = self.n_clicks - self.n_held_clicks - self.n_duplicate_clicks
        return self.n_joined_clicks / n_eligible if n_eligible else None

    def to_dict(self) -> dict[str, object]:
        return asdict(self) | {"click_coverage": self.click_coverage}

    def __str__(self) -> str:
        coverage = "no click can be counted yet" if self.click_coverage is None else f"{self.click_coverage:.1%}"
        held_back = f"{self.n_held:,} whose window is still open at {self.now}"
        if self.n_held:
            held_back += (
                f"; in {self.held_output}" if self.held_output else "; --held FILE keeps them for the next join"
            )
        lines = {
            "Read": f"{self.n_impressions:,} impressions, {self.n_clicks:,} clicks",
            "Labelled": f"{self.n_labelled:,} impressions, {self.n_joined_clicks:,} of them clicked, in {self.output}",
            "Held back": held_back,
            "Click coverage": coverage,
            "Late clicks": f"{self.n_late_clicks:,} after the window of {timedelta(seconds=self.window_seconds)}",
            "Other clicks": f"{self.n_unmatched_clicks:,} with no impression, {self.n_early_clicks:,} dated before "
            f"theirs, {self.n_held_clicks:,} of held impressions",
            "Duplicates": f"{self.n_duplicate_impressions:,} impressions, {self.n_duplicate_clicks:,} clicks; "
            "the earliest counts",
        }
        if self.n_impressions_without_id:
            lines["Left out"] = f"{self.n_impressions_without_id:,} impressions with no ID"
        if self.n_escaped:
            lines["Changed"] = escape_notice(self.n_escaped)
        return "\n".join(f"{name:<15} {line}" for name, line in lines.items())


@names_arguments(id="id_columns", click_id="click_id_columns")
def join(
    impressions: TableLike,
    clicks: TableLike,
    output: str | os.PathLike[str],
    *,
    window: str | timedelta,
    id_columns: Sequence[str] = ("request_id",),
    time: str = "time",
    click_id_columns: Sequence[str] | None = None,
    click_time: str | None = None,
    label: str = "click",
    now: str | datetime | None = None,
    held: str | os.PathLike[str] | None = None,
    resume: TableLike | None = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Join:
    """Write the impressions whose window has closed, in time order, with a `label` of 1 or 0.

    `now` is the time up to which the clicks are complete. By default it is that of the last click, so a feed that
    has stalled holds impressions back. `held` is a file for those, and `resume` one that an earlier join wrote.
    """
    window_us = window_microseconds(window)
    now_us = None if now is None else time_microseconds(now)
    impression_log = open_log(impressions, id_columns, time)
    click_log = open_log(clicks, click_id_columns or id_columns, click_time or time)
    held_log = open_log(resume, id_columns, time) if resume else None
    if held_log and HELD_TIME in held_log.table.names:
        held_log = replace(held_log, time=HELD_TIME)
    logs = [impression_log, *([held_log] if held_log else [])]
    shown, clicked = (set(map(os.path.realpath, log.table.source.inputs)) for log in (impression_log, click_log))
    if shown != clicked and (shared := shown & clicked):
        raise TreeLRError(f"{min(shared)} is among both the impressions and the clicks. Narrow the glob or folder.")
    if len(impression_log.ids) != len(click_log.ids):
        raise TreeLRError("Impressions and clicks need as many ID columns. Give one --click-id for each --id.")
    reserved = loosely(label), loosely(FIRST_CLICK), loosely(HELD_TIME)
    if clashes := [name for name in impression_log.table.names if loosely(name) in reserved]:
        fix = "Choose another --label." if loosely(clashes[0]) == loosely(label) else "Pass it as --resume."
        raise TreeLRError(f"{impression_log.table.source} already has a column {clashes[0]!r}. {fix}")
    if held and os.path.realpath(held) == os.path.realpath(output):
        raise TreeLRError(f"{output} cannot hold both the labelled and the held impressions. Choose two names.")

    with ExitStack() as stack:
        inputs = [path for log in (*logs, click_log) for path in log.table.source.inputs]
        write_held = stack.enter_context(writing_table(held, inputs=inputs)) if held else None
        n_escaped: list[int] = []
        write = stack.enter_context(writing_table(output, inputs=inputs, on_escape=n_escaped.append))
        database, folder = stack.enter_context(_database())
        progress("Reading")
        _load(database, impression_log, click_log, held_log)
        progress("Joining")
        if now_us is None:
            now_us = _scalar(database, "SELECT max(time_us) FROM clicks")
        if now_us is None:
            raise TreeLRError(
                f"{click_log.table.source} holds no clicks, so the click feed may have stalled. If there truly were "
                "none, give the time up to which it is complete as --now."
            )
        database.execute(_REQUESTS).execute(_FIRST_CLICKS)
        database.execute(_OUTCOMES, {"window": window_us, "now": now_us})
        counts = database.sql(_COUNTS).to_arrow_table().to_pylist()[0]
        result = Join(str(output), str(held) if held else None, window_us / 1e6, time_text(now_us), **counts)
        _check(result, database)
        progress("Writing")
        carried = CarriedColumns(logs, typed=Path(output).suffix.lower() in (".parquet", ".pq"))
        n_written = 0
        for rows, outcomes in _in_time_order(database, carried, result.n_impressions, folder):
            n_labelled = min(max(result.n_labelled - n_written, 0), len(rows))  # the held ones are the latest
            n_written += len(rows)
            write(rows.append_column(label, outcomes["label"]).slice(0, n_labelled))
            if write_held:
                rows = rows.append_column(FIRST_CLICK, outcomes["first_click"])
                if rows[impression_log.time].type == pa.string():
                    rows = rows.append_column(HELD_TIME, outcomes["time"])
                write_held(rows.slice(n_labelled))
    return replace(result, n_escaped=sum(n_escaped))


@contextmanager
def _database() -> Iterator[tuple[duckdb.DuckDBPyConnection, Path]]:
    """A database, and its temporary folder."""
    settings: dict[str, Any] = {"memory_limit": "1GB", "threads": 2, "autoinstall_known_extensions": False}
    with tempfile.TemporaryDirectory(prefix="treelr-join-", ignore_cleanup_errors=True) as folder:
        try:
            with duckdb.connect(Path(folder, "join.duckdb"), config=settings) as database:
                yield database.execute("SET enable_progress_bar = false"), Path(folder)
        except (duckdb.Error, OSError) as error:
            raise TreeLRError(
                f"The join failed: {str(error).splitlines()[0]}. It needs room for both files in the temporary "
                "folder (TMPDIR), and for its output."
            ) from error


def _scalar(database: duckdb.DuckDBPyConnection, query: str) -> Any:
    return database.execute(query).fetchall()[0][0]


def _load(
    database: duckdb.DuckDBPyConnection, impression_log: EventLog, click_log: EventLog, held_log: EventLog | None
) -> None:
    """Make the views `impressions` and `clicks`. Held impressions take the first positions."""
    _store(database, "new_clicks", click_log.events())
    n_held = 0
    impressions, clicks = "FROM new_impressions", "FROM new_clicks"
    if held_log:
        _store(database, "held_impressions", held_log.events())
        n_held = _scalar(database, "SELECT count(*) FROM held_impressions")
        held_clicks = open_log(held_log.table.source, held_log.ids, FIRST_CLICK)
        _store(database, "held_clicks", held_clicks.events(skip_missing_times=True))
        impressions += " UNION ALL FROM held_impressions"
        clicks += " UNION ALL FROM held_clicks"
    _store(database, "new_impressions", impression_log.events(first_position=n_held))
    database.execute(f"CREATE VIEW impressions AS {impressions}").execute(f"CREATE VIEW clicks AS {clicks}")


def _store(database: duckdb.DuckDBPyConnection, table: str, batches: Iterator[pa.RecordBatch]) -> None:
    """Batches are pulled here and not by DuckDB, which would bury a reader's message in its own."""
    first = next(batches)
    database.from_arrow(pa.Table.from_batches([first.slice(0, 0)])).create(table)
    database.begin()
    for batch in chain([first], batches):
        database.from_arrow(pa.Table.from_batches([batch])).insert_into(table)
    database.commit()


def _check(result: Join, database: duckdb.DuckDBPyConnection) -> None:
    if not result.n_impressions:
        raise TreeLRError("The impressions file holds no rows. Check that it is the right file.")
    if result.n_unmatched_clicks and result.n_unmatched_clicks == result.n_clicks - result.n_duplicate_clicks:
        impression_id = _scalar(database, "SELECT min(id) FROM impressions")
        click_id = _scalar(database, "SELECT min(id) FROM clicks")
        raise TreeLRError(
            f"No click has the ID of an impression. An impression's looks like {impression_id!r}, and a click's "
            f"like {click_id!r}. Check --id and --click-id, and that both files cover the same time."
        )
    if result.n_early_clicks > max(result.n_joined_clicks, 3):
        raise TreeLRError(
            f"{result.n_early_clicks:,} clicks are dated before their impressions, and only {result.n_joined_clicks:,} "
            "fall in the window. Check that both files give times in the same zone, and are in the right order."
        )


def _in_time_order(
    database: duckdb.DuckDBPyConnection, carried: CarriedColumns, n_impressions: int, folder: Path
) -> Iterator[tuple[pa.Table, pa.Table]]:
    """At least one block of the impressions that count, each with its rows of `_IN_ORDER`."""
    with tempfile.TemporaryFile(dir=folder) as rank_file, tempfile.TemporaryFile(dir=folder) as spool:
        for start in range(0, n_impressions, _BATCH_ROWS):  # written out, so that a full disk is an ordinary error
            rank_file.write(np.full(min(_BATCH_ROWS, n_impressions - start), -1, np.int64).tobytes())
        rank_file.flush()
        ranks, n_ranked = np.memmap(rank_file, np.int64, "r+"), 0
        for batch in database.sql(_IN_ORDER).to_arrow_reader(_BATCH_ROWS):
            ranks[batch["position"].to_numpy()] = np.arange(n_ranked, n_ranked + len(batch))
            n_ranked += len(batch)
        reader = database.sql(_IN_ORDER).to_arrow_reader(_BATCH_ROWS)
        outcomes = reader.schema.empty_table()
        for rows in reordered(carried.tables(), ranks, spool):
            while len(outcomes) < len(rows):
                outcomes = pa.concat_tables([outcomes, pa.Table.from_batches([reader.read_next_batch()])])
            yield carried.as_stored(rows), outcomes.slice(0, len(rows))
            outcomes = outcomes.slice(len(rows))
