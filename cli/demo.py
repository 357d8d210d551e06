"""`treelr-export demo`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from treelr_export.errors import TreeLRError

from .render import Json, progress, show


def demo(
    *,
    output: Annotated[Path, Parameter(name=["--output", "-o"])] = Path("treelr-demo"),
    rows: int = 40_000,
    json: Json = False,
) -> None:
    """Make a synthetic click log, train on it, export, verify and benchmark.

    Parameters
    ----------
    output
        The folder for the log, the pickle and the ONNX file.
    rows
        How many impressions the log has.
    """
    if not 300 <= rows <= 10_000_000:
        raise TreeLRError(f"--rows is {rows:,}, but must be from 300 to 10,000,000.")
    with progress("Loading") as update:
        from treelr_export.training.demo import run_demo

        result = run_demo(output, n_rows=rows, progress=update)
    show(result, json)
