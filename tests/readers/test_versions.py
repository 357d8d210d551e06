"""Files that claim another release. `.ci/versions` tests files that other releases really wrote."""

import json
import pickle
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import sklearn
import skops.io
import xgboost
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from treelr_export.cli.main import run

from tests.readers.checking import boosted, forest, leaves, lgbm, numbers, xgb
from tests.releases import needs
from treelr_export import ParityError, Predictor, TreeLRError, to_onnx
from treelr_export.readers.ensembles.common import major_minor
from treelr_export.readers.facts import OpenQuestions
from treelr_export.readers.files.models import load_models

pytestmark = pytest.mark.filterwarnings("ignore")
from_1_8 = needs("scikit-learn", "1.8")

X, y = numbers()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pickled(model, sklearn_version=sklearn.__version__):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sklearn.base.__version__", sklearn_version)
        Path("m.pkl").write_bytes(pickle.dumps(model))
    return "m.pkl"


def as_json(model, version):
    saved = json.loads(model.get_booster().save_raw("json")) | {"version": version}
    Path("m.json").write_text(json.dumps(saved, separators=(",", ":")))
    return "m.json"


def versions(proto):
    facts = Predictor(proto).signature.source["facts"]
    return [(fact["answer"], fact["how"]) for fact in facts if fact["topic"] == "version"]


def assert_scores(proto, rows, scores):
    np.testing.assert_allclose(Predictor(proto).predict_proba(rows)[:, 1], scores, rtol=0, atol=1e-5)


def test_the_summary_and_the_file_name_the_releases_that_saved_the_model(capsys):
    path = pickled(make_pipeline(StandardScaler(), xgb()).fit(X, y), "1.6.dev0")
    assert run([path, "--dtype", "float64", "-o", "m.onnx"]) == 0
    assert versions("m.onnx") == [("saved by scikit-learn 1.6.dev0", "recorded")]
    assert Predictor("m.onnx").signature.source["libraries"]["xgboost"] == xgboost.__version__
    summary = " ".join(capsys.readouterr().out.split())
    assert "saved by scikit-learn 1.6.dev0" in summary and f"saved by XGBoost {xgboost.__version__}, as" in summary


@pytest.mark.parametrize("release", ["scikit-learn 9.0.0", "scikit-learn 1.5.2", "XGBoost 9.0.0", "XGBoost 1.6.2"])
def test_a_newer_or_untested_release_needs_the_users_scores(release):
    library, version = release.split()
    model = (xgb(n_estimators=10) if library == "XGBoost" else forest()).fit(X, y)
    path = as_json(model, list(map(int, version.split(".")))) if library == "XGBoost" else pickled(model, version)
    with pytest.raises(OpenQuestions, match=rf"(?s)Library version. It was saved by {release}.*expect=scores"):
        to_onnx(path, X)
    scores = model.predict_proba(X)[:, 1]
    assert versions(to_onnx(path, X, expect=scores)) == [(f"saved by {release}", "proved")]
    with pytest.raises(ParityError, match=f"A possible cause: It was saved by {release}"):
        to_onnx(path, X, expect=scores * 0.9)


def test_sorted_quantiles_are_refused_even_with_scores():
    model = xgboost.XGBRegressor(n_estimators=2, objective="reg:quantileerror", quantile_alpha=[0.1, 0.9]).fit(
        X, X[:, 0]
    )
    with pytest.raises(TreeLRError, match="sorts each row's quantiles"):
        to_onnx(as_json(model, [3, 4, 1]), X, expect=model.predict(X))


@pytest.mark.skipif(major_minor(lightgbm) < (4, 7), reason="needs LightGBM 4.7")
def test_a_calibrator_over_lightgbm_4_6_reads_probabilities():
    model = CalibratedClassifierCV(lgbm(), cv=2, ensemble=False).fit(X, y)
    (fold,) = model.calibrated_classifiers_
    del fold.estimator._fitted_with_feature_names
    scores = fold.calibrators[0].predict(fold.estimator.predict_proba(X)[:, 1])
    path = pickled(model, "1.7.2")
    assert_scores(to_onnx(path), X, scores)
    assert_scores(to_onnx(pickled(load_models(path))), X, scores)  # as `update` saves it again


@from_1_8
def test_a_multinomial_head_on_two_classes_keeps_its_form():
    trees = lgbm().fit(X, y)
    encoder = OneHotEncoder(handle_unknown="ignore")
    columns = encoder.fit_transform(leaves(trees, X))
    head = LogisticRegression().fit(columns, y)
    head.multi_class = "multinomial"
    assert_scores(to_onnx(pickled((trees, encoder, head), "1.7.2")), X, expit(2 * head.decision_function(columns)))


@from_1_8
@pytest.mark.parametrize("output", ["default", "pandas"])
def test_a_standard_scaler_from_1_7_rounds_float32_rows_as_it_did(output):
    rows = X.astype(np.float32)
    scaler = StandardScaler().set_output(transform=output).fit(rows)
    scaled = ((rows - scaler.mean_).astype(np.float32) / scaler.scale_).astype(np.float32)
    trees = xgb(n_estimators=20).fit(scaled, y)
    model, scores = make_pipeline(scaler, trees), trees.predict_proba(scaled)[:, 1]
    assert np.abs(model.predict_proba(rows)[:, 1] - scores).max() > 1e-3
    path = pickled(model, "1.7.2")
    assert_scores(to_onnx(path, dtype="float32"), rows, scores)
    assert_scores(to_onnx(pickled(load_models(path)), dtype="float32"), rows, scores)


@pytest.mark.parametrize("suffix", ["pkl", "skops"])
@pytest.mark.parametrize(
    "model",
    [FixedThresholdClassifier(boosted(), threshold=0.3), TunedThresholdClassifierCV(boosted(), scoring="f1", cv=2)],
    ids=["fixed", "tuned"],
)
def test_a_decision_threshold_over_boosted_trees_loads_without_trust(model, suffix):
    model.fit(X, y)
    Path(f"m.{suffix}").write_bytes(pickle.dumps(model) if suffix == "pkl" else skops.io.dumps(model))
    labels = Predictor(to_onnx(f"m.{suffix}")).predict(X)
    assert np.array_equal(labels, model.predict(X)) and np.any(labels != model.predict_proba(X).argmax(axis=1))


@pytest.mark.parametrize(("release", "policy"), [("1.7.2", "ignore"), ("1.8.0", "infrequent_if_exist")])
def test_an_encoder_that_warns_treats_unknown_categories_as_its_release_did(release, policy):
    rows = pd.DataFrame({"site": np.where(y, "rare", "common"), "slot": np.where(X[:, 0] > 0, "top", "side")})
    rows.loc[::3, "site"] = "common"
    new_rows = rows.assign(site="unknown")

    def fitted(handle_unknown):
        encoder = OneHotEncoder(handle_unknown=handle_unknown, max_categories=2, sparse_output=False)
        return make_pipeline(encoder, boosted()).fit(rows, y)

    expected = {name: fitted(name).predict_proba(new_rows)[:, 1] for name in ("ignore", "infrequent_if_exist")}
    assert np.abs(expected["ignore"] - expected["infrequent_if_exist"]).max() > 0.01
    model = load_models([pickled(fitted("warn"), release)])
    assert_scores(to_onnx(model, new_rows, expect=expected[policy]), new_rows, expected[policy])
