import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import ensemble as sk
from sklearn import tree
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression

from tests.readers.ensembles.checking import as_rows, assert_exact, assert_same_as_user
from tests.strategies import estimator, fitted, frame, numbers, target
from treelr_export.errors import TreeLRError
from treelr_export.model import evaluate
from treelr_export.readers.ensembles import read_ensemble

X = numbers()
NAMED = pd.DataFrame(X, columns=list("abcde"))
BAGGED = {"n_estimators": 4, "max_features": 4, "bootstrap_features": True, "random_state": 0}


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "model",
    [
        tree.DecisionTreeClassifier(max_depth=5, class_weight="balanced", random_state=0),
        tree.ExtraTreeClassifier(max_leaf_nodes=9, random_state=0),
        sk.AdaBoostClassifier(tree.DecisionTreeClassifier(max_depth=2), n_estimators=6, random_state=0),
        sk.BaggingClassifier(max_samples=5, **BAGGED),
        sk.GradientBoostingClassifier(n_estimators=3, init="zero", random_state=0),
        sk.GradientBoostingClassifier(n_estimators=3, init=DummyClassifier(strategy="most_frequent"), random_state=0),
        sk.GradientBoostingClassifier(n_estimators=30, learning_rate=1, n_iter_no_change=1, random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_classifiers_are_exact(model, n_classes):
    assert_same_as_user(model.fit(NAMED, np.array(list("dcba"))[target(X, n_classes)]), NAMED)


@pytest.mark.parametrize(
    "model",
    [
        tree.DecisionTreeRegressor(max_depth=4, ccp_alpha=0.01, random_state=0),
        tree.ExtraTreeRegressor(max_depth=4, random_state=0),
        sk.BaggingRegressor(tree.DecisionTreeRegressor(max_depth=3), **BAGGED),
        estimator("RandomForest", regression=True, monotonic_cst=[1, 0, 0, 0, 0]),
        *(
            estimator("GradientBoosting", regression=True, loss=loss)
            for loss in ("huber", "quantile", "absolute_error")
        ),
        *(estimator("HistGradientBoosting", regression=True, loss=loss) for loss in ("poisson", "gamma")),
        estimator("HistGradientBoosting", regression=True, loss="quantile", quantile=0.8, early_stopping=True),
    ],
    ids=lambda model: type(model).__name__,
)
def test_regressors_are_exact(model):
    assert_same_as_user(model.fit(X, np.exp(target(X, None))), X)


@pytest.mark.parametrize(
    ("model", "n_classes"),
    [
        (estimator("GradientBoosting", loss="exponential"), 2),
        *((sk.AdaBoostClassifier(n_estimators=4), n) for n in (2, 3)),
    ],
)
def test_margins_are_the_decision_function(model, n_classes):
    scorer = assert_same_as_user(model.fit(X, target(X, n_classes)), X).scorer
    np.testing.assert_allclose(evaluate.margins(scorer, X).squeeze(), model.decision_function(X), atol=1e-12)


def test_adaboost_that_stopped_at_a_perfect_tree_is_exact():
    model = sk.AdaBoostClassifier(n_estimators=9).fit(X, X[:, 0] > 0)
    assert assert_same_as_user(model, X).scorer.forest.n_trees == 1


def test_a_forest_with_several_targets_is_exact():
    assert_same_as_user(estimator("RandomForest", regression=True).fit(X, X[:, :2] * 2), X)


@pytest.mark.parametrize(
    ("model", "y", "why"),
    [
        (sk.AdaBoostRegressor(n_estimators=3), target(X, None), "weighted median"),
        (sk.RandomTreesEmbedding(n_estimators=3, max_depth=3), None, "predicts nothing"),
        (estimator("GradientBoosting", regression=True, init=LinearRegression()), target(X, None), "LinearRegression"),
        (estimator("RandomForest"), X[:, :2] > 0, "several labels"),
    ],
)
def test_scores_that_are_no_sum_of_leaves_need_a_head_but_still_route(model, y, why):
    assert why in assert_exact(model.fit(X, y), X).needs_head


def test_gradient_boosting_routes_nan_but_does_not_score_it():
    ensemble = read_ensemble(fitted("GradientBoosting"))
    rows = as_rows(ensemble.scorer.columns, [[0, 0, 0, 0, value] for value in (0, np.nan, 1e39)])
    assert ensemble.can_apply(rows).tolist() == [True, True, False]
    assert ensemble.can_predict(rows).tolist() == [True, False, False]


def test_bagged_trees_take_sparse_rows():
    ensemble = read_ensemble(sk.BaggingClassifier(**BAGGED).fit(X, target(X)))
    np.testing.assert_array_equal(ensemble.apply(scipy.sparse.coo_matrix(X)), ensemble.apply(X))


def test_bagging_of_other_estimators_is_refused():
    model = sk.BaggingClassifier(LogisticRegression(), n_estimators=2).fit(X[:, :2], target(X))
    with pytest.raises(TreeLRError, match="BaggingClassifier is made of LogisticRegression"):
        read_ensemble(model)


def test_histogram_categories_in_an_array_match_exactly():
    rows = numbers(nan=0.1)
    rows[:, 1] /= 2
    assert_same_as_user(fitted("HistGradientBoosting", rows, categorical_features=[1]), rows)


def test_histogram_text_in_an_unnamed_array_is_a_text_column():
    table = frame()[["price", "site"]]
    model = estimator("HistGradientBoosting", categorical_features=[1]).fit(table.to_numpy(), target(table))
    assert assert_same_as_user(model, table.to_numpy()).scorer.columns[1].is_text


@pytest.mark.parametrize("empty", [None, ""])
def test_an_empty_string_is_the_empty_category_where_training_had_no_nan(empty):
    table = frame()[["price", "site"]]
    y = target(table)
    table["site"] = pd.Series([empty if site == "q" else site for site in table["site"]], dtype=object)
    assert_same_as_user(estimator("HistGradientBoosting", categorical_features=["site"]).fit(table, y), table)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("left_child", 10**6, "points outside its tree"),
        ("left_child", -5, "points outside its tree"),
        ("right_child", 0, "same node"),
        ("feature", 5, "reads a feature outside"),
        ("threshold", np.nan, "not a number"),
    ],
)
@pytest.mark.parametrize("model", [estimator("GradientBoosting"), sk.BaggingClassifier(**BAGGED)])
def test_damaged_trees_are_refused_before_they_run(model, field, value, message):
    arrays = np.ravel(model.fit(X, target(X)).estimators_)[1].tree_
    state = arrays.__getstate__()
    state["nodes"] = state["nodes"].copy()
    state["nodes"][field][0] = value
    arrays.__setstate__(state)
    with pytest.raises(TreeLRError, match=f"damaged: .*{message}"):
        read_ensemble(model)


@pytest.mark.parametrize(("field", "value"), [("left", 10**6), ("feature_idx", -1), ("bitset_idx", 10**6)])
def test_damaged_histogram_trees_are_refused(field, value):
    model = fitted("HistGradientBoosting", frame())
    for (predictor,) in model._predictors:
        predictor.nodes[field] = value
    with pytest.raises(TreeLRError, match="The model is damaged"):
        read_ensemble(model)


def test_a_model_that_lost_an_attribute_is_refused():
    model = fitted("RandomForest")
    del model.classes_
    with pytest.raises(TreeLRError, match=r"damaged: RandomForestClassifier cannot be read .*classes_"):
        read_ensemble(model)
