"""Signs in XGBoost's trees that it was fitted on sparse rows, or with a `missing=` that its files do not keep.

To tell present from absent, XGBoost puts a threshold beyond all of a column's values: at `max + abs(max) + gap` with
missing values going right, or at `min - abs(min) - gap` with them going left. The trees are the same whether the
absent entries were unstored, NaN or -999, so the signs say only that the question matters.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from treelr_export.model.arrays import Array, Bools
from treelr_export.readers.ensembles.xgboost_dump import Dump

_GAPS = np.float32(1e-5), np.float32(1e-6)  # of the hist and approx methods, and of exact
_MOST_OF_COVER = 0.8
_SMALL = np.arange(128, dtype=np.float32)  # the integers beside which float32 can show a gap


@dataclass(frozen=True, eq=False)
class _Splits:
    """The numeric splits on one column."""

    threshold: Array  # float32
    missing_left: Bools

    @cached_property
    def past_an_integer(self) -> Bools:
        """The thresholds that lie beyond a greatest or least value that is an integer, and still show the gap."""
        outward = np.where(self.missing_left, -self.threshold, self.threshold)
        twice = 2 * np.round(outward / 2)
        shows_gap = np.any([outward == twice + gap for gap in _GAPS], axis=0) & (outward != twice) & (twice > 0)
        # Below a positive least value that value cancels, and the gap is left alone, rounded by the value's size.
        at_zero = np.any([np.isin(outward, (_SMALL + gap) - _SMALL) for gap in _GAPS], axis=0) & (outward > 0)
        return np.asarray(shows_gap | (at_zero & self.missing_left))

    @cached_property
    def inner(self) -> Array:
        return np.unique(self.threshold[~self.past_an_integer])

    def tell_present_from_absent(self) -> bool:
        if self.past_an_integer.any():  # unless the column just has values that fine
            outer = np.abs(self.threshold[self.past_an_integer])
            if outer.max() > 1 and outer.max() >= 2 * np.abs(self.inner).max(initial=0):
                return True
            if outer.min() < 1 and np.abs(self.inner).min(initial=1) > 1e-3:
                return True
        # With other values no gap shows. Look for a leap to twice the other thresholds, on a column that surely had
        # missing values: without any, each method sends them the same way at every split.
        if self.missing_left.all() or not self.missing_left.any():
            return False
        low, high = self.inner[:-1], self.inner[1:]
        could_show_gap = (high < 32) & (high % 0.5 == 0)
        leaps = (low > 0) & (high >= 2 * low) & (high > self.threshold[self.missing_left].max()) & ~could_show_gap
        return bool(np.any(leaps & (high > self.inner[-1] / 2)))

    def count_from(self, step: float) -> bool:
        """Whether the thresholds are those of a count, and include this step and the next."""
        return {step, step + 1} <= set(self.inner.tolist()) and bool(np.all(self.inner % 1 == step % 1))


def recorded_missing(model: Any) -> float:
    """Only a wrapper keeps `missing=`, and only in a pickle."""
    value = getattr(model, "missing", None)
    return np.nan if value is None else float(value)


def shows_signs(model: Any, saved: Dump) -> bool:
    if not np.isnan(recorded_missing(model)):
        return False
    # A wrapper keeps `missing=` unless it came from `load_model`, which fills in these two settings.
    keeps_missing = model is not saved.booster and (model.booster is None or model.base_score is None)
    if keeps_missing and saved.inputs.named:  # fitted on a data frame, which XGBoost never takes as sparse
        return False
    columns = list(_by_column(saved))
    if not any(splits.tell_present_from_absent() for splits in columns) and not _mostly_absent(saved):
        return False
    return not (keeps_missing and _zeros_were_values(columns))


def _zeros_were_values(columns: list[_Splits]) -> bool:
    """A threshold lies on a value that occurred, or with the exact method halfway to the one below."""
    if any(not len(splits.inner) for splits in columns):  # a one-hot column, whatever the others stored
        return False
    if any(splits.count_from(0) for splits in columns):
        return True
    # A lowest threshold of 0.5 or 1 has 0 below it, or else -1. One column may be signed, but hardly most.
    from_zero = [splits.inner[0] in (0.5, 1) and splits.count_from(float(splits.inner[0])) for splits in columns]
    return 2 * sum(from_zero) > len(columns)


def _mostly_absent(saved: Dump) -> bool:
    """True if default directions vary and default branches hold most of the cover, which suggests sparse rows."""
    covers, sides = [], set()
    for tree in saved.trees:
        splits = np.flatnonzero((tree["left_children"] >= 0) & (tree["split_type"] == 0))
        left, weight = tree["default_left"][splits] != 0, tree["sum_hessian"]
        child = np.where(left, tree["left_children"][splits], tree["right_children"][splits])
        covers.append([weight[child].sum(), weight[splits].sum()])
        sides.update(left.tolist())
    with_missing, total = np.sum(covers, axis=0) if covers else (0, 0)
    return len(sides) == 2 and bool(with_missing > _MOST_OF_COVER * total)


def _by_column(saved: Dump) -> Iterator[_Splits]:
    if not saved.trees:
        return
    left, kind, column, threshold, missing_left = (
        np.concatenate([tree[name] for tree in saved.trees])
        for name in ("left_children", "split_type", "split_indices", "split_conditions", "default_left")
    )
    nodes = np.flatnonzero((left >= 0) & (kind == 0) & np.isfinite(threshold))
    nodes = nodes[np.argsort(column[nodes])]
    for run in np.split(nodes, np.flatnonzero(np.diff(column[nodes])) + 1) if len(nodes) else []:
        yield _Splits(threshold[run], missing_left[run] != 0)
