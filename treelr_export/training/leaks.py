"""Find target leakage: a column that alone predicts the target, such as a click's time in a log of impressions."""

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from treelr_export.model.arrays import Array, Ints
from treelr_export.training.problem import ranks
from treelr_export.training.target import TargetColumn

SAMPLE_ROWS = 10_000
MIN_ROWS = 40  # with fewer, a column can match by chance
MIN_CLASS_ROWS = 6
LEAK_SCORE = 0.995


def find_leaks(frame: pd.DataFrame, target_column: TargetColumn) -> list[str]:
    """The columns that, each alone, let a tree fitted on half of the rows predict nearly all of the other half."""
    rows = _sample(target_column)
    y, is_class = target_column.y[rows], target_column.task != "regression"
    if len(rows) < MIN_ROWS or np.ptp(y) == 0:
        return []
    y = y if is_class else pd.Series(y).rank().to_numpy()  # so that outliers do not count
    is_test = ranks(y, 0) % 2 == 1
    return [name for name in frame if _score_alone(frame[name].iloc[rows], y, is_test, is_class) >= LEAK_SCORE]


def _sample(target_column: TargetColumn) -> Ints:
    """A sample that is balanced between the classes, as far as the rare ones allow."""
    shuffled = np.random.default_rng(0).permutation(len(target_column.y))
    if target_column.classes is None:
        return shuffled[:SAMPLE_ROWS]
    y, rows_per_class = target_column.y[shuffled], SAMPLE_ROWS // len(target_column.classes)
    rank_in_class = pd.Series(y).groupby(y).cumcount().to_numpy()
    return np.asarray(shuffled[(rank_in_class < rows_per_class) & (np.bincount(y)[y] >= MIN_CLASS_ROWS)])


def _score_alone(column: pd.Series, y: Array, is_test: Array, is_class: bool) -> float:
    """The mean recall of the classes; for regression, the fraction of the absolute error that the column removes."""
    if column.dtype.kind in "fiub":
        x = pd.Series(column.to_numpy(np.float64, na_value=np.nan)).rank().fillna(-len(y)).to_numpy()
    else:
        codes = pd.factorize(column)[0] + 1
        counts = np.bincount(codes[~is_test], minlength=codes.max() + 1)
        is_rare = (counts[codes] < 2) & (codes > 0)
        codes = np.where(is_rare, len(counts), codes)  # pooled, as in training
        sums = np.bincount(codes[~is_test], y[~is_test], minlength=len(counts) + 1)
        totals = np.bincount(codes[~is_test], minlength=len(counts) + 1)
        x = (sums / np.maximum(totals, 1))[codes]
    if not is_class:
        predictions = DecisionTreeRegressor().fit(x[~is_test, None], y[~is_test]).predict(x[is_test, None])
        return float(1 - np.abs(predictions - y[is_test]).mean() / np.abs(y - np.median(y)).mean())
    tree = DecisionTreeClassifier(class_weight="balanced", max_leaf_nodes=4 * len(np.unique(y)) + 8)
    is_correct = tree.fit(x[~is_test, None], y[~is_test]).predict(x[is_test, None]) == y[is_test]
    return float(pd.Series(is_correct).groupby(y[is_test]).mean().mean())
