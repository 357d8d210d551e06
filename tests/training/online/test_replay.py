import json

import numpy as np
import pandas as pd
import pytest

from tests.training.online.streams import clicks, small_trees
from treelr_export.errors import TreeLRError
from treelr_export.training.estimators import TreeLRClassifier
from treelr_export.training.metrics import normalized_entropy
from treelr_export.training.online.learners import LEARNERS
from treelr_export.training.online.replay import replay

MODEL = TreeLRClassifier(small_trees(), head="none", n_jobs=1)


def test_fresh_models_beat_a_frozen_one_and_none_sees_the_rows_that_it_scores():
    days = [clicks(day, 1500, drift=max(day - 1, 0) / 2) for day in range(6)]
    X, y = pd.concat([X for X, _ in days], ignore_index=True), np.concatenate([y for _, y in days])
    times = pd.date_range("2024-01-01", periods=6).repeat(1500)
    order = np.argsort(-times.day, kind="stable")

    result = replay(MODEL, X.iloc[order], np.array(["no", "yes"])[y[order]], times[order], n_periods=8)

    assert result.periods == ("2024-01-03", "2024-01-04", "2024-01-05", "2024-01-06")
    assert result.n_train_rows == 3000 and result.n_rows == (1500,) * 4
    assert list(result.ne) == ["frozen", *LEARNERS, "retrained"]
    frozen = MODEL.fit(X[:3000], y[:3000]).predict_proba(X[3000:])
    assert result.overall["frozen"] == pytest.approx(normalized_entropy(y[3000:], frozen))
    assert [values[0] for values in result.ne.values()] == pytest.approx([result.ne["frozen"][0]] * 8, rel=1e-5)
    assert all(ne < result.overall["frozen"] for name, ne in result.overall.items() if name != "frozen")
    assert result.ne_by_age[0] == 1 < result.ne_by_age[1] < result.ne_by_age[3]
    assert json.dumps(result.to_dict(), allow_nan=False) and "2024-01-06" in str(result)


def test_too_few_times_are_named():
    with pytest.raises(TreeLRError, match="500 rows at 2 distinct times"):
        replay(MODEL, *clicks(0, 500), np.arange(500) % 2)
