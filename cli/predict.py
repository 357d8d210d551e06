"""The `predict` command."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from .options import Header
from .render import Json, progress, show


def predict(
    file: Path,
    rows: Path,
    /,
    *,
    output: Annotated[Path, Parameter(name=("--output", "-o"))],
    keep: Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)] = (),
    header: Header = None,
    threads: int = 1,
    json: Json = False,
) -> None:
    """Score a CSV or Parquet file of any size.

    Parameters
    ----------
    file
        The exported .onnx file.
    rows
        The rows to score. Columns are matched by name, and others are ignored.
    output
        Where to write the scores: a .csv, .tsv or .parquet file.
    keep
        Columns to copy beside the scores exactly as typed, such as IDs.
    threads
        Threads that score. One more reads the file.
    """
    from treelr_export.batch import score_file

    with progress(f"Scoring {rows.name}", total=1) as update:
        scored = score_file(
            file, rows, output, keep=keep, header=header, threads=threads, progress=lambda done: update(completed=done)
        )
    show(scored, json)
