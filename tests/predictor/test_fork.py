import os
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
from xgboost import XGBClassifier

from treelr_export import to_onnx

# The children leave through the interpreter's own exit, where a session would wait for threads that are gone.
FORKS = """
import gc, os, signal, sys, numpy as np, pandas as pd
from treelr_export import Predictor

X, expected = pd.read_pickle("rows.pkl"), np.load("expected.npy")

def check(predictor):
    np.testing.assert_allclose(predictor.run(X)["probabilities"], expected, atol=1e-6)

predictors = [Predictor(name, threads) for name in ("kernel.onnx", "plain.onnx") for threads in (1, 3, 3)]
for predictor in predictors[1::3]:
    check(predictor)
for generation in range(2):
    child = os.fork()
    signal.alarm(60)
    for predictor in predictors:
        check(predictor)
    if child:
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
del predictors, predictor
gc.collect()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_predictors_score_in_a_child_and_a_grandchild_and_let_them_exit(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=7000), "site": pd.Categorical(rng.choice(["a", "b", "c"], 7000))})
    model = XGBClassifier(n_estimators=3, max_depth=2, enable_categorical=True, n_jobs=1)
    model.fit(X, X["x"] + (X["site"] == "b") > 0.5)
    onnx.save(to_onnx(model, margin=True), tmp_path / "kernel.onnx")  # with nodes before and after the kernel
    onnx.save(to_onnx(model, plain=True), tmp_path / "plain.onnx")
    X.to_pickle(tmp_path / "rows.pkl")
    np.save(tmp_path / "expected.npy", model.predict_proba(X))
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", FORKS], cwd=tmp_path, env=env, check=True, timeout=120)
