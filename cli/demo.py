"""`treelr-export demo`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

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
    with progress("Loading") as update:
        from treelr_export.training.demo import run_demo

        result = run_demo(output, n_rows=rows, progress=update)
    show(result, json)
