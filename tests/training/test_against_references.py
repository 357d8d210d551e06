"""Training compared with things that it does not use: scikit-learn, XGBoost's margins, and a planted truth.

The parity check cannot see a wrong weight, because the graph and the Python model read the same stored weights.
"""

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse
from scipy.special import expit, logit
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.preprocessing import OneHotEncoder

from treelr_export.export.api import to_onnx
from treelr_export.model.columns import UNSEEN, Column, Rows
from treelr_export.model.evaluate import term_margins
from treelr_export.predictor import Predictor
from treelr_export.training.blend import fit_blend
from treelr_export.training.boosting import BoosterParams
from treelr_export.training.encoding import learn_features
from treelr_export.training.estimators import TreeLRClassifier, TreeLRRegressor
from treelr_export.training.linear import DesignColumns, DesignMatrix, solve
from treelr_export.training.metrics import measure_regression
from treelr_export.training.plan import HeadParams, Plan, fit_plans
from treelr_export.training.problem import Problem, Target

SMALL = {"n_estimators": 6, "max_depth": 2, "n_jobs": 1}


def binary_target(y, weights=None):
    y = np.asarray(y, np.int64)
    return Target("binary", y, np.ones(len(y)) if weights is None else weights, 1, y)


def problem_of(columns, values, target):
    matrix = np.column_stack(values).astype(np.float32)
    return Problem(columns, matrix, np.arange(len(matrix)), target, tuple(range(len(columns))), False, 0, 1)


def table_with_missing_values(n_rows, seed):
    """A table and its true margins. Missing values and rare categories each have a strong effect."""
    rng = np.random.default_rng(seed)
    x = np.where(rng.random(n_rows) < 0.25, np.nan, rng.uniform(10, 20, n_rows))
    flag = np.where(rng.random(n_rows) < 0.5, np.nan, 1.0)
    kind = rng.integers(4, size=n_rows)
    site = [["a", "b", None, f"rare {seed} {row}"][k] for row, k in enumerate(kind)]
    margins = np.where(np.isnan(x), 1.5, 0.3 * (x - 15)) - np.isnan(flag) + np.array([0.5, -0.5, 1.5, -1.5])[kind]
    return pd.DataFrame({"x": x, "flag": flag, "site": site}), margins


def explicit_design(X, knots):
    """The linear model's documented features for that table, written out."""
    pieces = np.column_stack([np.interp(X["x"], knots[k : k + 2], [0, 1]) for k in range(3)])
    pieces = np.where(np.isnan(pieces), np.nanmean(pieces, axis=0), pieces)
    site = X["site"].fillna("missing").str[0]
    return np.column_stack([pieces, X["x"].isna(), X["flag"].isna(), *(site == letter for letter in "abmr")])


def knots_of(X):
    return np.quantile(X["x"].dropna(), np.linspace(0.005, 0.995, 4), method="nearest")


@pytest.mark.parametrize("n_margins", [1, 3])
def test_terms_equal_the_design_matrix_times_the_weights(n_margins):
    rng = np.random.default_rng(n_margins)
    columns = (Column("x"), Column("constant"), Column("site", ("a", "b", "c")))

    def rows(scale):
        x = np.where(rng.random(200) < 0.2, np.nan, 5 + scale * rng.normal(size=200))
        values = [x, rng.choice([np.nan, 7], 200), rng.choice([0, 1, 2, np.nan, UNSEEN], 200)]
        return problem_of(columns, values, binary_target(np.zeros(200)))

    design_columns = DesignColumns.of_all_features(rows(scale=1))
    new = rows(scale=4)  # reaches beyond the outer knots
    design = design_columns.design(new)
    weights = rng.normal(size=(design.n_features, n_margins))
    terms, bias, _ = design_columns.terms(weights)
    evaluated = bias + sum(term_margins(term, new.values(term.column).astype(np.float64)) for term in terms)
    np.testing.assert_allclose(evaluated, design.times(weights), atol=1e-5)


