import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris, make_friedman1
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from xgboost import XGBClassifier, XGBRegressor

from tests.training.logs import clicks, few_trees
from treelr_export.errors import TreeLRError
from treelr_export.training import plan
from treelr_export.training.estimators import TreeLRClassifier, TreeLRRegressor
from treelr_export.training.metrics import calibration, normalized_entropy

SAMPLED = "rows are sampled and binned, as in scikit-learn's own boosters"
EXPECTED = {f"check_sample_weight_equivalence_on_{form}_data": SAMPLED for form in ("dense", "sparse")}


@pytest.mark.parametrize("family", [TreeLRClassifier, TreeLRRegressor])
def test_passes_scikit_learns_checks(family):
    results = check_estimator(family(n_jobs=1), expected_failed_checks=EXPECTED, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_default_beats_its_trees_and_its_linear_model_on_a_click_log():
    X, y = clicks(26_000)
    test = np.arange(10_000, 26_000)
    model = TreeLRClassifier(n_jobs=1)
    ne = {name: normalized_entropy(y[test], p) for name, p in model._fit_and_test(X, y, test, refit=False).items()}
    assert ne["trees + LR"] < min(ne["trees alone"], ne["LR alone"]) < 0.97


def test_test_rows_have_no_effect_on_their_own_scores():
    X, y = clicks(390)
    test = np.arange(300, 390)
    flipped = np.where(np.arange(390) < 300, y, 1 - y)
    first, second = (TreeLRClassifier(n_jobs=1)._fit_and_test(X, labels, test) for labels in (y, flipped))
    np.testing.assert_array_equal(first["trees + LR"], second["trees + LR"])
    alone = TreeLRClassifier(n_jobs=1).fit(X[:300], y[:300]).predict_proba(X[300:])
    np.testing.assert_array_equal(first["trees + LR"], alone)


def test_a_seed_fixes_the_model_and_another_changes_it():
    X, y = clicks(500)
    first, again, other = (TreeLRClassifier(n_jobs=1, random_state=s).fit(X, y).predict_proba(X) for s in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_textbook_head_is_logistic_regression_on_one_hot_leaves():
    X, y = make_friedman1(600, random_state=0)
    X, y = X.astype(np.float32), y > np.median(y)
    model = TreeLRClassifier(few_trees(), head="textbook").fit(X, y)
    leaves = OneHotEncoder().fit_transform(few_trees().fit(X, y).apply(X))
    expected = LogisticRegression(tol=1e-8, max_iter=1000).fit(leaves, y).predict_proba(leaves)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=5e-3)


def test_l1_head_leaves_most_categories_at_exactly_zero():
    X, y = clicks(3000)
    terms = TreeLRClassifier(few_trees(), head="l1", C=0.5).fit(X, y).model_.terms
    weights = np.concatenate([term.weights for term in terms])
    assert 0.5 < np.mean(weights == 0) < 1


def test_head_on_held_out_rows_keeps_them_from_the_trees():
    X, y = clicks(1000)
    model = TreeLRClassifier(RandomForestClassifier(3, bootstrap=False), head="l2", held_out=0.4).fit(X, y)
    assert model.model_.members[0].trees.estimators_[0].tree_.n_node_samples[0] == 600


def test_head_samples_its_rows_when_the_leaves_would_not_fit(monkeypatch):
    monkeypatch.setattr(plan, "MAX_LEAF_ENTRIES", 8000)
    X, y = clicks(3000)
    model = TreeLRClassifier(few_trees(), head="l2").fit(X, y)
    assert calibration(y, model.predict_proba(X)) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("sampling", [{"negative_rate": 0.1}, {"subsample": 0.3}])
def test_sampling_stays_calibrated(sampling):
    X, y = clicks(16_000)
    model = TreeLRClassifier(few_trees(), **sampling).fit(X[:10_000], y[:10_000])
    assert calibration(y[10_000:], model.predict_proba(X[10_000:])) == pytest.approx(1, abs=0.15)


def test_weights_move_the_rate_and_a_weight_of_zero_removes_the_row():
    X, y = clicks(390)
    heavy = TreeLRClassifier(n_jobs=1).fit(X, y, sample_weight=np.where(y, 5.0, 1.0))
    assert heavy.predict_proba(X)[:, 1].mean() > 2.5 * y.mean()
    removed = TreeLRClassifier(n_jobs=1).fit(X, y, sample_weight=np.arange(390) < 300)
    np.testing.assert_array_equal(removed.predict_proba(X), TreeLRClassifier().fit(X[:300], y[:300]).predict_proba(X))


def test_time_validates_on_the_latest_rows_and_is_no_feature():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"x": rng.normal(size=390), "at": pd.Timestamp("2024") + pd.to_timedelta(rng.permutation(390), "h")}
    )
    y = (X["x"] > 0) ^ (X["at"].rank() > 312)  # the rule is reversed in the last fifth
    model = TreeLRClassifier(time="at").fit(X, y)
    assert model.validation_["trees + LR"] > 0.95 > TreeLRClassifier().fit(X[["x"]], y).validation_["trees + LR"]
    np.testing.assert_array_equal(model.predict_proba(X), model.predict_proba(X[["x"]]))


