"""Seeded click streams, and small models fitted on them."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

from treelr_export.training.estimators import TreeLRClassifier

EFFECTS = np.random.default_rng(99).normal(size=40) * 0.7


def clicks(seed, n_rows, *, drift=0.0, shift=-1.5):
    """With drift, the price matters less and ads 20 to 39 appear."""
    rng = np.random.default_rng(seed)
    price, hour, ad = rng.normal(size=n_rows), rng.integers(0, 24, n_rows), rng.integers(0, 40 if drift else 20, n_rows)
    margin = shift + (1 - drift / 2) * price + 0.8 * (hour > 17) + EFFECTS[ad] + drift * (hour < 6)
    X = pd.DataFrame({"price": price.round(3), "hour": hour, "ad": [f"ad{k}" for k in ad]})
    return X, (rng.random(n_rows) < expit(margin)).astype(int)


def three_classes(seed, n_rows, **options):
    X, y = clicks(seed, n_rows, **options)
    return X, np.where(y, 2, clicks(seed, n_rows, shift=0.5, **options)[1])


class Exportable:
    """An `OnlineHead`, as `to_onnx` takes it."""

    def __init__(self, head):
        self.source = head.to_source()

    def _to_source(self):
        return self.source


def small_trees():
    return XGBClassifier(n_estimators=15, max_depth=3, n_jobs=1)


@cache
def trained(stream=clicks):
    """Shared between tests: copy it before changing it."""
    X, y = stream(0, 4000)
    return TreeLRClassifier(small_trees(), head="l2", C=0.05, n_jobs=1).fit(X, pd.Series(y, name="click"))


@cache
def users_parts():
    X, y = clicks(0, 2000)
    X = X[["price", "hour"]]
    trees = GradientBoostingClassifier(n_estimators=8, random_state=0).fit(X, y)
    leaves = trees.apply(X)[:, :, 0]
    encoder = OneHotEncoder().fit(leaves)
    return trees, encoder, LogisticRegression(C=0.1).fit(encoder.transform(leaves), y)
