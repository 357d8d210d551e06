"""What users stored with a release opens in every later one. Add a folder for a new format; never rewrite one."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from treelr_export import Predictor, to_onnx
from treelr_export.engines import every_engine
from treelr_export.files.models import load_models
from treelr_export.graph.signature import Signature, load_model
from treelr_export.inputs import to_rows

FOLDER = Path(__file__).parent / "version-1"
ROWS = pd.read_csv(FOLDER / "rows.csv")  # with the scores that each model gave when it was stored


@pytest.mark.parametrize("name", ["model", "sets"])
def test_a_stored_graph_runs_on_every_engine(name):
    proto = load_model(FOLDER / f"{name}.onnx")
    signature, engines = Signature.of(proto), every_engine(proto)
    assert {"kernel blocks", "kernel walk"} <= set(engines)
    for engine in engines.values():
        scores = engine(to_rows(ROWS, names=signature.names, text=signature.text))["probabilities"]
        np.testing.assert_allclose(scores[:, 1], ROWS[name], atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*older version of XGBoost")
def test_a_stored_estimator_scores_and_exports_with_its_online_state():
    model = load_models([FOLDER / "model.pkl"])
    for scorer in (model, Predictor(to_onnx(model))):
        np.testing.assert_allclose(scorer.predict_proba(ROWS.iloc[:, :-2])[:, 1], ROWS["model"], atol=1e-6)