def test_linear_classifier_is_logistic_regression_on_an_explicit_design():
    rng = np.random.default_rng(0)
    X, margins = table_with_missing_values(600, seed=1)
    y, weights = rng.random(600) < expit(margins), rng.choice([0.2, 3.0], 600)
    design = explicit_design(X, knots_of(X))
    reference = LogisticRegression(C=0.3, tol=1e-8).fit(design, y, sample_weight=weights / weights.mean())
    model = TreeLRClassifier("none", C=0.3).fit(X, y, sample_weight=weights)
    unseen = X.assign(site=X["site"].str.replace("rare", "really new"))
    np.testing.assert_allclose(model.predict_proba(unseen), reference.predict_proba(design), atol=3e-3)
    exported = Predictor(to_onnx(model)).predict_proba(unseen)
    np.testing.assert_allclose(exported, reference.predict_proba(design), atol=3e-3)


def test_linear_regressor_is_ridge_on_an_explicit_design():
    X, margins = table_with_missing_values(600, seed=1)
    y = 100 + 10 * (margins + np.random.default_rng(0).normal(size=600))
    design = explicit_design(X, knots_of(X))
    expected = Ridge(alpha=4).fit(design, y).predict(design)
    np.testing.assert_allclose(TreeLRRegressor("none", C=1 / 4).fit(X, y).predict(X), expected, atol=0.1)


@pytest.mark.parametrize("l1", [False, True])
def test_solver_with_an_offset_is_ridge_or_lasso_on_the_residuals(l1):
    rng = np.random.default_rng(0)
    dense, one_hot = rng.normal(size=(300, 3)), np.eye(6)[rng.integers(6, size=300)]
    offset = rng.normal(size=(300, 1))
    y = offset[:, 0] + dense[:, 0] - 2 * one_hot[:, 0] + rng.normal(size=300)
    design = DesignMatrix(dense.astype(np.float32), sparse.csr_array(one_hot.astype(np.float32)))
    solution = solve(design, Target("regression", y, np.ones(300), 1, y), offset, 20.0, l1=l1)
    reference = (Lasso(20 / 300) if l1 else Ridge(20)).fit(np.hstack([dense, one_hot]), y - offset[:, 0])
    np.testing.assert_allclose(solution.weights[:, 0], reference.coef_, atol=5e-3)
    np.testing.assert_array_equal(solution.weights[:, 0] == 0, reference.coef_ == 0)


def test_a_head_adds_its_weights_to_those_of_the_linear_model():
    """Both are nearly unpenalized, so together they must give each group its mean."""
    codes = np.repeat([0, 1, np.nan, UNSEEN], 50)
    y = np.repeat([1.0, 2.0, 4.0, 8.0], 50)
    problem = problem_of((Column("site", ("a", "b")),), [codes], Target("regression", y, np.ones(200), 1, y))
    head = HeadParams((0,), use_leaves=False, penalty=1e-3)
    (model,) = fit_plans([Plan((), (), np.zeros(1), linear_scale=0.5, head=head)], problem, lambda step: None)
    rows = Rows(np.empty((4, 0)), np.array([["a"], ["b"], [""], ["new"]], object))
    np.testing.assert_allclose(model.scores(rows)[:, 0], [1, 2, 4, 8], atol=0.01)


def test_an_l2_head_is_ridge_on_the_residuals_of_xgboost():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(390, 3)).astype(np.float32)
    y = 50 + 5 * X[:, 0] * (X[:, 1] > 0) + rng.normal(size=390)
    trees = xgboost.XGBRegressor(**SMALL)
    # A huge penalty leaves the blend alone, which must be an affine function of XGBoost's predictions.
    blended = TreeLRRegressor(trees, head="l2", C=1e-9).fit(X, y).predict(X)
    predictions = trees.fit(X, y).predict(X)
    np.testing.assert_allclose(blended, np.polyval(np.polyfit(predictions, blended, 1), predictions), atol=1e-3)
    leaves = OneHotEncoder(sparse_output=False).fit_transform(trees.apply(X))
    expected = blended + Ridge(alpha=5).fit(leaves, y - blended).predict(leaves)
    np.testing.assert_allclose(TreeLRRegressor(trees, head="l2", C=1 / 5).fit(X, y).predict(X), expected, atol=0.02)


