"""`treelr-export bench`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from treelr_export.errors import TreeLRError

from .export import check_output
from .options import Data, Header, Layout, Missing, Trust
from .render import Json, note, progress, show


def bench(
    file: Path,
    /,
    *,
    data: Data = None,
    batch: str = "1,16,128,1024",
    threads: int = 1,
    seconds: float = 0.25,
    plot: Path | None = None,
    model: Annotated[list[Path] | None, Parameter(consume_multiple=True)] = None,
    layout: Layout = None,
    missing: Missing = None,
    trust: Trust = False,
    header: Header = None,
    json: Json = False,
) -> None:
    """Time an exported file on stock onnxruntime and on the kernel.

    Parameters
    ----------
    file
        The exported file.
    batch
        Batch sizes, with commas between them.
    threads
        Threads for each call.
    seconds
        How long to time each engine at each batch size.
    plot
        Also draw the timings, as .png, .svg or .pdf.
    model
        Also time the Python model in these files.
    """
    try:
        batches = [int(size) for size in batch.split(",")]
    except ValueError:
        raise TreeLRError(f"--batch is {batch!r}, but it must be whole numbers, as in 1,16,128,1024.") from None

    with progress("Loading") as update:
        from treelr_export.predictor.benchmark import benchmark
        from treelr_export.predictor.benchmark_plot import check_plot, save_plot

        if plot:
            check_plot(plot)
            check_output(plot, [file, data, *(model or ())])
        result = benchmark(
            file,
            data,
            batches=batches,
            threads=threads,
            model=model,
            seconds=seconds,
            layout=layout,
            missing=missing,
            trust=trust,
            header=header,
            progress=update,
        )
    show(result, json)
    if plot:
        save_plot(result, plot)
        note(f"Wrote {plot}")
