"""What was missing for an XGBoost model. It saves neither whether its rows were sparse, nor, in a file, `missing=`.

The trees show whether anything was missing in training. Where nothing was, every split has the same default
direction: right with the hist and approx methods, and left with exact. Where something was, splits learn their
direction, and some only tell present from absent, by a threshold beyond all of a column's values: at
`max + abs(max) + gap` with missing values going right, or at `min - abs(min) - gap` with them going left. The trees are
the same whether those entries were unstored, NaN or -999.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from treelr_export.model.arrays import Array, Bools
from treelr_export.readers.ensembles.xgboost_dump import Dump
from treelr_export.readers.facts import Answer, Fact, Finding, Question

_GAPS = np.float32(1e-5), np.float32(1e-6)  # of the hist and approx methods, and of exact
_SMALL = np.arange(128, dtype=np.float32)  # the integers beside which float32 can show a gap
_FRAME_TYPES = {"int", "float", "i", "c"}  # what XGBoost records for the columns of a data frame
# A few splits can share a direction by chance. Those that would send a zero the other way do so less often.
_MIN_SPLITS, _MIN_SPLITS_PARTING_ZERO = 12, 4
_MIN_ON_ZEROS = 4  # splits on flags and counts, whose thresholds show that zeros were stored
_FEW_VALUES = 4
_MIN_EACH_SIDE = 3


@dataclass(frozen=True, eq=False)
class _Splits:
    """The numeric splits on one column."""

    threshold: Array  # float32
    missing_left: Bools

    @cached_property
    def outward(self) -> Array:
        """The thresholds, signed so that missing values always go to the higher side."""
        return np.where(self.missing_left, -self.threshold, self.threshold)

    @cached_property
    def beyond_values(self) -> Bools:
        """The thresholds that show the gap, past a greatest or least value that is an integer or another threshold."""
        outward = self.outward
        twice = 2 * np.union1d(np.round(outward / 2), outward)
        twice = twice[twice > 0]
        shows_gap = np.isin(outward, [twice + gap for gap in _GAPS]) & ~np.isin(outward, twice)
        # A positive least value or a negative greatest one cancels, and leaves the gap, rounded by the value's size.
        at_zero = np.any([np.isin(outward, (_SMALL + gap) - _SMALL) for gap in _GAPS], axis=0) & (outward > 0)
        return np.asarray(shows_gap | at_zero)

    @cached_property
    def inner(self) -> Array:
        return np.unique(self.threshold[~self.beyond_values])

    def tell_present_from_absent(self) -> bool:
        outer = np.abs(self.threshold[self.beyond_values])
        if not len(outer):
            return False
        # Unless the column just has values that fine.
        above = outer.max() > 1 and outer.max() >= 2 * np.abs(self.inner).max(initial=0)
        return bool(above or (outer.min() < 1 and np.abs(self.inner).min(initial=1) > 1e-3))

    def count_from(self, step: float) -> bool:
        """Whether the thresholds are those of a count, and include this step and the next."""
        return {step, step + 1} <= set(self.inner.tolist()) and bool(np.all(self.inner % 1 == step % 1))

    def zero_goes_as_missing(self) -> bool:
        return bool(np.all((self.threshold > 0) == self.missing_left))

    def between_values(self) -> Bools:
        """The splits that cannot just tell present from absent, even by a threshold too large to show the gap."""
        outward = self.outward
        *lower, top = np.unique(outward)
        would_show_gap = top % 0.5 == 0 and 0 < top < 2 * len(_SMALL)
        may_be_beyond = top >= 0 and not would_show_gap and (not lower or top >= lower[-1] + abs(lower[-1]))
        return np.asarray((outward < top) | (not may_be_beyond))

    def rule_out_chance(self) -> bool:
        """Whether some of these splits would have turned, had the column's zeros been absent."""
        between = self.between_values()
        parting_zero = between & ((self.threshold > 0) != self.missing_left)
        # A few values on both sides of zero, as in a scaled table, skip the zero that should be among them.
        skips_zero = len(np.unique(self.threshold)) <= _FEW_VALUES and self.threshold.min() < 0
        is_enough = between.sum() >= _MIN_SPLITS and parting_zero.sum() >= _MIN_SPLITS_PARTING_ZERO
        return bool(is_enough and not skips_zero)

    def are_of_signed_fractions(self) -> bool:
        """Whether several thresholds lie on each side of zero, in no steps. Such a column seldom holds a zero."""
        fractions = self.inner[self.inner % 0.25 != 0]
        return bool(min((fractions < 0).sum(), (fractions > 0).sum()) >= _MIN_EACH_SIDE)

    def are_of_scaled_flag(self) -> bool:
        """Whether they repeat one fraction, which may lie beyond the column's one value without showing the gap."""
        is_repeated = len(self.threshold) >= _MIN_ON_ZEROS and len(np.unique(self.threshold)) == 1
        return bool(is_repeated and self.threshold[0] % 0.5 != 0 and not self.zero_goes_as_missing())

    def steps_from_zero(self) -> bool:
        """Whether the thresholds are those of a flag or a count that holds zeros."""
        offset = 0.5 if self.missing_left[0] else 0.0  # midpoints, with the exact method
        return bool(np.all(self.threshold % 1 == offset) and np.isin([-offset, 1 - offset], self.threshold).any())


