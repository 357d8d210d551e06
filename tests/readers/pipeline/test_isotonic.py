"""A steep isotonic curve magnifies rounding on a few rows in a thousand, so these score many unseen rows."""

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator

from tests.readers.checking import lgbm, xgb
from treelr_export import Predictor, TreeLRError, to_onnx
from treelr_export.model.float32_links import float32_sigmoid
from treelr_export.predictor.engines import open_session

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(24_000, 4)).astype(np.float32)
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2] + RANDOM.normal(size=len(X))


def calibrated(trees, cuts=(1,), method="isotonic", cv=None):
    y = np.searchsorted(cuts, SIGNAL)
    inner = trees if cv else FrozenEstimator(trees.fit(X[:1000], y[:1000]))
    return CalibratedClassifierCV(inner, method=method, cv=cv).fit(X[1000:4000], y[1000:4000])


@pytest.mark.parametrize(
    ("trees", "options"),
    [
        (xgb(n_estimators=30), {}),
        (xgb(n_estimators=10), {"cv": 2}),
        (xgb(n_estimators=8), {"cuts": (-1, 1)}),
        (xgb(n_estimators=8, multi_strategy="multi_output_tree"), {"cuts": (-1, 1)}),
        (lgbm(n_estimators=30), {}),
    ],
    ids=["binary", "folds", "classes", "vector leaves", "lightgbm"],
)
def test_the_bound_holds_on_unseen_rows(trees, options):
    model = calibrated(trees, **options)
    proto, expected = to_onnx(model, X[:10]), model.predict_proba(X)
    feed = {"X": X.astype(Predictor(proto).signature.dtype)}
    for scores in (Predictor(proto).predict_proba(X), open_session(proto, plugin=False).run(None, feed)[0]):
        np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-6)


def test_the_sigmoid_is_xgboosts_to_the_last_bit():
    trees = xgb(n_estimators=30, max_depth=6).fit(X[:2000], SIGNAL[:2000] > 0)
    margins = trees.predict(X, output_margin=True).astype(np.float64)
    np.testing.assert_array_equal(float32_sigmoid(margins), trees.predict_proba(X)[:, 1])


def test_rounding_that_the_graph_cannot_repeat_is_refused_and_the_advice_works():
    dart = xgb(n_estimators=10, booster="dart", rate_drop=0.3)
    with pytest.raises(TreeLRError, match=r"isotonic curve is so steep.*method='sigmoid'"):
        to_onnx(calibrated(dart))
    model = calibrated(dart, method="sigmoid")
    proto = to_onnx(model, X[:10])
    np.testing.assert_allclose(Predictor(proto).predict_proba(X), model.predict_proba(X), rtol=0, atol=1e-5)
