"""Files of format version 2: kernel tables with row tables, metadata with X_int and a threshold, and both pickles."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from treelr_export.cli.main import run

from tests.releases import needs
from treelr_export import Predictor, verify
from treelr_export.graph.metadata import load_model
from treelr_export.predictor.engines import every_engine

FOLDER = Path(__file__).parent / "version-2"
ROWS = pd.read_csv(FOLDER / "rows.csv")  # with the scores that each model gave when it was stored
COLUMNS = {"model": ["a", "b", "site", "ad"], "updated": ["a", "b"]}  # a TreeLRClassifier, and a user's three parts

pytestmark = pytest.mark.filterwarnings("ignore:.*older version of XGBoost")


@pytest.mark.parametrize("name", ["model", "ids", "updated", "calibrated"])
def test_a_stored_graph_runs_on_every_engine(name):
    proto, expected = load_model(FOLDER / f"{name}.onnx"), ROWS["model" if name == "ids" else name]
    predictor, engines = Predictor(proto), every_engine(proto)
    assert predictor.engine == "kernel"
    for engine in (predictor.run, engines["onnxruntime tree operator"], engines["kernel blocks"]):
        outputs = engine(ROWS)
        np.testing.assert_allclose(outputs["probabilities"][:, 1], expected, atol=1e-6)
        assert outputs["label"].tolist() == (expected > (0.3 if name == "ids" else 0.5)).tolist()


@needs("scikit-learn", "1.9")
@needs("xgboost", "3.2")
@pytest.mark.parametrize("name", COLUMNS)
def test_a_stored_model_scores_verifies_and_goes_on_learning(name, tmp_path):
    path = FOLDER / f"{name}.pkl"
    scores = pickle.loads(path.read_bytes()).predict_proba(ROWS[COLUMNS[name]])
    np.testing.assert_allclose(scores[:, 1], ROWS[name], atol=1e-6)
    assert verify(path, path.with_suffix(".onnx")).worst_error < 1e-5
    assert (
        run(["update", str(path), str(FOLDER / "rows.csv"), "--target", "click", "-o", str(tmp_path / "new.pkl")]) == 0
    )
