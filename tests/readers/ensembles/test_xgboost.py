import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost

from tests.readers.ensembles.checking import as_rows, assert_exact, assert_same_as_user, assert_scores
from tests.strategies import estimator, fitted, frame, numbers, target
from treelr_export.errors import TreeLRError
from treelr_export.readers.ensembles import read_ensemble
from treelr_export.readers.ensembles.common import major_minor
from treelr_export.readers.facts import Question

X = numbers(nan=0.1, zeros=0.2)
METHODS = ("hist", "approx", "exact")


@pytest.mark.parametrize("n_classes", [None, 2, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {"booster": "dart", "rate_drop": 0.5},
        {"num_parallel_tree": 3, "subsample": 0.6},
        {"tree_method": "exact", "gamma": 4, "enable_categorical": False},
        {"multi_strategy": "multi_output_tree"},
        {"missing": 0},
        {"missing": 1.7e9},
        {"n_trees": 1, "gamma": 1e9},
    ],
    ids=str,
)
def test_settings_are_exact_in_the_wrapper_and_its_booster(settings, n_classes):
    model = fitted("XGB", X, n_classes, **{"n_trees": 3} | settings)
    assert_same_as_user(model, X)
    assert_exact(model.get_booster(), X, missing=settings.get("missing"))


@pytest.mark.parametrize(
    "objective",
    [
        *("reg:logistic", "binary:logistic", "binary:logitraw", "count:poisson", "reg:gamma", "reg:tweedie"),
        *("reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror", "survival:cox"),
    ],
)
def test_regression_objectives_are_exact(objective):
    y = (1 + target(X, 8)) / 12
    assert (
        assert_same_as_user(estimator("XGB", regression=True, objective=objective).fit(X, y), X).scorer.classes is None
    )


