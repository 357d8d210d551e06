import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.readers.ensembles.checking import assert_exact
from tests.strategies import LIBRARIES, fitted, frame, numbers
from treelr_export.readers.ensembles.thresholds import float32_at_most, float32_below, to_float32

LARGEST = float(np.finfo(np.float32).max)
CHOICES = {
    "GradientBoosting": {"subsample": [1.0, 0.5], "max_leaf_nodes": [None, 5], "init": [None, "zero"]},
    "RandomForest": {"max_features": [1, None], "min_samples_leaf": [1, 20]},
    "ExtraTrees": {"bootstrap": [False, True], "max_leaf_nodes": [None, 6]},
    "HistGradientBoosting": {"max_bins": [16, 255], "min_samples_leaf": [2, 20]},
    "XGB": {
        "tree_method": ["hist", "approx"],
        "booster": ["gbtree", "dart"],
        "missing": [np.nan, 0, -1, 3],
        "num_parallel_tree": [1, 2],
        "grow_policy": ["depthwise", "lossguide"],
        "max_cat_to_onehot": [1, 9],
    },
    "LGBM": {
        "zero_as_missing": [False, True],
        "use_missing": [True, False],
        "extra_trees": [False, True],
        "max_bin": [7, 255],
        "max_cat_to_onehot": [1, 9],
    },
    "CatBoost": {"grow_policy": ["SymmetricTree", "Depthwise", "Lossguide"], "nan_mode": ["Min", "Max"]},
}


def random_case(seed):
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    library = LIBRARIES[seed % len(LIBRARIES)]
    nan = 0 if library == "GradientBoosting" else pick([0, 0.05, 0.4])
    if library in ("HistGradientBoosting", "XGB", "LGBM") and pick([False, True]):
        X = frame(seed, nan=nan).drop(columns=["user"] if library == "HistGradientBoosting" else [])
    else:
        X = numbers(seed, pick([40, 300]), pick([1, 4, 9]), nan=nan, zeros=pick([0, 0.5])) * pick([1, -1, 1e-3, 1e20])
    chosen = {name: pick(options) for name, options in CHOICES[library].items()}
    return fitted(library, X, pick([None, 2, 4]), n_trees=pick([1, 3]), depth=pick([1, 3, 6]), seed=seed, **chosen), X


@pytest.mark.parametrize("seed", range(70))
def test_no_row_reaches_a_wrong_leaf(seed):
    assert assert_exact(*random_case(seed)).needs_head is None


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(allow_nan=False, allow_infinity=False) | st.floats(width=32, allow_nan=False, allow_infinity=False))
@example(LARGEST)
@example(-LARGEST)
@example(0.0)
def test_a_float32_threshold_is_the_last_float64_that_goes_left(threshold):
    value = np.array([threshold])
    last_left = float32_at_most(value)
    assert to_float32(last_left) <= value < to_float32(np.nextafter(last_left, np.inf))
    if abs(threshold) <= LARGEST:
        last_left = float32_below(value)
        assert to_float32(last_left) < to_float32(value) <= to_float32(np.nextafter(last_left, np.inf))
