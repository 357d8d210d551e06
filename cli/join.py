"""`treelr-export join`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from treelr_export.data.table_source import STANDARD_INPUT, TableSource
from treelr_export.errors import TreeLRError

from .render import Json, progress, show
from .table_options import Encoding


def join(
    tables: Annotated[list[str], Parameter(name="IMPRESSIONS CLICKS")],
    /,
    *,
    output: Annotated[Path, Parameter(name=["--output", "-o"])],
    window: str,
    clicks: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    id: tuple[str, ...] = ("request_id",),
    time: str = "time",
    click_id: tuple[str, ...] | None = None,
    click_time: str | None = None,
    label: str = "click",
    now: str | None = None,
    held: Path | None = None,
    resume: Path | None = None,
    encoding: Encoding = None,
    json: Json = False,
) -> None:
    """Label impressions from a log of clicks, ready for `update`.

    Parameters
    ----------
    tables
        The impressions, with a request ID, a time and the model's columns; then the clicks, with a request ID and a
        time. Each is CSV, Parquet or JSON Lines: a file, a quoted glob or a folder, or - for standard input.
    output
        The labelled impressions, in time order: .csv, .tsv or .parquet.
    window
        How long after an impression a click counts, such as 90s, 10m, 2h or 1d.
    clicks
        The clicks, where either log is several files. Every other table then holds impressions.
    id
        The column of request IDs, or several that make up the ID, as in `a,b`.
    time
        The column of times: dates, or seconds, milli-, micro- or nanoseconds since 1970.
    click_id
        The ID column of the clicks, if it has another name.
    click_time
        The time column of the clicks, if it has another name.
    label
        The name of the new column of 1 and 0.
    now
        The time up to which the clicks are complete. By default, that of the last click.
    held
        Write the impressions whose window is still open to this file.
    resume
        Also label the impressions in this file, which an earlier join wrote with --held.
    """
    if not clicks:
        if len(tables) != 2:
            raise TreeLRError(
                "Give the impressions and then the clicks. Where either is several files, put --clicks between them: "
                "treelr-export join shown-1.csv shown-2.csv --clicks clicks-1.csv clicks-2.csv ..."
            )
        tables, clicks = tables[:1], tables[1:]
    if STANDARD_INPUT in tables and STANDARD_INPUT in clicks:
        raise TreeLRError("Standard input can be read only once. Name a file for the impressions or for the clicks.")
    from treelr_export.training.online import join as joining

    with progress("Reading") as report:
        result = joining.join(
            TableSource.of(tables, encoding),
            TableSource.of(clicks, encoding),
            output,
            window=window,
            id_columns=id,
            time=time,
            click_id_columns=click_id,
            click_time=click_time,
            label=label,
            now=now,
            held=held,
            resume=resume,  # always UTF-8, as `join` wrote it
            progress=report,
        )
    show(result, json)
