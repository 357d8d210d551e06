"""Checks of what a caller hands to an estimator."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from treelr_export.data.column_names import listed
from treelr_export.data.frames import is_sparse
from treelr_export.model.arrays import Floats
from treelr_export.training.features import as_frame
from treelr_export.training.problem import TrainingError

MAX_SPARSE_CELLS = 500_000_000


def checked_frame(estimator: Any, X: Any, *, reset: bool) -> Any:
    """X as a pandas frame of its own, after scikit-learn's checks of its shape."""
    if (frame := as_frame(X)) is not None:
        if not all(frame.shape):
            raise TrainingError(f"The table has shape {frame.shape}. Pass at least one row and one column.")
        validate_data(estimator, frame, reset=reset, skip_check_array=True)
        return frame.copy(deep=False)
    if is_sparse(X) and np.prod(X.shape, dtype=float) > MAX_SPARSE_CELLS:
        raise TrainingError(
            f"The sparse matrix of shape {X.shape} has more than {MAX_SPARSE_CELLS:,} cells. Pass labels as "
            "columns of text rather than one-hot."
        )
    if isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "US":
        X = np.array(X, object)  # NumPy would turn the numbers into text
    X = validate_data(estimator, X, reset=reset, dtype=None, accept_sparse=True, ensure_all_finite=False)
    return pd.DataFrame(X.toarray() if is_sparse(X) else X, copy=False)


def column_place(option: str, column: Any, names: list[str]) -> int:
    if isinstance(column, int | np.integer) and not isinstance(column, bool) and -len(names) <= column < len(names):
        return int(column) % len(names)
    if isinstance(column, str) and column in names:
        return names.index(column)
    raise TrainingError(f"{option} names the column {column!r}, but X has only {listed(names)}.")


def checked_weights(sample_weight: Any, n_rows: int) -> Floats:
    if sample_weight is None:
        return np.ones(n_rows)
    weights: Floats = check_array(sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight")
    if weights.shape != (n_rows,):
        raise TrainingError(f"sample_weight has shape {weights.shape}, but there are {n_rows:,} rows. Give one a row.")
    if weights.min() < 0 or not weights.any():
        raise TrainingError("Sample weights must not be negative, and not all zero. Fix sample_weight.")
    return weights
