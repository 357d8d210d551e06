import json
import math

import numpy as np
import pytest
from sklearn import metrics as sk

from treelr_export.training import metrics


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_weighted_figures_with_ties_match_scikit_learn(n_classes, seed):
    rng = np.random.default_rng(seed)
    y, weights = rng.integers(n_classes, size=300), rng.random(300)
    p = rng.integers(1, 5, (300, n_classes)) + np.eye(n_classes)[y]
    p /= p.sum(axis=1, keepdims=True)
    rates = np.tile(np.bincount(y, weights) / weights.sum(), (300, 1))

    actual = metrics.measure(y, p, weights)

    loss = sk.log_loss(y, p, sample_weight=weights)
    assert actual.log_loss == pytest.approx(loss)
    assert actual.ne == pytest.approx(loss / sk.log_loss(y, rates, sample_weight=weights))
    scores = p[:, 1] if n_classes == 2 else p
    assert actual.auc == pytest.approx(sk.roc_auc_score(y, scores, sample_weight=weights, multi_class="ovr"))


def test_calibration_is_expected_over_observed():
    assert metrics.calibration([1, 0, 0, 0], [0.5, 0.5, 0.5, 0.5]) == 2
    assert metrics.calibration([0, 1, 2, 2], [[0.25, 0.375, 0.375]] * 4) == 1.5


def test_one_class_gives_nan_and_valid_json():
    actual = metrics.measure([0, 0], [0.1, 0.2])
    assert math.isnan(actual.ne) and math.isnan(actual.auc) and math.isnan(actual.calibration)
    assert json.loads(json.dumps(actual.to_dict(), allow_nan=False))["auc"] is None
