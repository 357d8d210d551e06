"""Every model that we train exports, and the graph agrees with it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble

from tests.training.logs import clicks, few_trees
from treelr_export.export.api import to_onnx
from treelr_export.predictor import Predictor
from treelr_export.training.estimators import TreeLRClassifier, TreeLRRegressor

FOREST = ensemble.RandomForestClassifier(4, max_depth=4)
LIGHT = {"n_estimators": 4, "num_leaves": 6, "verbose": -1, "n_jobs": 1}
CASES = {
    "default": ("binary", 500, {}),
    "default classes": ("classes", 390, {}),
    "default values": ("values", 390, {}),
    "l1 on default trees": ("classes", 390, {"head": "l1"}),
    "held out": ("binary", 390, {"head": "l2", "held_out": 0.5}),
    "down-sampled": ("binary", 600, {"trees": FOREST, "head": "none", "negative_rate": 0.5}),
    "no trees": ("classes", 390, {"trees": "none"}),
    "forest alone": ("classes", 390, {"trees": FOREST, "head": "none"}),
    "textbook": ("binary", 390, {"trees": FOREST, "head": "textbook", "ids": ["site"]}),
    "exponential": ("binary", 450, {"trees": ensemble.GradientBoostingClassifier(loss="exponential", n_estimators=4)}),
    "histogram": ("classes", 390, {"trees": ensemble.HistGradientBoostingClassifier(max_iter=3), "head": "l2"}),
    "adaboost": ("classes", 390, {"trees": ensemble.AdaBoostClassifier(n_estimators=4)}),
    "adaboost values": ("values", 390, {"trees": ensemble.AdaBoostRegressor(n_estimators=3)}),
    "bagging": ("binary", 390, {"trees": ensemble.BaggingClassifier(n_estimators=3, max_features=0.7), "head": "l2"}),
    "lightgbm": ("binary", 390, {"trees": LGBMClassifier(**LIGHT), "head": "l2"}),
    "poisson": ("values", 390, {"trees": LGBMRegressor(objective="poisson", **LIGHT), "head": "none"}),
    "catboost": ("binary", 390, {"trees": CatBoostClassifier(4, verbose=0, thread_count=1, allow_writing_files=False)}),
}


def assert_exports(model, X, **options):
    predictor = Predictor(to_onnx(model, X, **options))
    if isinstance(model, TreeLRRegressor):
        np.testing.assert_allclose(predictor.predict(X).ravel(), model.predict(X), atol=1e-4)
    else:
        np.testing.assert_allclose(predictor.predict_proba(X), model.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_exports_with_parity_from_its_pickle(name):
    kind, n_rows, settings = CASES[name]
    X, y = clicks(n_rows + 100)
    X.loc[::7, "site"] = None
    values = y + X["position"] + (X["device"] == "phone") + X["user_ctr"].isna()
    y = {"binary": values > 4, "classes": np.array(["a", "b", "c"])[values // 3 % 3], "values": values}[kind]
    model = (TreeLRRegressor if kind == "values" else TreeLRClassifier)(n_jobs=1, **settings).fit(X[100:], y[100:])
    assert_exports(pickle.loads(pickle.dumps(model)), X)


def test_a_split_on_an_id_is_one_threshold():
    X, y = clicks(4000)
    scorer = TreeLRClassifier(few_trees(), head="l2", held_out=0.3).fit(X, y)._to_source().scorer
    columns = [scorer.forest.features[feature].column for feature in scorer.forest.feature[~scorer.forest.is_leaf]]
    assert any(len(scorer.columns[column].categories or ()) > 200 for column in columns)
    assert scorer.forest.n_thresholds.max() == 1


def test_large_numbers_of_small_spread_export():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"epoch": 1.7e9 + rng.uniform(0, 86_400, 390), "tiny": rng.normal(size=390) * 1e-30})
    y = X["epoch"].rank() / 100 + X["tiny"] * 1e30 + rng.logistic(size=390) > 2
    model = TreeLRClassifier().fit(X, y)
    assert model.model_.terms
    assert_exports(model, X)


def test_float64_input_is_rounded_as_python_rounds_it():
    X, y = clicks(390)
    assert_exports(TreeLRClassifier(LGBMClassifier(**LIGHT), head="l2").fit(X, y), X, dtype="float64")


def test_an_array_with_ids_and_a_time_keeps_its_positions():
    X, y = clicks(390)
    X = X[["hour", "position", "price"]].to_numpy()
    assert_exports(TreeLRClassifier(ids=[1], time=0).fit(X, y), X)
