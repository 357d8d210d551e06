"""XGBoost saves no sign that its rows were sparse, so its trees have to show it."""

import numpy as np
import pytest
from scipy.sparse import csr_matrix

from tests.readers.checking import xgb
from treelr_export import Predictor, to_onnx
from treelr_export.readers.ensembles import read_ensemble
from treelr_export.readers.ensembles.xgboost_missing import _saw_nothing_missing, _Splits
from treelr_export.readers.facts import Question

N_ROWS = 300
COLUMNS = {
    "fraction": lambda random: random.normal(size=N_ROWS),
    "count": lambda random: random.poisson(2, N_ROWS),
    "flag": lambda random: random.random(N_ROWS) < 0.4,
    "sign": lambda random: random.choice([-1, 1], N_ROWS),
    "signed count": lambda random: random.integers(-2, 9, N_ROWS),
    "negative count": lambda random: -random.poisson(2, N_ROWS),
    "days before": lambda random: -random.integers(300, 9000, N_ROWS) * (random.random(N_ROWS) < 0.7),
    "amount": lambda random: random.lognormal(3, 1, N_ROWS) * (random.random(N_ROWS) < 0.9),
    "scaled flag": lambda random: (random.random(N_ROWS) < 0.3) * random.random() * 5,
    "rate": lambda random: random.choice([0, 0.3, 0.6, 0.9], N_ROWS),
}


def table(kinds, random):
    X = np.column_stack([COLUMNS[kind](random) for kind in kinds]).astype(float)
    signal = (X - X.mean(axis=0)) / X.std(axis=0) @ random.normal(size=len(kinds))
    return X, signal + random.normal(size=N_ROWS) > 0


def is_asked(model):
    return any(isinstance(finding, Question) for finding in read_ensemble(model).findings)


@pytest.mark.parametrize("method", ["hist", "exact"])
def test_a_model_that_met_absent_entries_is_asked_about_unless_they_change_no_score(method):
    n_that_differ = 0
    for seed in range(150):
        random = np.random.default_rng(seed)
        X, y = table(random.choice(list(COLUMNS), random.integers(1, 4)), random)
        size = {"n_estimators": random.choice([1, 3, 10, 20]), "max_depth": random.integers(1, 5)}
        model = xgb(tree_method=method, **size).fit(csr_matrix(X), y)
        if np.abs(model.predict_proba(csr_matrix(X)) - model.predict_proba(X)).max() > 1e-5:
            n_that_differ += 1
            assert is_asked(model), seed
    assert n_that_differ > 50


@pytest.mark.parametrize("kinds", [["fraction"] * 5, ["count", "amount"], ["flag"] * 3, list(COLUMNS)], ids=str)
def test_a_model_of_ordinary_size_fitted_on_an_array_is_not_asked_about(kinds):
    X, y = table(kinds, np.random.default_rng(0))
    assert not is_asked(xgb(n_estimators=50, max_depth=4).fit(X, y))


@pytest.mark.parametrize("last, is_dense", [([-1.3, -1.2, -0.6, 0.2, 1.6, 1.7], True), ([0.2, 0.4, 0.7, 1.6], False)])
def test_a_seldom_used_column_of_signed_fractions_is_settled_by_the_others(last, is_dense):
    """The thresholds are written out, as a small model's differ from one release of XGBoost to the next."""
    often_used = np.linspace(-1.9, 1.9, 16)
    columns = [_Splits(np.float32(values), np.zeros(len(values), bool)) for values in (often_used, often_used, last)]
    assert _saw_nothing_missing(columns, known_dense=False) == is_dense


@pytest.mark.parametrize("method, kinds", [("exact", ["rate"]), ("hist", ["scaled flag", "sign", "sign"])])
def test_absent_entries_that_always_go_right_are_asked_about(method, kinds):
    for seed in range(25):
        X, y = table(kinds, np.random.default_rng(seed))
        model = xgb(tree_method=method, n_estimators=20, max_depth=3).fit(csr_matrix(X), y)
        assert is_asked(model) or np.allclose(model.predict_proba(csr_matrix(X)), model.predict_proba(X)), seed


def test_sparse_rows_with_nothing_absent_give_the_dense_model_and_each_container_scores_as_in_xgboost():
    X, y = table(["fraction"] * 3, np.random.default_rng(0))
    model, dense = (xgb(n_estimators=50).fit(rows, y) for rows in (csr_matrix(X), X))
    assert model.get_booster().save_raw() == dense.get_booster().save_raw()
    predictor, with_zeros = Predictor(to_onnx(model)), np.where(np.abs(X) < 0.5, 0, X)
    for rows in (with_zeros, csr_matrix(with_zeros)):
        np.testing.assert_allclose(predictor.predict_proba(rows), model.predict_proba(rows), atol=1e-5)