def test_tables_are_matched_by_name_whatever_their_library():
    X, y = clicks(390)
    model = TreeLRClassifier().fit(X, y)
    expected = model.predict_proba(X)
    np.testing.assert_array_equal(model.predict_proba(X[X.columns[::-1]]), expected)
    np.testing.assert_array_equal(model.predict_proba(X.astype({"device": "category"})), expected)
    np.testing.assert_array_equal(TreeLRClassifier().fit(pl.from_pandas(X), y).predict_proba(X), expected)


def test_ids_that_are_numbers_reach_the_head_and_rare_ones_are_pooled():
    rng = np.random.default_rng(0)
    user = np.append(rng.integers(30, size=389), 999) + 2**60
    X, y = pd.DataFrame({"user": user, "x": rng.normal(size=390)}), (user % 2 == 0) ^ (rng.random(390) < 0.1)
    model = TreeLRClassifier(ids=["user"]).fit(X, y)
    assert model.score(X, y) > 0.85
    rare, unseen = model.predict_proba(pd.DataFrame({"user": [999 + 2**60, 5], "x": 0.0}))
    np.testing.assert_array_equal(rare, unseen)


def test_works_in_a_pipeline_under_a_search():
    X, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), TreeLRClassifier(few_trees()))
    search = GridSearchCV(pipeline, {"treelrclassifier__trees__max_depth": [1, 2]}, cv=2, error_score="raise")
    assert search.fit(X, y).best_score_ > 0.9


@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1, 1e9)])
def test_regression_does_not_depend_on_the_targets_units(scale, shift):
    X, y = make_friedman1(390, random_state=0)
    plain = TreeLRRegressor().fit(X, y).predict(X)
    np.testing.assert_allclose(
        (TreeLRRegressor().fit(X, y * scale + shift).predict(X) - shift) / scale, plain, atol=0.05
    )
    assert np.corrcoef(plain, y)[0, 1] > 0.9


def test_partial_fit_moves_the_head_and_fit_forgets_it():
    X, y = clicks(3000)
    model = TreeLRClassifier(few_trees(), head="l2", online_rate=0.05).fit(X[:390], y[:390])
    before = model.predict_proba(X)
    model.partial_fit(X[390:], y[390:] | (X["device"][390:] == "phone"), force=True)
    assert model.predict_proba(X)[:, 1].mean() > 2 * before[:, 1].mean()
    np.testing.assert_array_equal(model.fit(X[:390], y[:390]).predict_proba(X), before)


def test_a_pickle_of_a_newer_format_is_refused():
    X, y = clicks(390)
    model = TreeLRClassifier().fit(X, y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), model.predict_proba(X))
    with pytest.raises(TreeLRError, match="saved in format 3, but this treelr-export reads formats 1 to 2"):
        clone(model).__setstate__(model.__getstate__() | {"format_version": 3})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head": "l3"}, "head is 'l3', but must be one of 'auto'"),
        ({"subsample": 0}, "subsample is 0, but must be a number above 0 and at most 1"),
        ({"subsample": 1e-6}, "Sampling leaves 0 of 100 rows"),
        ({"held_out": 1}, "held_out is 1, but must be a number between 0 and 1"),
        ({"learner": "nope"}, "learner is 'nope', but must be one of 'per-coordinate'"),
        ({"online_rate": -3}, "online_rate is -3, but must be a number above 0"),
        ({"n_jobs": "all"}, "n_jobs is 'all', but must be a number of threads"),
        ({"keep": ["user"]}, "keep names the column 'user'"),
        ({"ids": ["user"]}, "ids names the column 'user', but X has only 'hour'"),
        ({"time": "device"}, "The time column 'device' is empty or not a time in 100 rows"),
        ({"trees": LogisticRegression()}, "trees=LogisticRegression is not a supported tree estimator"),
        ({"trees": XGBRegressor()}, "trees=XGBRegressor does not suit this target"),
        ({"trees": XGBClassifier(missing=0)}, "XGBClassifier sets missing=0"),
        ({"trees": XGBClassifier(early_stopping_rounds=3)}, "XGBClassifier could not be fitted"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(TreeLRError, match=message):
        TreeLRClassifier(**settings).fit(*clicks(100))


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.inf, "Column 'new' holds inf in row 0"), (pd.Timedelta(1, "h"), "Column 'new' holds dates or times")],
)
def test_a_bad_column_is_named(value, message):
    X, y = clicks(100)
    with pytest.raises(TreeLRError, match=message):
        TreeLRClassifier().fit(X.assign(new=value), y)


def test_a_stray_word_among_numbers_is_named():
    X, y = clicks(100)
    with pytest.raises(TreeLRError, match=r"Column 'price' holds 'free' in row 3"):
        TreeLRClassifier().fit(X.assign(price=X["price"].astype(object).mask(X.index == 3, "free")), y)