def test_users_trees_get_the_weights_and_keep_xgboosts_margins():
    rng = np.random.default_rng(0)
    X = np.where(rng.random((390, 3)) < 0.1, np.nan, rng.normal(size=(390, 3))).astype(np.float32)
    y, weights = rng.random(390) < expit(np.nan_to_num(X[:, 0]) - 1.5), np.tile([0.25, 1.75], 195)
    trees = xgboost.XGBClassifier(**SMALL)
    model = TreeLRClassifier(trees, head="none").fit(X, y, sample_weight=weights)
    trees.fit(X, y, sample_weight=weights)
    np.testing.assert_allclose(model.predict_proba(X), trees.predict_proba(X), atol=1e-6)
    head_offset = model.model_.members[0].margins(X)[:, 0]
    np.testing.assert_allclose(head_offset, trees.predict(X, output_margin=True), atol=1e-5)


def test_default_trees_learn_the_weighted_rate():
    x, y = np.repeat([0, 1], 200), np.tile([0, 1], 200)
    problem = problem_of((Column("x"),), [x], binary_target(y, np.where(x == y, 1.6, 0.4)))
    params = BoosterParams("test", learning_rate=0.5, n_rounds=30)
    member = params.fit(problem, params.features(problem))
    np.testing.assert_allclose(expit(member.margins(np.array([[0.0], [1.0]]))[:, 0]), [0.2, 0.8], atol=1e-3)


def test_blend_recovers_planted_weights_and_bias():
    rng = np.random.default_rng(0)
    first, second, useless = rng.normal(size=(3, 20_000, 1)) + np.array([3.0, -1.0, 0.0])[:, None, None]
    y = rng.random(20_000) < expit(0.7 * first + 0.4 * second - 2)[:, 0]
    blend = fit_blend([first, second, useless], 3, binary_target(y))
    np.testing.assert_allclose(blend.weights, [0.7, 0.4, 0], atol=0.05)
    assert blend.weights[2] == 0
    assert blend.bias[0] == pytest.approx(-2, abs=0.15)


def test_encoding_of_an_id_does_not_leak_the_rows_label():
    rng = np.random.default_rng(1)  # not the problem's seed, which would tie each label to its fold
    column = Column("user", tuple(map(str, range(1000))))
    y = rng.integers(2, size=3000)  # independent of the ID
    features = learn_features(problem_of((column,), [np.arange(3000) % 1000], binary_target(y)))
    assert roc_auc_score(y, features.values[:, 0]) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("trees", ["none", xgboost.XGBClassifier(**SMALL)], ids=["linear", "trees"])
def test_down_sampled_negatives_give_the_true_rates(trees):
    x, rates = np.repeat([0, 1], 10_000), np.array([0.05, 0.2])
    y = np.random.default_rng(0).random(20_000) < rates[x]
    model = TreeLRClassifier(trees, negative_rate=0.2).fit(x[:, None], y)
    np.testing.assert_allclose(logit(model.predict_proba([[0], [1]])[:, 1]), logit(rates), atol=0.15)


def test_default_classifier_nears_a_planted_truth_and_validation_predicts_its_test_loss():
    rng = np.random.default_rng(0)
    (X, margins), (new, new_margins) = table_with_missing_values(2000, seed=1), table_with_missing_values(4000, seed=2)
    y, new_y = rng.random(2000) < expit(margins), rng.random(4000) < expit(new_margins)
    model = TreeLRClassifier(n_jobs=1).fit(X, y)
    probabilities = model.predict_proba(new)[:, 1]
    assert np.abs(probabilities - expit(new_margins)).mean() < 0.035
    test_ne = log_loss(new_y, probabilities) / log_loss(new_y, np.full(4000, new_y.mean()))
    assert model.validation_["trees + LR"] == pytest.approx(test_ne, abs=0.04)


def test_regressors_validation_error_is_the_planted_noise():
    X, margins = table_with_missing_values(390, seed=1)
    noise = np.random.default_rng(0).normal(0, 5, 390)
    model = TreeLRRegressor(n_jobs=1).fit(X, 100 + 10 * margins + noise)
    assert model.validation_["trees + LR"] == pytest.approx(noise.std(), rel=0.1)
    new, new_margins = table_with_missing_values(1000, seed=2)
    assert root_mean_squared_error(100 + 10 * new_margins, model.predict(new)) < 2


def test_regression_metrics_match_a_worked_example_and_r2_needs_a_varying_target():
    y, predictions = np.array([0.0, 0, 4, 4]), np.array([[0.0], [0], [4], [8]])
    assert measure_regression(y, predictions) == {"rmse": 2, "mae": 1, "r2": 0}
    assert measure_regression(np.ones(4), predictions)["r2"] is None
