"""`treelr-export join`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from .render import Json, progress, show


def join(
    impressions: Path,
    clicks: Path,
    /,
    *,
    output: Annotated[Path, Parameter(name=["--output", "-o"])],
    window: str,
    id: tuple[str, ...] = ("request_id",),
    time: str = "time",
    click_id: tuple[str, ...] | None = None,
    click_time: str | None = None,
    label: str = "click",
    now: str | None = None,
    held: Path | None = None,
    resume: Path | None = None,
    json: Json = False,
) -> None:
    """Label impressions from a log of clicks, ready for `update`.

    Parameters
    ----------
    impressions
        A table with a request ID, a time and the model's columns.
    clicks
        A table with a request ID and a time.
    output
        The labelled impressions, in time order: .csv, .tsv or .parquet.
    window
        How long after an impression a click counts, such as 90s, 10m, 2h or 1d.
    id
        The column of request IDs. Repeat it if several columns make up the ID.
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
    from treelr_export.training.online import join as joining

    with progress("Reading") as report:
        result = joining.join(
            impressions,
            clicks,
            output,
            window=window,
            id_columns=id,
            time=time,
            click_id_columns=click_id,
            click_time=click_time,
            label=label,
            now=now,
            held=held,
            resume=resume,
            progress=report,
        )
    show(result, json)
