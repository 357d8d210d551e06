"""Two exported models for the scoring tests: one with missing values, one with text columns."""

from functools import cache

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier

from treelr_export import to_onnx

CITIES = ["Oslo", "NA", "Zürich", "東京", "🎉", " padded", "=1+1", "007"]


@cache
def numeric():
    """(fitted model, its rows)"""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 3)), columns=["unit price", "age", "a.b"])
    frame = frame.mask((rng.random(frame.shape) < 0.2) & [True, True, False])
    return _fit(frame, (frame.fillna(1).sum(axis=1) > 0.5).astype(int))


@cache
def with_text():
    rng = np.random.default_rng(1)
    city = rng.integers(-1, len(CITIES), 600)
    frame = pd.DataFrame({"price": rng.normal(size=600), "city": pd.Categorical.from_codes(city, CITIES)})
    return _fit(frame, np.where(frame.price + rng.normal(size=len(CITIES) + 1)[city] * 2 > 0, "yes", "nö"))


def _fit(frame, y):
    options = {"min_data_per_group": 5, "cat_smooth": 1, "n_jobs": 1, "verbose": -1}
    return LGBMClassifier(n_estimators=6, num_leaves=8, **options).fit(frame, y), frame


@cache
def onnx_bytes(make, **options):
    return to_onnx(make()[0], **options).SerializeToString()
