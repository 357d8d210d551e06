"""Read the scores that the user's code produced, to check a model against them."""

import os
from pathlib import Path

import numpy as np

from treelr_export.data.column_names import numbered
from treelr_export.data.table_source import TableSource
from treelr_export.data.tables import TableFile, open_table, reading
from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array

_SCORE_PREFIXES = ("probability", "prediction")  # what the predict command writes beside labels and IDs


def read_scores(path: str | os.PathLike[str], *, n_rows: int | None = None, encoding: str | None = None) -> Array:
    """Floats, (n_rows, n_columns), from a table or a .npy file.

    `n_rows` is the number of rows that were scored. It tells a header of class numbers, such as `0,1`, from data.
    """
    path = Path(path)
    with reading(path), path.open("rb") as file:
        is_array = file.read(6) == b"\x93NUMPY"
    scores = _from_array(path) if is_array else _from_table(TableSource.of(path, encoding), n_rows)
    if not scores.size:
        raise TreeLRError(f"{path} holds no scores. Save one line for each row of the data.")
    if (missing := np.isnan(scores).any(axis=1)).any():
        raise TreeLRError(f"{path} has no score in row {missing.argmax() + 1}. Leave out rows that cannot be scored.")
    if n_rows is not None and len(scores) != n_rows:
        raise TreeLRError(
            f"{path} has {len(scores):,} rows of scores, but the data has {n_rows:,} rows. "
            "Save one line for each row of the data, in the same order."
        )
    return scores


def _from_array(path: Path) -> Array:
    try:
        scores = np.load(path, mmap_mode="r", allow_pickle=False)  # mapped, so a damaged shape allocates nothing
    except Exception as error:  # the header is Python syntax, and fails in as many ways
        raise TreeLRError(f"{path} is not a whole array of numbers ({error}). Save it again as floats.") from error
    if scores.dtype.kind not in "fiu" or scores.ndim not in (1, 2):
        raise TreeLRError(f"{path} holds {scores.dtype} of shape {scores.shape}. Save a 1-D or 2-D array of floats.")
    floats = np.array(scores, np.float32 if scores.dtype == np.float32 else np.float64)
    return floats[:, None] if floats.ndim == 1 else floats


def _from_table(path: TableSource, n_rows: int | None) -> Array:
    table = open_table(path, header=True)
    if table.dialect is None or any(not _is_number(name) for name in _score_names(table)):
        return _numbers(table)
    below = _numbers(table)
    if n_rows is None:
        is_header = tuple(_score_names(table)) == numbered(below.shape[1]) and bool(np.any(below % 1))
    else:
        is_header = len(below) == n_rows and all(name.lstrip("-").isdigit() for name in _score_names(table))
    return below if is_header else _numbers(open_table(path, header=False))


def _is_number(name: str) -> bool:
    try:
        float(name.replace(",", "."))
    except ValueError:
        return False
    return True


def _score_names(table: TableFile) -> list[str]:
    names = [name for name in table.names if name not in table.fillers]
    return [name for name in names if name.startswith(_SCORE_PREFIXES)] or names


def _numbers(table: TableFile) -> Array:
    names = _score_names(table)
    columns = [np.asarray(column) for column in table.read(names, numbers=names).columns]
    if not columns or any(column.dtype.kind not in "fiu" for column in columns):
        raise TreeLRError(f"{table.path} holds columns that are not numbers. Save only the scores.")
    scores = np.column_stack(columns)
    return scores if scores.dtype == np.float32 else scores.astype(np.float64)
