"""Score a table on disk, of any size, in constant memory."""

import os
from collections.abc import Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from treelr_export._format import counted, listing
from treelr_export.data.delimited import RowBlock
from treelr_export.data.model_rows import stream_rows
from treelr_export.data.tables import FractionCallback, ReadAs, open_table
from treelr_export.data.writer import writing_table
from treelr_export.errors import TreeLRError, names_arguments
from treelr_export.graph.metadata import ModelLike, columns_of, load_model
from treelr_export.graph.outputs import specs_of
from treelr_export.predictor import Predictor

T = TypeVar("T")


@dataclass(frozen=True)
class ScoredFile:
    """The result of `score_file`, which has an example. It prints as a report, and `to_dict()` gives it for JSON.

    Attributes
    ----------
    output : str
        The path that was written.
    n_rows : int
        How many rows were scored.
    columns : tuple of str
        The output's columns: the kept ones, then the scores.
    engine : {"kernel", "onnxruntime"}
        As `Predictor.engine`.
    """

    output: str
    n_rows: int
    columns: tuple[str, ...]
    engine: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = counted(self.n_rows, "row")
        return f"Scored {rows} into {self.output} (engine: {self.engine})\nColumns: {listing(self.columns, 12)}"


@names_arguments()
def score_file(
    model: ModelLike,
    rows: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    keep: Sequence[str] = (),
    header: bool | None = None,
    threads: int = 1,
    progress: FractionCallback | None = None,
) -> ScoredFile:
    """Write a row of scores for each row of a CSV or Parquet file, in constant memory.

    Parameters
    ----------
    model : str, path, bytes or onnx.ModelProto
        The exported file.
    rows : str or path
        The table to score. Its columns are matched by name, and others are ignored.
    output : str or path
        A .csv or .tsv file, either with .gz, or a .parquet file. It appears only when it is complete.
    keep : sequence of str, default=()
        Columns to copy before the scores exactly as typed, such as IDs.
    header : bool, optional
        Whether the first row of `rows` holds column names. By default, it is detected.
    threads : int, default=1
        Threads that score. One more reads the file.
    progress : callable, optional
        Called after each block with the fraction of the file that is done.

    Returns
    -------
    ScoredFile
        The number of rows, and the columns that were written.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import pandas as pd
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> from treelr_export import to_onnx
    >>> from treelr_export.batch import score_file
    >>> onnx = to_onnx(DecisionTreeRegressor().fit(pd.DataFrame({"age": [20, 60]}), [2.5, 4.5]))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rows, scores = pathlib.Path(folder, "rows.csv"), pathlib.Path(folder, "scores.csv")
    ...     pd.DataFrame({"id": ["007", "008"], "age": [55, 31]}).to_csv(rows, index=False)
    ...     result = score_file(onnx, rows, scores, keep=["id"])
    ...     print(scores.read_text())
    id,prediction
    007,4.5
    008,2.5
    >>> result.n_rows
    2
    """
    proto = load_model(model)
    predictor = Predictor(proto, threads)
    table = open_table(rows, header=header, hints=[*predictor.signature.names, *keep])
    keep = list(dict.fromkeys(table.find(keep)))
    beside: list[tuple[str, ReadAs]] = [(name, "text") for name in keep]
    blocks = stream_rows(
        table, columns_of(proto), named=predictor.signature.named, beside=beside, ids=predictor._category_ids
    )
    inputs = [rows, model] if isinstance(model, str | os.PathLike) else [rows]
    n_rows = 0
    with writing_table(output, inputs=inputs) as write, closing(_read_ahead(blocks)) as ahead:
        for block_rows, kept in ahead:
            if not keep:
                _check_no_row_skipped(kept, n_rows, rows)
            columns = dict(zip(keep, kept.columns, strict=True)) | score_columns(predictor, block_rows, beside=keep)
            write(pa.RecordBatch.from_pydict(columns))
            n_rows += len(block_rows)
            if progress:
                progress(kept.done)
    return ScoredFile(os.fspath(output), n_rows, tuple(columns), predictor.engine)


def score_columns(predictor: Predictor, X: object, *, beside: Collection[str] = ()) -> dict[str, pa.Array]:
    """Every output as flat Arrow columns. A name that is also in `beside` gains the prefix `predicted_`."""
    outputs, signature = predictor.run(X), predictor.signature
    taken = {name.casefold() for name in beside}
    columns = {}
    for spec in sorted(specs_of(signature), key=lambda spec: spec.columns_last):
        for name, values in spec.columns(signature, outputs[spec.name]).items():
            while name.casefold() in taken:
                name = f"predicted_{name}"
            columns[name] = pa.array(np.ascontiguousarray(values), pa.string() if values.dtype == object else None)
    return columns


def _check_no_row_skipped(block: RowBlock, n_rows_above: int, path: str | os.PathLike[str]) -> None:
    """With no ID beside them, scores are matched to rows by position, which a skipped row would shift."""
    if len(block.rows) and block.rows[-1] != n_rows_above + len(block.rows):
        index = np.argmax(block.rows != np.arange(len(block.rows)) + n_rows_above + 1)
        raise TreeLRError(
            f"{path}: Row {n_rows_above + index + 1} is empty, so it could be a spacer or a row of missing values. "
            "Delete it, write NA in one of its cells to have it scored, or pass --keep with an ID column to skip it."
        )


def _read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Fetch each item on another thread while the caller works on the one before."""
    with ThreadPoolExecutor(1) as reader:
        pending = reader.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = reader.submit(next, items, None)
            yield item
