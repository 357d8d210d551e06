"""`treelr-export bench`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from treelr_export.data.table_source import TableSource
from treelr_export.errors import TreeLRError

from .options import Header, Layout, Missing, Trust
from .render import Json, note, progress, show
from .table_options import Encoding, FirstIndex


def bench(
    file: Path,
    /,
    *,
    data: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    batch: str = "1,16,128,1024",
    threads: int = 1,
    seconds: float = 0.25,
    plot: Path | None = None,
    model: Annotated[list[Path] | None, Parameter(consume_multiple=True)] = None,
    layout: Layout = None,
    missing: Missing = None,
    trust: Trust = False,
    header: Header = None,
    encoding: Encoding = None,
    first_index: FirstIndex = None,
    json: Json = False,
) -> None:
    """Time an exported file on stock onnxruntime and on the kernel.

    Parameters
    ----------
    file
        The exported file.
    data
        Your own rows: files, globs or folders, or - for standard input.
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

    source = TableSource.of(data, encoding, first_index) if data else None
    with progress("Loading") as update:
        from treelr_export.predictor.benchmark import benchmark
        from treelr_export.predictor.benchmark_plot import check_plot, save_plot

        if plot:
            check_plot(plot, [file, *(source.inputs if source else ()), *(model or ())])
        result = benchmark(
            file,
            _read(source, file, header) if source else None,
            batches=batches,
            threads=threads,
            model=model,
            seconds=seconds,
            layout=layout,
            missing=missing,
            trust=trust,
            progress=update,
        )
        if plot:
            save_plot(result, plot)
    show(result, json)
    if plot:
        note(f"Wrote {plot}")


def _read(source: TableSource, file: Path, header: bool | None) -> object:
    """The rows as the exported file reads them, which for LibSVM depends on its source model."""
    from treelr_export.data.model_rows import read_rows
    from treelr_export.graph.metadata import Signature, columns_of, load_model

    proto = load_model(file)
    signature = Signature.of(proto)
    absent = float("nan") if signature.source.get("absent") == "missing" else 0.0
    rows = read_rows(source, columns_of(proto), signature.named, header=header, absent=absent)
    if not len(rows):
        raise TreeLRError(f"{source} holds no rows. Give some rows, or leave out --data.")
    return rows
