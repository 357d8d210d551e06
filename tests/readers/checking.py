"""Small data, and the check that every test here makes of an export."""

from functools import cache

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from xgboost import XGBClassifier

from treelr_export.export.pipeline import GraphOptions, export_model, wanted_outputs
from treelr_export.predictor import Predictor
from treelr_export.readers.options import read_options


@cache
def numbers(n_classes=2, n_rows=400):
    """Columns of very different scales, two of them with few values, so that rows sit on thresholds."""
    random = np.random.default_rng(n_classes)
    X = random.normal(size=(n_rows, 4))
    signal = X[:, 0] + X[:, 1] * X[:, 2] + X[:, 3] + random.normal(size=n_rows) / 2
    X = np.column_stack([X[:, 0], np.round(X[:, 1] * 2), X[:, 2] * 30 + 100, np.round(np.exp(X[:, 3]), 1)])
    return X, np.searchsorted(np.quantile(signal, np.arange(1, n_classes) / n_classes), signal)


def with_holes(X, value=np.nan):
    return np.where(np.random.default_rng(1).random(X.shape) < 0.15, value, X)


@cache
def clicks(n_rows=500):
    random = np.random.default_rng(7)
    site = random.choice(["news", "mail", "shop", "é 😀", "007", "rare"], n_rows, p=[0.3, 0.25, 0.2, 0.14, 0.1, 0.01])
    frame = pd.DataFrame(
        {
            "price": random.gamma(2, 10, n_rows),
            "site": np.where(random.random(n_rows) < 0.1, None, site),
            "age": np.where(random.random(n_rows) < 0.15, np.nan, random.integers(18, 70, n_rows)),
            "slot": random.choice([3, 10, 11, 250], n_rows),
            "note": [f"row {row}" for row in range(n_rows)],
        }
    ).astype({"site": "str"})
    frame["site"] = frame.site.replace("None", np.nan)
    signal = frame.price / 15 + frame.site.isin(["mail", "007"]) * 2 - frame.age.fillna(90) / 30 + (frame.slot == 10)
    return frame, (signal + random.normal(size=n_rows) / 2 > 0.6).to_numpy(int)


def xgb(**options):
    return XGBClassifier(**{"n_estimators": 4, "max_depth": 3, "n_jobs": 1} | options)


def lgbm(**options):
    return LGBMClassifier(**{"n_estimators": 4, "num_leaves": 6, "n_jobs": 1, "verbose": -1} | options)


def forest(**options):
    return RandomForestClassifier(**{"n_estimators": 3, "max_depth": 4, "random_state": 0} | options)


def boosted(**options):
    return GradientBoostingClassifier(**{"n_estimators": 4, "random_state": 0} | options)


def leaves(trees, X):
    ids = trees.predict(X, pred_leaf=True) if isinstance(trees, LGBMClassifier) else trees.apply(X)
    return ids.reshape(X.shape[0], -1)


def check(model, X, scores, *, sample=False, **options):
    """Export with parity on edge rows, then compare the file with `scores`, which the test computed for `X` itself."""
    graph = GraphOptions(options.get("dtype"), wanted_outputs(leaves=options.pop("leaves", False)), golden=False)
    export = export_model(model, read_options(X if sample or "expect" in options else None, **options), graph)
    predictor = Predictor(export.proto)
    got = predictor.predict(X) if predictor.signature.classes is None else predictor.predict_proba(X)
    scale = np.abs(scores).max() if predictor.signature.classes is None else 1
    np.testing.assert_allclose(got.reshape(np.shape(scores)), scores, rtol=0, atol=1e-5 * scale)
    return export
