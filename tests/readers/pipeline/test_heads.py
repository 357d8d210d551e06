"""Trees, an encoder of their leaves, and each kind of head."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from sklearn import linear_model
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import AdaBoostClassifier, RandomTreesEmbedding
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

from tests.readers.checking import boosted, check, forest, leaves, lgbm, numbers, with_holes, xgb
from tests.releases import needs
from treelr_export.errors import TreeLRError
from treelr_export.export.parity.edge_rows import edge_rows
from treelr_export.predictor import Predictor
from treelr_export.readers.read import read_model

pytestmark = pytest.mark.filterwarnings("ignore")


def stack(trees, encoder=None, head=None, n_classes=2, rows=slice(None), labels=None):
    X, y = numbers(n_classes)
    y = y if labels is None else np.asarray(labels)[y]
    encoder, head = encoder or OneHotEncoder(), head or LogisticRegression()
    trees.fit(X, numbers(n_classes)[1])
    head.fit(encoder.fit_transform(leaves(trees, X[rows])), y[rows])
    return trees, encoder, head


def scores(parts, X):
    trees, encoder, head = parts
    return getattr(head, "predict_proba", head.predict)(encoder.transform(leaves(trees, X)))


@pytest.mark.parametrize(("make", "n_classes"), [(xgb, 2), (lgbm, 3), (boosted, 3), (forest, 2)])
def test_each_library_folds_with_a_logistic_head(make, n_classes):
    parts = stack(make(), n_classes=n_classes)
    X = with_holes(numbers(n_classes)[0])
    parts[1].set_params(handle_unknown="ignore")
    check(parts, X, scores(parts, X), sample=True)


def test_catboost_folds_with_a_logistic_head():
    X, y = numbers()
    trees = CatBoostClassifier(iterations=3, depth=3, thread_count=1, verbose=0, allow_writing_files=False).fit(X, y)
    encoder = OneHotEncoder()
    encoded = encoder.fit_transform(trees.calc_leaf_indexes(X))
    head = LogisticRegression().fit(encoded, y)
    check([head, trees, encoder], X, head.predict_proba(encoded))


def test_parts_are_found_under_any_keys_in_any_order_beside_notes():
    trees, encoder, head = parts = stack(xgb())
    model = {"z": [head, {"deep": (encoder,)}], "auc": 0.8, "features": pd.Index(["a", "b"]), "on": date.min, 3: trees}
    export = check(model, numbers()[0], scores(parts, numbers()[0]), ignore="auc", missing=np.nan)
    assert export.source.unused == ("features", "on", "auc")
    assert [line.partition(":")[0] for line in export.source.description] == [
        "XGBClassifier",
        "OneHotEncoder",
        "LogisticRegression",
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"handle_unknown": "ignore", "drop": "first"},
        {"handle_unknown": "ignore", "drop": "if_binary", "sparse_output": False, "dtype": np.float32},
        {"handle_unknown": "ignore", "min_frequency": 4},
        {"handle_unknown": "infrequent_if_exist", "min_frequency": 4, "drop": "first"},
        {"handle_unknown": "warn", "max_categories": 3},
        {"handle_unknown": "infrequent_if_exist", "max_categories": 1, "categories": [np.arange(64)] * 3},
        {"categories": [np.arange(64)] * 3, "drop": [3, 4, 5]},
    ],
    ids=str,
)
def test_every_encoder_setting_with_leaves_that_it_never_saw(options):
    parts = stack(forest(max_depth=5), OneHotEncoder(**options), rows=slice(40))
    check(parts, numbers()[0], scores(parts, numbers()[0]))


def test_a_strict_encoder_is_still_judged_on_rows_with_unseen_leaves_and_is_left_unchanged():
    parts = stack(forest(n_estimators=8, max_depth=6), rows=slice(30))
    X = numbers()[0]
    with pytest.raises(ValueError, match="unknown categories"):
        scores(parts, X)
    check(parts, X[:30], scores(parts, X[:30]))
    source = read_model(parts)
    assert source.reference(edge_rows(source.scorer)).scored.mean() > 0.8
    assert parts[1].handle_unknown == "error"


def test_leaf_ids_held_as_text():
    X, y = numbers()
    trees, encoder = forest().fit(X, y), OneHotEncoder()
    encoded = encoder.fit_transform(trees.apply(X).astype(str))
    head = LogisticRegression().fit(encoded, y)
    check((trees, encoder, head), X, head.predict_proba(encoded))


@pytest.mark.parametrize(
    ("head", "n_classes"),
    [
        (linear_model.LogisticRegressionCV(Cs=2, cv=2), 3),
        (SGDClassifier(loss="log_loss", alpha=0.01, random_state=0), 3),
        (SGDClassifier(loss="modified_huber", alpha=0.1, random_state=0), 2),
        (SGDClassifier(loss="modified_huber", alpha=0.1, random_state=0), 3),
        (OneVsRestClassifier(LogisticRegression()), 2),
        (OneVsRestClassifier(LogisticRegression()), 3),
        (CalibratedClassifierCV(LinearSVC(), cv=2), 2),
        (CalibratedClassifierCV(LogisticRegression(), method="isotonic", cv=2), 3),
        (CalibratedClassifierCV(OneVsRestClassifier(LinearSVC()), ensemble=False, cv=2), 3),
        (GridSearchCV(LogisticRegression(), {"C": [0.1, 1]}, cv=2), 2),
        (make_pipeline(MaxAbsScaler(), LogisticRegression()), 2),
        (linear_model.Ridge(), 3),
        (linear_model.PoissonRegressor(), 3),
    ],
    ids=lambda value: " ".join(str(value).split())[:60],
)
def test_each_head(head, n_classes):
    parts = stack(xgb(n_estimators=2), head=head, n_classes=n_classes)
    X = numbers(n_classes)[0]
    check(parts, X, scores(parts, X), sample=True)


def test_centred_leaf_columns_and_a_sparsified_head():
    head = make_pipeline(StandardScaler(), SGDClassifier(loss="log_loss", penalty="l1", alpha=0.02, random_state=0))
    parts = stack(xgb(), OneHotEncoder(sparse_output=False), head)
    head[-1].sparsify()
    check(parts, numbers()[0], scores(parts, numbers()[0]), sample=True)


def test_text_classes_are_the_labels():
    parts = stack(lgbm(), n_classes=3, labels=["low", "mid", "high"])
    X = numbers(3)[0]
    predictor = Predictor(check(parts, X, scores(parts, X)).proto)
    assert predictor.predict(X).tolist() == parts[2].predict(parts[1].transform(leaves(parts[0], X))).tolist()


@pytest.mark.parametrize(
    ("trees", "method", "n_classes"),
    [
        (xgb(), "sigmoid", 2),
        (lgbm(), "isotonic", 3),
        (forest(), "isotonic", 2),
        (forest(), "sigmoid", 3),
        (boosted(loss="exponential"), "sigmoid", 2),
        (AdaBoostClassifier(n_estimators=4, random_state=0), "sigmoid", 3),
        pytest.param(boosted(), "temperature", 2, marks=needs("scikit-learn", "1.8")),
        pytest.param(xgb(), "temperature", 3, marks=needs("scikit-learn", "1.8")),
    ],
    ids=lambda value: str(value).partition("(")[0],
)
def test_calibrated_folds_of_trees_join_into_one_forest(trees, method, n_classes):
    X, y = numbers(n_classes)
    model = CalibratedClassifierCV(trees, method=method, cv=2).fit(X, y)
    check(model, X, model.predict_proba(X), sample=True)


def test_calibration_of_a_frozen_pipeline():
    X, y = numbers()
    inner = make_pipeline(RandomTreesEmbedding(3, max_depth=3, random_state=0), LogisticRegression()).fit(X, y)
    model = CalibratedClassifierCV(FrozenEstimator(inner)).fit(X, y)
    check(model, X, model.predict_proba(X))


def test_one_vs_rest_of_trees():
    X, y = numbers(3)
    model = OneVsRestClassifier(forest()).fit(X, y)
    check(model, X, model.predict_proba(X))


def test_an_embedding_brings_its_own_encoder():
    X, y = numbers()
    trees = RandomTreesEmbedding(3, max_depth=3, random_state=0).fit(X)
    head = LogisticRegression().fit(trees.transform(X), y)
    check((trees, head), X, head.predict_proba(trees.transform(X)))


def test_parts_of_different_runs_are_refused_by_name():
    trees, encoder, head = stack(xgb())
    other_trees, other_encoder, other_head = stack(xgb(max_depth=4))
    with pytest.raises(TreeLRError, match=r"OneHotEncoder was fitted on leaf \d+.* of tree 0, but that tree has no"):
        read_model((other_trees, encoder, head))
    with pytest.raises(TreeLRError, match=r"LogisticRegression was fitted on \d+ columns, but the parts before it"):
        read_model((trees, encoder, other_head))
    with pytest.raises(TreeLRError, match="fitted on 4 columns, but the XGBClassifier has 2 trees"):
        read_model((stack(xgb(n_estimators=2))[0], encoder, head))
    with pytest.raises(TreeLRError, match=r"2 sets of trees \(XGBClassifier '0', XGBClassifier '1'\)"):
        read_model((trees, other_trees, other_encoder, head))


def test_unfitted_empty_and_incomplete_models_get_one_message():
    trees, encoder, head = stack(forest())
    for model, message in [
        ((forest(), encoder, head), "The RandomForestClassifier is not fitted"),
        ((trees, OneHotEncoder(), head), "The OneHotEncoder is not fitted"),
        ((trees, encoder, LogisticRegression()), "The LogisticRegression is not fitted"),
        (make_pipeline(StandardScaler(), forest()), "The StandardScaler is not fitted"),
        (CalibratedClassifierCV(forest()), "The CalibratedClassifierCV is not fitted"),
        (GridSearchCV(forest(), {}), "The GridSearchCV is not fitted"),
        ({}, "no supported trees, and nothing fitted in its dict"),
        (None, "no supported trees"),
        ((encoder, head), "no supported trees, only OneHotEncoder, LogisticRegression"),
        ((trees, encoder), "a OneHotEncoder, but no linear head"),
        (stack(forest(), head=LinearSVC()), "The LinearSVC gives no probabilities"),
        (RandomTreesEmbedding(2).fit(numbers()[0]), "RandomTreesEmbedding cannot be exported alone"),
    ]:
        with pytest.raises(TreeLRError, match=message):
            read_model(model)
