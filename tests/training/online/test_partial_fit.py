import copy
import pickle

import numpy as np
import pytest

from tests.training.online.streams import clicks, three_classes, trained
from treelr_export import Predictor, TreeLRError, to_onnx
from treelr_export.training.online import head
from treelr_export.training.online.guards import UpdateRefused


def updated(n_rows=3000, **settings):
    return copy.deepcopy(trained()).set_params(**settings).partial_fit(*clicks(1, n_rows))


def contents(value):
    """Plain values that compare equal if two states do."""
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return list(map(contents, value))
    value = getattr(value, "__dict__", value)
    return {key: contents(item) for key, item in value.items()} if isinstance(value, dict) else value


def test_scoring_ignores_the_settings_changes_nothing_and_builds_the_model_once(monkeypatch):
    model, X = updated(), clicks(2, 50)[0]
    state, scores = contents(model.online_), model.predict_proba(X)
    model.set_params(learner="bopr", online_rate=0.5)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), scores)
    monkeypatch.setattr(head, "Correction", None)
    assert np.array_equal(model.predict_proba(X), scores)
    with pytest.raises(TreeLRError, match="updated with the learner 'per-coordinate'"):
        model.partial_fit(X, np.zeros(50, int))
    assert contents(model.online_) == state


def test_a_rate_of_none_returns_to_the_automatic_rate_from_the_current_model():
    model, (X, y) = updated(online_rate=0.02), clicks(2, 6000, drift=1)
    before = model.predict_proba(X)
    model.set_params(online_rate=None).partial_fit(X[:1], y[:1])
    np.testing.assert_allclose(model.predict_proba(X), before, atol=1e-6)
    model.partial_fit(X[1:], y[1:])
    assert model.online_.rate is None
    assert np.square(model.predict_proba(X)[:, 1] - y).mean() < 0.97 * np.square(before[:, 1] - y).mean()


@pytest.mark.parametrize("settings", [{}, {"online_rate": 0.1}, {"learner": "bopr"}])
@pytest.mark.parametrize(("label", "batch"), [(0, 5), (1, 5), (0, 1000)])
def test_a_dead_feed_is_refused_in_batches_of_any_size_and_the_model_is_kept(label, batch, settings):
    model, X = updated(**settings), clicks(2, 1000)[0]
    X.loc[::2, "ad"] = [f"new{k // 4}" for k in range(500)]
    for start in range(0, 1000, batch):
        model.online_ = pickle.loads(pickle.dumps(model.online_))
        state, rows = contents(model.online_), X[start : start + batch]
        try:
            model.partial_fit(rows, [label] * batch)
        except UpdateRefused as error:
            assert "force=True" in str(error)
            break
    assert start < 500 and contents(model.online_) == state
    assert model.partial_fit(rows, [label] * batch, force=True).online_.n_rows == 3000 + start + batch


def test_a_feed_of_one_class_in_three_is_refused():
    with pytest.raises(UpdateRefused, match="One class has 100"):
        copy.deepcopy(trained(three_classes)).partial_fit(three_classes(1, 200)[0], [0] * 200)


def test_ordinary_rows_one_at_a_time_equal_one_call():
    X, y = clicks(2, 300, drift=1)
    model = updated()
    for row in range(300):
        model.partial_fit(X[row : row + 1], y[row : row + 1])
    assert np.array_equal(model.predict_proba(X), updated().partial_fit(X, y).predict_proba(X))


def test_a_category_is_stored_and_scored_only_once_it_is_seen_again():
    X, y = clicks(2, 40)
    X["ad"] = [f"user{k}@mail.example" for k in range(40)]
    model = updated(online_rate=0.05).partial_fit(X, y)
    assert b"mail.example" not in pickle.dumps(model) + to_onnx(model).SerializeToString()

    model = pickle.loads(pickle.dumps(model)).partial_fit(X[:1], y[:1])

    graph = to_onnx(model)
    for saved in (pickle.dumps(model), graph.SerializeToString()):
        assert b"user0@" in saved and b"user1@" not in saved
    again, once, never = Predictor(graph).predict_proba(X.loc[[0, 0, 0]].assign(ad=[*X["ad"][:2], "other"]))[:, 1]
    assert again != once == never


def test_a_feed_that_has_recovered_is_accepted_again():
    model, (X, y) = updated(), clicks(2, 1200)
    with pytest.raises(UpdateRefused):
        for start in range(0, 1000, 10):
            model.partial_fit(X[start : start + 10], [0] * 10)
    for start in range(1000, 1200, 20):
        model.partial_fit(X[start : start + 20], y[start : start + 20])
