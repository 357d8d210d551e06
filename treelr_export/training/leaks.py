"""Find a column that gives the target away, such as the time of a click in a log of impressions."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from treelr_export.model.arrays import Array, Ints
from treelr_export.training.problem import ranks
from treelr_export.training.target import Outcome

SAMPLE_ROWS = 10_000
MIN_ROWS = 40  # with fewer, a column can match by chance
MIN_CLASS_ROWS = 6
NEARLY_ALL = 0.995


def find_leaks(frame: Any, outcome: Outcome) -> list[str]:
    """The columns that, each alone, predict nearly every row of one half from the other half."""
    rows = _sample(outcome)
    y, is_class = outcome.y[rows], outcome.task != "regression"
    if len(rows) < MIN_ROWS or np.ptp(y) == 0:
        return []
    y = y if is_class else pd.Series(y).rank().to_numpy()  # so that outliers do not count
    second = ranks(y, 0) % 2 == 1
    return [name for name in frame if _share_told(frame[name].iloc[rows], y, second, is_class) >= NEARLY_ALL]


def _sample(outcome: Outcome) -> Ints:
    """As many rows of a rare class as of a common one, where it has them."""
    shuffled = np.random.default_rng(0).permutation(len(outcome.y))
    if outcome.classes is None:
        return shuffled[:SAMPLE_ROWS]
    y, most = outcome.y[shuffled], SAMPLE_ROWS // len(outcome.classes)
    seen = pd.Series(y).groupby(y).cumcount().to_numpy()
    return np.asarray(shuffled[(seen < most) & (np.bincount(y)[y] >= MIN_CLASS_ROWS)])


def _share_told(cells: Any, y: Array, second: Array, is_class: bool) -> float:
    """The mean recall of the classes; for values, the share of the absolute error that the column removes."""
    if cells.dtype.kind in "fiub":
        x = cells.astype(np.float64).rank().fillna(-len(y)).to_numpy()
    else:
        codes = pd.factorize(cells)[0] + 1
        counts = np.bincount(codes[~second], minlength=codes.max() + 1)
        codes = np.where(
            (counts[codes] < 2) & (codes > 0), len(counts), codes
        )  # rare labels are pooled, as in training
        sums, totals = (np.bincount(codes[~second], w, len(counts) + 1) for w in (y[~second], None))
        x = (sums / np.maximum(totals, 1))[codes]
    if not is_class:
        told = DecisionTreeRegressor().fit(x[~second, None], y[~second]).predict(x[second, None])
        return float(1 - np.abs(told - y[second]).mean() / np.abs(y - np.median(y)).mean())
    tree = DecisionTreeClassifier(class_weight="balanced", max_leaf_nodes=4 * len(np.unique(y)) + 8)
    right = tree.fit(x[~second, None], y[~second]).predict(x[second, None]) == y[second]
    return float(pd.Series(right).groupby(y[second]).mean().mean())
