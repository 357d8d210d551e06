"""The output `label` against the model's own `predict`."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import BaggingClassifier, GradientBoostingClassifier, RandomForestClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.tree import DecisionTreeClassifier

from treelr_export import ParityError, Predictor, to_onnx, verify
from treelr_export.batch import score_file
from treelr_export.export import pipeline
from treelr_export.graph.metadata import metadata
from treelr_export.predictor.engines import open_session
from treelr_export.predictor.inspect import inspect

RNG = np.random.default_rng(0)
X = RNG.integers(0, 12, (1500, 2)).astype(np.float32)
Y = np.where(X[:, 0] + RNG.normal(0, 6, len(X)) > 6, "yes", "no")


def fitted(model, y=Y):
    return model.fit(X[:60], y[:60])


def assert_labels(proto, expected):
    predictor = Predictor(proto)
    assert predictor.predict(X).tolist() == predictor.run(X)["label"].tolist() == expected.tolist()
    for plugin in (False, True):
        assert open_session(proto, plugin=plugin).run(["label"], {"X": X})[0].tolist() == expected.tolist()


@pytest.mark.parametrize("options", [{}, {"plain": True}, {"margin": True}])
def test_the_threshold_decides_the_label_on_every_route(options):
    model = fitted(FixedThresholdClassifier(GradientBoostingClassifier(n_estimators=5), threshold=0.4))
    assert (model.predict(X) != model.estimator_.predict(X)).any()
    assert_labels(to_onnx(model, **options), model.predict(X))


@pytest.mark.parametrize(
    ("threshold", "positive"), [(0.3, "yes"), (0.30000000000000004, "yes"), (0.9, "no"), (0.7, "no")]
)
def test_votes_that_equal_the_threshold_go_where_the_model_sends_them(threshold, positive):
    forest = RandomForestClassifier(10, random_state=0)
    model = fitted(FixedThresholdClassifier(forest, threshold=threshold, pos_label=positive))
    assert np.isclose(model.predict_proba(X)[:, int(positive == "yes")], threshold).any()
    proto = to_onnx(model)
    assert_labels(proto, model.predict(X))
    verify(model, proto, X)


def test_tied_votes_of_many_classes_go_to_the_first():
    model = fitted(BaggingClassifier(random_state=0), np.arange(60) % 4)
    ranked = np.sort(model.predict_proba(X))
    assert (ranked[:, -1] == ranked[:, -2]).any()
    assert_labels(to_onnx(model), model.predict(X))


def test_a_margin_of_zero_goes_where_gradient_boosting_sends_it():
    model = GradientBoostingClassifier(n_estimators=2).fit([[0, 0], [0, 0], [5, 0], [9, 0]], [0, 1, 0, 1])
    assert (model.decision_function(X) == 0).any()
    assert_labels(to_onnx(model), model.predict(X))


def test_only_a_file_with_a_threshold_has_the_new_format_version():
    model = fitted(DecisionTreeClassifier(max_depth=2))
    usual, stated = to_onnx(model), to_onnx(model, threshold=0.25)
    assert [json.loads(metadata(proto)["treelr.format"])["version"] for proto in (usual, stated)] == [1, 2]
    assert "yes where its probability is at least 0.25, else no" in str(inspect(stated))
    assert inspect(stated).to_dict()["decision"] == {"threshold": 0.25, "inclusive": True}
    with pytest.raises(ParityError, match="other options"):
        verify(model, stated)


@pytest.mark.parametrize("spoil", [lambda _: None, lambda decision: decision._replace(inclusive=False)])
def test_a_graph_with_another_rule_is_caught(monkeypatch, spoil):
    def build_model(scorer, build_model=pipeline.build_model, **options):
        return build_model(replace(scorer, decision=spoil(scorer.decision)), **options)

    monkeypatch.setattr(pipeline, "build_model", build_model)
    with pytest.raises(ParityError, match="gives other labels"):
        to_onnx(fitted(FixedThresholdClassifier(RandomForestClassifier(10, random_state=0), threshold=0.3)))


def test_a_predict_that_the_reader_missed_is_refused_and_the_advice_works():
    model = fitted(GradientBoostingClassifier(n_estimators=5))
    model.predict = lambda rows: np.where(model.predict_proba(rows)[:, 1] >= 0.4, "yes", "no")
    with pytest.raises(ParityError, match=r"(?s)other labels.*threshold"):
        to_onnx(model)
    assert_labels(to_onnx(model, threshold=0.4), model.predict(X))


def test_a_scored_table_has_the_labels_of_predict(tmp_path):
    model = fitted(FixedThresholdClassifier(GradientBoostingClassifier(n_estimators=5), threshold=0.4))
    pd.DataFrame(X, columns=["x0", "x1"]).to_csv(tmp_path / "rows.csv", index=False)
    score_file(to_onnx(model), tmp_path / "rows.csv", tmp_path / "scores.csv")
    assert pd.read_csv(tmp_path / "scores.csv").label.tolist() == model.predict(X).tolist()