def test_other_kinds_of_model_are_exact():
    small = {"n_estimators": 3, "max_depth": 2, "n_jobs": 1}
    y, targets = target(X), np.column_stack([target(X, None, seed) for seed in range(2)])
    softmax = fitted("XGB", X, 3, objective="multi:softmax")
    for model in (
        softmax,
        fitted("XGB", X, objective="binary:logitraw"),
        fitted("XGB", X, objective=lambda truth, margin: (margin - truth, np.ones(len(truth)))),
        xgboost.XGBRegressor(**small).fit(X, targets),
        xgboost.XGBRFClassifier(**small).fit(X, y),
        xgboost.XGBRanker(**small).fit(X, y, qid=np.arange(len(X)) // 30),
    ):
        assert_same_as_user(model, X)
    assert assert_exact(softmax.get_booster(), X).scorer.classes == (0, 1, 2)
    times = xgboost.DMatrix(X, label_lower_bound=y + 1.0, label_upper_bound=y + 2.0)
    assert assert_exact(xgboost.train({"objective": "survival:aft", "max_depth": 2}, times, 3), X).needs_head is None


def test_several_quantiles_are_exact_unless_xgboost_sorts_them():
    model = fitted("XGB", X, None, objective="reg:quantileerror", quantile_alpha=[0.2, 0.8])
    if major_minor(xgboost) < (3, 4):
        assert_same_as_user(model, X)
    else:
        assert "sorts each row's quantiles" in read_ensemble(model).needs_head


def test_hinge_and_multi_label_models_need_a_head():
    assert "binary:hinge" in assert_exact(fitted("XGB", X, objective="binary:hinge"), X).needs_head
    assert "several labels" in assert_exact(estimator("XGB").fit(X, X[:, :2] > 0), X).needs_head


def test_a_wrapper_stops_at_the_best_round_and_a_booster_does_not():
    model = estimator("XGB", n_trees=40, learning_rate=1, early_stopping_rounds=2, num_parallel_tree=2)
    model.fit(X[:200], target(X, 3)[:200], eval_set=[(X[200:], target(X, 3)[200:])], verbose=False)
    wrapper, booster = assert_same_as_user(model, X), assert_exact(model.get_booster(), X)
    assert booster.scorer.forest.n_trees == wrapper.scorer.forest.n_trees + 12
    assert "up to the best" in wrapper.findings[-1].answer and isinstance(booster.findings[-1], Question)


def test_zeros_are_missing_in_sparse_rows():
    rows = scipy.sparse.csr_matrix(X)
    model = estimator("XGB").fit(rows, target(X))
    for options in ({"sparse": True}, {"missing": 0}):
        assert_exact(model.get_booster(), X, **options)
        ensemble = assert_exact(model, X, **options)
        sample = as_rows(ensemble.scorer.columns, X)
        assert_scores(ensemble.scorer, sample, model.predict_proba(rows))
        assert scipy.sparse.issparse(ensemble.native(sample)) == ("sparse" in options)
        assert ensemble.missing.startswith("NaN and 0")
    assert np.isnan(model.missing)
    assert read_ensemble(model, missing=np.nan).missing == "NaN"


def test_sparse_rows_with_another_missing_value_are_refused():
    with pytest.raises(TreeLRError, match="missing=-999 and reads sparse rows"):
        read_ensemble(fitted("XGB", missing=-999), sparse=True)


@pytest.mark.parametrize("max_cat_to_onehot", [1, 50])
def test_codes_in_an_array_are_truncated(max_cat_to_onehot):
    codes = X.copy()
    codes[:, 1] += 2
    model = fitted("XGB", codes, feature_types=list("qcqqq"), max_cat_to_onehot=max_cat_to_onehot)
    assert assert_same_as_user(model, codes).scorer.forest.n_thresholds.max() > 1
    assert_exact(model.get_booster(), codes)


def test_a_column_of_codes_beside_labelled_ones_stays_numeric():
    table = frame()[["site", "count"]].assign(count=lambda table: table["count"] + 2)
    columns = assert_same_as_user(fitted("XGB", table, feature_types=["c", "c"]), table).scorer.columns
    assert [column.is_text for column in columns] == [True, False]


@pytest.mark.parametrize("missing", [np.nan, 0, -1, 7])
def test_labels_are_exact_with_any_missing_value(missing):
    table = frame(nan=0.1)
    model = fitted("XGB", table, missing=missing, depth=4)
    assert_same_as_user(model, table)
    assert_exact(model.get_booster(), table, missing=missing)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_integer_labels_of_any_type_are_exact(dtype):
    limits = np.iinfo(dtype)
    labels = pd.Index(np.array([limits.min, 1, limits.max], dtype))
    table = pd.DataFrame({"id": pd.Categorical.from_codes(np.arange(90) % 3, labels)})
    assert_same_as_user(fitted("XGB", table), table)


def with_label(label):
    table = frame(nan=0.1)
    table["site"] = table["site"].cat.rename_categories({"w": label})
    return fitted("XGB", table, depth=5), table


def test_an_empty_label_that_is_not_missing_is_refused():
    with pytest.raises(TreeLRError, match="tell an empty category"):
        read_ensemble(with_label("")[0])


def test_labels_outside_ascii_are_exact_where_xgboost_stores_them_whole_and_else_refused():
    model, table = with_label("café")
    if b"utf8_bytes" in model.get_booster().save_raw("json"):
        assert_same_as_user(model, table)
    else:
        with pytest.raises(TreeLRError, match="categories outside ASCII"):
            read_ensemble(model)


def edited(model, edit):
    saved = json.loads(model.get_booster().save_raw("json"))
    edit(saved["learner"]["gradient_booster"]["model"])
    return xgboost.Booster(model_file=bytearray(json.dumps(saved).encode()))


def test_categories_saved_without_their_labels_are_refused():
    with pytest.raises(TreeLRError, match="does not record the categories of its categorical column 'site'"):
        read_ensemble(edited(fitted("XGB", frame()), lambda held: held.pop("cats")))


def test_models_without_trees_are_refused():
    with pytest.raises(TreeLRError, match="gblinear booster has no trees"):
        read_ensemble(xgboost.XGBClassifier(booster="gblinear", n_estimators=1).fit(X, target(X)))
    with pytest.raises(TreeLRError, match="Booster is not fitted"):
        read_ensemble(xgboost.Booster())
    with pytest.raises(TreeLRError, match="holds no trees"):
        read_ensemble(xgboost.train({}, xgboost.DMatrix(X, target(X)), 0))


@pytest.mark.parametrize(
    "edit",
    [
        lambda held: held["trees"][0]["split_indices"].__setitem__(0, 99),
        lambda held: held["trees"][0]["right_children"].__setitem__(0, 1),
        lambda held: held["tree_info"].__setitem__(0, 7),
    ],
)
def test_damaged_trees_are_refused_before_they_run(edit):
    # Later releases of XGBoost refuse an unknown output themselves, as they load it.
    with pytest.raises((TreeLRError, xgboost.core.XGBoostError), match=r"The model is damaged|group_idx < n_groups"):
        read_ensemble(edited(fitted("XGB"), edit))


def mostly_absent(kind):
    rng = np.random.default_rng(0)
    present = rng.random((800, 6)) < 0.3
    values = {"one-hot": 1.0, "counts": rng.integers(1, 6, present.shape), "weights": rng.random(present.shape)}[kind]
    return present * values * 1.0, present[:, :3].sum(axis=1) + rng.normal(size=800) > 1


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["one-hot", "counts", "weights"])
def test_sparse_training_shows_and_dense_training_does_not(kind, method):
    rows, y = mostly_absent(kind)
    model = estimator("XGB", n_trees=40, tree_method=method, enable_categorical=False)
    assert shows_signs(model.fit(scipy.sparse.csr_matrix(rows), y))
    assert not shows_signs(model.fit(rows, y).get_booster())


def test_a_pickled_wrapper_records_what_its_json_loses(tmp_path):
    rows, y = mostly_absent("counts")
    with_nan = np.where(rows == 0, np.nan, rows - 1)
    for model in (
        estimator("XGB", missing=0).fit(rows, y),
        estimator("XGB").fit(pd.DataFrame(with_nan), y),
        estimator("XGB", n_trees=20).fit(with_nan, y),  # its thresholds show that zeros were values
    ):
        model.save_model(tmp_path / "model.json")
        loaded = xgboost.XGBClassifier()
        loaded.load_model(tmp_path / "model.json")
        assert not shows_signs(model)
        assert shows_signs(loaded) and shows_signs(model.get_booster())
    assert not shows_signs(fitted("LGBM"))


def shows_signs(model):
    return any(
        isinstance(finding, Question) and finding.topic == "missing" for finding in read_ensemble(model).findings
    )