def recorded_missing(model: Any) -> float:
    """Only a wrapper keeps `missing=`, and only in a pickle."""
    value = getattr(model, "missing", None)
    return np.nan if value is None else float(value)


def missing_finding(model: Any, saved: Dump, *, stated: float | None, sparse: bool | None) -> Finding:
    """`sparse` says whether the trees' rows are sparse, where a step or the user's rows show that."""
    if stated is not None:
        return Fact("missing", "NaN" if np.isnan(stated) else f"NaN and {stated:.9g}", "stated")
    if sparse:
        return Fact("missing", "sparse rows, whose absent entries are missing", "recorded")
    if not np.isnan(recorded_missing(model)):
        return Fact("missing", f"missing={recorded_missing(model):.9g}", "recorded")
    # A wrapper keeps `missing=` unless it came from `load_model`, which fills in these two settings.
    keeps_missing = model is not saved.booster and (model.booster is None or model.base_score is None)
    types = set(saved.booster.feature_types or ())
    on_frame = saved.inputs.named and bool(types) and types <= _FRAME_TYPES
    if keeps_missing and on_frame and model.get_params().get("feature_types") is None:
        return Fact("missing", "NaN, as it was fitted on a data frame", "recorded")

    columns = list(_by_column(saved))
    if not columns:
        return Fact("missing", "no split reads a number", "irrelevant")
    has_zeros = _zeros_were_values(columns, saved)
    learned_direction = _records_exact(saved) and not all(splits.missing_left.all() for splits in columns)
    if not learned_direction and _saw_nothing_missing(columns, known_dense=on_frame or has_zeros or sparse is False):
        return Fact("missing", "NaN, as the trees met no missing or absent value in training", "recorded")
    if keeps_missing and has_zeros:
        return Fact("missing", "NaN, as thresholds show that zeros were values", "recorded")
    if keeps_missing and all(splits.zero_goes_as_missing() for splits in columns):
        return Fact("missing", "every split sends zero the way of a missing value", "irrelevant")
    if keeps_missing and sparse is False:
        return Fact("missing", "NaN, as its rows are dense", "recorded")

    name = "XGBoost model" if model is saved.booster else type(model).__name__
    lost = "" if keeps_missing else " If it was fitted with another missing=, such as -999, pass that to --missing."
    if saved.inputs.categories or sparse is False:
        text = f"The {name} met missing values in training, but was saved without its missing= setting.{lost}"
        return Question("missing", text, (Answer("missing", np.nan, "if only NaN was missing, which is the default"),))
    return Question(
        "missing",
        f"The {name} may have been fitted on sparse rows, where XGBoost takes zeros for missing.{lost}",
        (
            Answer("missing", np.nan, "if it was fitted on a dense array or a data frame"),
            Answer("missing", 0.0, "if it was fitted on a sparse matrix or a LibSVM file"),
        ),
    )


def splits_on_values(saved: Dump) -> bool:
    """Whether the thresholds are training values, as with hist and approx. The exact method takes midpoints."""
    return not _records_exact(saved) and not all(splits.missing_left.all() for splits in _by_column(saved))


def _records_exact(saved: Dump) -> bool:
    config = saved.booster.save_config()
    return "grow_colmaker" in config or '"tree_method":"exact"' in config


def _saw_nothing_missing(columns: list[_Splits], *, known_dense: bool) -> bool:
    missing_left = np.concatenate([splits.missing_left for splits in columns])
    if missing_left.any() != missing_left.all() or any(splits.tell_present_from_absent() for splits in columns):
        return False
    if len(missing_left) < _MIN_SPLITS:
        return False
    from_zero = [splits.threshold for splits in columns if splits.steps_from_zero()]
    # One threshold alone may be that of a flag coded as -1 and 1.
    holds_zeros = sum(len(np.unique(run)) for run in from_zero) > 1 and sum(map(len, from_zero)) >= _MIN_ON_ZEROS
    if known_dense or (holds_zeros and not any(splits.are_of_scaled_flag() for splits in columns)):
        return True
    # Any one column might be the only one with absent entries, so the others' splits say nothing about it.
    undecided = [splits for splits in columns if not splits.zero_goes_as_missing() and not splits.rule_out_chance()]
    # Unless all are signed fractions, as in standardized or simulated data, and most have shown that nothing is absent.
    is_mostly_shown = 2 * sum(splits.rule_out_chance() for splits in columns) > len(columns)
    return not undecided or (is_mostly_shown and all(splits.are_of_signed_fractions() for splits in columns))


def _zeros_were_values(columns: list[_Splits], saved: Dump) -> bool:
    """A threshold lies on a value that occurred, or with the exact method halfway to the one below."""
    if any(not len(splits.inner) for splits in columns):  # a one-hot column, whatever the others stored
        return False
    # A threshold of 0 below another, and with missing values going right, lies beyond no column's values.
    on_zero = (0 in splits.threshold[~splits.missing_left] and splits.inner[-1] > 0 for splits in columns)
    if any(on_zero) and splits_on_values(saved):
        return True
    # A lowest threshold of 0.5 or 1 has 0 below it, or else -1. One column may be signed, but hardly most.
    from_zero = [splits.inner[0] in (0.5, 1) and splits.count_from(float(splits.inner[0])) for splits in columns]
    return 2 * sum(from_zero) > max(len(columns), 2)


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
