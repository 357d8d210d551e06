"""Score a table on disk, of any size, in constant memory."""

import os
from collections.abc import Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from treelr_export._format import listing
from treelr_export.data.delimited import Block
from treelr_export.data.model_rows import stream_rows
from treelr_export.data.tables import Kind, Progress, open_table
from treelr_export.data.writer import writing_table
from treelr_export.errors import TreeLRError
from treelr_export.graph.metadata import ModelLike, columns_of, load_model
from treelr_export.model.columns import Rows
from treelr_export.predictor import Predictor

T = TypeVar("T")


@dataclass(frozen=True)
class Scored:
    output: str
    n_rows: int
    columns: tuple[str, ...]
    engine: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = "1 row" if self.n_rows == 1 else f"{self.n_rows:,} rows"
        return f"Scored {rows} into {self.output} (engine: {self.engine})\nColumns: {listing(self.columns, 12)}"


def score_file(
    model: ModelLike,
    rows: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    keep: Sequence[str] = (),
    header: bool | None = None,
    threads: int = 1,
    progress: Progress | None = None,
) -> Scored:
    """Write a row of scores for each row of a CSV or Parquet file, after the columns in `keep`."""
    proto = load_model(model)
    predictor = Predictor(proto, threads)
    table = open_table(rows, header=header, hints=[*predictor.signature.names, *keep])
    keep = list(dict.fromkeys(table.find(keep)))
    beside: list[tuple[str, Kind]] = [(name, "text") for name in keep]
    blocks = stream_rows(
        table, columns_of(proto), named=predictor.signature.named, beside=beside, ids=predictor.category_ids
    )
    inputs = [rows, model] if isinstance(model, str | os.PathLike) else [rows]
    n_rows = 0
    with writing_table(output, inputs=inputs) as write, closing(_read_ahead(blocks)) as ahead:
        for block_rows, kept in ahead:
            if not keep:
                _check_in_step(kept, n_rows, rows)
            columns = dict(zip(keep, kept.columns, strict=True)) | score_columns(predictor, block_rows, beside=keep)
            write(pa.RecordBatch.from_pydict(columns))
            n_rows += len(block_rows)
            if progress:
                progress(kept.done)
    return Scored(os.fspath(output), n_rows, tuple(columns), predictor.engine)


def score_columns(predictor: Predictor, rows: Rows, *, beside: Collection[str] = ()) -> dict[str, Any]:
    """Every output as flat Arrow columns. One whose name is taken by a column `beside` them gains `predicted_`."""
    outputs, classes = predictor.run(rows), predictor.signature.classes
    columns: dict[str, Any] = {}
    if classes is not None:
        columns |= {f"probability_{c}": scores for c, scores in zip(classes, outputs["probabilities"].T, strict=True)}
        columns["label"] = outputs["label"].astype(bool) if isinstance(classes[0], bool) else outputs["label"]
    for output, stem in (("prediction", "prediction"), ("margin", "margin"), ("leaves", "leaf")):
        matrix = outputs.get(output, np.empty((0, 0)))
        columns |= {stem if matrix.shape[1] == 1 else f"{stem}_{i}": values for i, values in enumerate(matrix.T)}
    taken, named = {name.casefold() for name in beside}, {}
    for name, values in columns.items():
        while name.casefold() in taken:
            name = f"predicted_{name}"
        named[name] = pa.array(np.ascontiguousarray(values), pa.string() if values.dtype == object else None)
    return named


def _check_in_step(block: Block, n_rows_above: int, path: str | os.PathLike[str]) -> None:
    """With no ID beside them, scores are matched to rows by position, which a skipped row would shift."""
    if len(block.rows) and block.rows[-1] != n_rows_above + len(block.rows):
        place = np.argmax(block.rows != np.arange(len(block.rows)) + n_rows_above + 1)
        raise TreeLRError(
            f"{path}: Row {n_rows_above + place + 1} is empty, so it could be a gap or a row of missing values. "
            "Delete it, write NA in one of its cells to have it scored, or pass --keep with an ID column to skip it."
        )


def _read_ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """Fetch each item on another thread while the caller works on the one before."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item
