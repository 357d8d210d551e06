"""Trees with no head, through the whole export: parity on edge rows for every engine, then the user's table."""

import numpy as np
import pytest
import scipy.sparse
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier
from sklearn.tree import DecisionTreeClassifier

from tests.strategies import estimator, frame, numbers, target
from treelr_export import Predictor, to_onnx

X, TABLE = numbers(nan=0.1, zeros=0.2), frame(nan=0.1)
CASES = {
    "gradient boosting": (estimator("GradientBoosting", loss="exponential"), numbers(), 2),
    "forest with NaN": (estimator("RandomForest"), X, 3),
    "adaboost": (AdaBoostClassifier(n_estimators=4, random_state=0), numbers(), 3),
    "bagging": (BaggingClassifier(DecisionTreeClassifier(max_depth=3), 3, max_features=3, random_state=0), X, 2),
    "histogram categories": (estimator("HistGradientBoosting"), TABLE.drop(columns="user"), 2),
    "xgboost categories": (estimator("XGB", booster="dart", rate_drop=0.3), TABLE, 3),
    "xgboost missing": (estimator("XGB", missing=3, num_parallel_tree=2), X, 2),
    "xgboost sparse": (estimator("XGB"), scipy.sparse.csr_matrix(X), 2),
    "lightgbm categories": (estimator("LGBM", zero_as_missing=True), TABLE, 2),
    "lightgbm one-leaf trees": (estimator("LGBM", min_child_samples=1000), X, 2),
    "catboost": (estimator("CatBoost", grow_policy="Lossguide", nan_mode="Max"), X, 3),
}


@pytest.mark.parametrize("case", CASES)
def test_the_file_scores_as_the_library_does(case):
    model, rows, n_classes = CASES[case]
    model.fit(rows, target(X if scipy.sparse.issparse(rows) else rows, n_classes))
    scores = Predictor(to_onnx(model, rows)).predict_proba(rows)
    np.testing.assert_allclose(scores, model.predict_proba(rows), atol=1e-5, rtol=0)
