"""From a caller's table or array to the columns and the matrix that training reads."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from treelr_export.data.frames import to_rows
from treelr_export.model.arrays import Array, Ints
from treelr_export.model.columns import UNSEEN, Column
from treelr_export.training.problem import TrainingError

MIN_LABEL_ROWS = 2  # rarer labels are pooled, and share their weight with labels never seen
MAX_LABELS = 100_000  # for a column; the rarest beyond it are pooled too
LARGEST_NUMBER = 1e37


def as_frame(X: Any) -> Any | None:
    """A pandas, polars or Arrow table as a pandas frame that keeps integers exact; None for anything else."""
    if isinstance(X, pd.DataFrame):
        return X
    if hasattr(X, "__arrow_c_stream__") and not hasattr(X, "dtype"):
        return pa.table(X).to_pandas(
            types_mapper=lambda kind: pd.ArrowDtype(kind) if pa.types.is_integer(kind) else None
        )
    return None


def holds_text(cells: Any) -> bool:
    """Whether a pandas column holds labels: categories, or strings that are not strays among fractions."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return True
    if cells.dtype.kind in "mM":
        raise TrainingError(
            f"Column {str(cells.name)!r} holds dates or times. Name it as time=, drop it, or turn it into numbers "
            "such as the hour and the weekday."
        )
    if cells.dtype.kind in "fiubc" or not any(isinstance(cell, str) for cell in cells):
        return False
    return cells.dtype != object or not any(isinstance(cell, float) and cell % 1 > 0 for cell in cells)


def learn_columns(
    frame: Any, names: Sequence[str], ids: Collection[int], rows: Ints
) -> tuple[tuple[Column, ...], Array]:
    """The columns, and the float32 matrix of these rows. Converts a column at a time, to hold little in memory."""
    matrix, columns = np.empty((len(rows), len(names)), np.float32, order="F"), []
    for place, name in enumerate(names):
        cells = frame.iloc[:, place]
        is_text = place in ids or holds_text(cells)
        read = to_rows(cells.to_frame(name), names=[name], text=[name] if is_text else [])
        if is_text:
            labels, matrix[:, place] = _learn_labels(read.text[rows, 0])
            columns.append(Column(name, labels))
            continue
        if len(wild := np.flatnonzero(np.abs(read.numbers[:, 0]) > LARGEST_NUMBER)):
            raise TrainingError(
                f"Column {name!r} holds {read.numbers[wild[0], 0]} in row {wild[0]}, but training takes no infinity "
                f"and no number beyond {LARGEST_NUMBER:g}. Cap the value, or leave it empty if it is missing."
            )
        matrix[:, place] = read.numbers[rows, 0]
        columns.append(Column(name))
    return tuple(columns), matrix


def _learn_labels(cells: Array) -> tuple[tuple[str, ...], Array]:
    """The labels that are common enough, and each cell's code."""
    found, labels = pd.factorize(cells)
    counts = np.where(labels == "", 0, np.bincount(found))
    common = np.argsort(-counts, kind="stable")[:MAX_LABELS]
    common = common[counts[common] >= MIN_LABEL_ROWS]
    codes = np.where(labels == "", np.nan, UNSEEN)
    codes[common] = np.arange(len(common))
    return tuple(labels[common].tolist()), codes[found]


def time_order(cells: Any, name: str) -> Ints:
    """The rows from earliest to latest, given a pandas column of numbers, timestamps or ISO 8601 text."""
    cells = cells.astype(object).infer_objects() if cells.dtype.kind == "O" else cells
    if cells.dtype.kind == "O":
        cells = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    if len(gaps := np.flatnonzero(cells.isna())):
        raise TrainingError(
            f"The time column {name!r} is empty or not a time in {len(gaps):,} rows, first in row {gaps[0]}. "
            "Give every row a number, a timestamp, or a date such as 2024-01-31."
        )
    if cells.min() == cells.max():
        raise TrainingError(f"The time column {name!r} has one value, so no rows are the latest. Leave it out.")
    return np.asarray(cells.argsort(kind="stable"), np.int64)
