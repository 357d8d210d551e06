"""What users stored with a release opens in every later one. Add a folder for a new format; never rewrite one."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
import xgboost
from treelr_export.cli.main import run

from treelr_export import Predictor, to_onnx, verify
from treelr_export.data.frames import to_rows
from treelr_export.graph.metadata import Signature, load_model
from treelr_export.predictor.engines import every_engine
from treelr_export.readers.ensembles.common import major_minor
from treelr_export.readers.files.models import load_models

FOLDER = Path(__file__).parent / "version-1"
ROWS = pd.read_csv(FOLDER / "rows.csv")  # with the scores that each model gave when it was stored
MORE_ROWS = pd.read_csv(FOLDER / "more-rows.csv")  # the same; `*_again` is after an update from these very rows
DRIFTED_ROWS = pd.read_csv(FOLDER / "drifted-rows.csv")
COLUMNS = {
    "drifted": DRIFTED_ROWS[["a", "site", "slot"]],  # a TreeLRClassifier whose updates moved scores by up to 0.7
    "model": ROWS.iloc[:, :-2],  # a TreeLRClassifier with online state
    "updated": MORE_ROWS[["a", "b"]],  # a user's (trees, encoder, head), updated
    "placeholder": MORE_ROWS[["a", "b"]],  # the same in a class of the user's that was never imported
    "regressor": MORE_ROWS[["a", "b", "site", "slot"]],
}
SCORES = {**ROWS, **MORE_ROWS, **DRIFTED_ROWS}

pytestmark = pytest.mark.filterwarnings("ignore:.*older version of XGBoost")
no_older_libraries = pytest.mark.skipif(
    major_minor(xgboost) < (3, 2) or major_minor(sklearn) < (1, 9), reason="newer releases saved the pickles"
)


def scores(model, name):
    return model.predict(COLUMNS[name]) if name == "regressor" else model.predict_proba(COLUMNS[name])[:, 1]


@pytest.mark.parametrize("name", ["model", "sets"])
def test_a_stored_graph_runs_on_every_engine(name):
    proto = load_model(FOLDER / f"{name}.onnx")
    signature, engines = Signature.of(proto), every_engine(proto)
    assert {"kernel blocks", "kernel walk"} <= set(engines)
    for engine in engines.values():
        scores = engine(to_rows(ROWS, names=signature.names, text=signature.text))["probabilities"]
        np.testing.assert_allclose(scores[:, 1], ROWS[name], atol=1e-6)


@no_older_libraries
@pytest.mark.parametrize("name", COLUMNS)
def test_a_stored_model_scores_and_exports_as_it_did(name):
    path = FOLDER / f"{name}.pkl"
    for model in (pickle.loads(path.read_bytes()), load_models([path]), Predictor(to_onnx(path))):
        np.testing.assert_allclose(scores(model, name), SCORES[name], atol=1e-6)


@no_older_libraries
@pytest.mark.parametrize("name", COLUMNS)
def test_a_stored_graph_verifies_against_its_stored_model(name):
    assert verify(FOLDER / f"{name}.pkl", FOLDER / f"{name}.onnx").worst_error < 1e-5


@no_older_libraries
@pytest.mark.parametrize("name", ["updated", "placeholder"])
def test_a_stored_model_goes_on_learning_as_it_would_have(name, tmp_path):
    output = tmp_path / "again.pkl"
    assert (
        run(["update", str(FOLDER / f"{name}.pkl"), str(FOLDER / "more-rows.csv"), "-o", str(output), "--force"]) == 0
    )
    for model in (load_models([output]), Predictor(output.with_suffix(".onnx"))):
        np.testing.assert_allclose(scores(model, name), SCORES[f"{name}_again"], atol=1e-6)


@no_older_libraries
@pytest.mark.parametrize("name", ["model", "drifted"])
def test_a_stored_estimator_can_be_updated(name, tmp_path):
    stored, rows, output = FOLDER / f"{name}.pkl", tmp_path / "rows.csv", tmp_path / "again.pkl"
    X, before = COLUMNS[name], load_models([stored])
    X.assign(click=before.classes_[np.arange(len(X)) % 2]).to_csv(rows, index=False)
    assert run(["update", str(stored), str(rows), "--target", "click", "-o", str(output), "--force"]) == 0
    assert load_models([output]).online_.n_rows == before.online_.n_rows + len(X)


def test_a_stored_predictor_scores_as_it_did():
    predictor = pickle.loads((FOLDER / "predictor.pkl").read_bytes())
    assert (predictor.engine, predictor.threads) == ("kernel", 2)
    np.testing.assert_allclose(scores(predictor, "regressor"), SCORES["regressor"], atol=1e-6)
