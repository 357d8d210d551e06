"""The installed package on Windows, used as its users do. `.ci/run windows` runs this under wine."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

from treelr_export import Predictor, TreeLRError, kernel_library, to_onnx

pytestmark = [pytest.mark.windows, pytest.mark.skipif(sys.platform != "win32", reason="see `.ci/run windows`")]

STORED = Path(__file__).parents[1] / "stored" / "version-1"
SITES = np.array(["plain", "Köln", "東京"])
SCRIPT = """
import onnx
from treelr_export import to_onnx

print("started", flush=True)
onnx.save(to_onnx("model.pkl"), "script.onnx")
"""


def clicks(seed, n_rows=1000):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)).round(3), columns=["age", "größe", "価格"])
    site = rng.integers(len(SITES), size=n_rows)
    y = (X["age"] * X["größe"] + X["価格"] + site + rng.logistic(size=n_rows) > 1).astype(int)
    return X.mask(rng.random(X.shape) < 0.1).assign(site=SITES[site], click=y)


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, input=b"", capture_output=True, timeout=600)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return done.stdout.decode(errors="replace")


def assert_close(scores, expected):
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A folder in which the command has exported a pickle; new rows; and the libraries' scores for them."""
    folder, table = tmp_path_factory.mktemp("models") / "Müller 東京", clicks(0)
    X, new_rows = table.iloc[:, :3], clicks(1).iloc[:, :3]
    trees = XGBClassifier(n_estimators=60, max_depth=4, n_jobs=1).fit(X, table["click"])
    encoder = OneHotEncoder(handle_unknown="ignore").fit(trees.apply(X))
    head = LogisticRegression(max_iter=1000).fit(encoder.transform(trees.apply(X)), table["click"])
    folder.mkdir()
    assert (folder / "model.pkl").write_bytes(pickle.dumps((trees, encoder, head))) > 1 << 16  # past a pipe's buffer
    run(folder, "treelr-export", "model.pkl")
    return folder, new_rows, head.predict_proba(encoder.transform(trees.apply(new_rows)))


@pytest.mark.parametrize("threads", [1, 2])
def test_the_kernel_gives_the_libraries_scores(threads, exported):
    folder, X, expected = exported
    predictor = Predictor(folder / "model.onnx", threads=threads)
    assert predictor.engine == "kernel"
    for n_rows in (1, 7, len(X)):
        assert_close(predictor.predict_proba(X[:n_rows]), expected[:n_rows])
        assert_close(predictor.predict_proba(X[:n_rows].to_numpy(np.float32)), expected[:n_rows])


def test_a_script_without_a_main_guard_runs_once(exported):
    folder, X, expected = exported
    (folder / "script.py").write_text(SCRIPT)
    assert run(folder, sys.executable, "script.py").split() == ["started"]
    assert_close(Predictor(folder / "script.onnx").predict_proba(X), expected)


def test_a_file_that_crashes_its_library_gets_a_message(tmp_path):
    from lightgbm import LGBMClassifier

    table = clicks(0)
    text = LGBMClassifier(n_estimators=4, verbose=-1).fit(table[["age"]], table["click"]).booster_.model_to_string()
    (tmp_path / "model.txt").write_bytes(text.replace("threshold=", "thresholx=").encode())
    with pytest.raises(TreeLRError, match="crashes or hangs the library"):
        to_onnx(tmp_path / "model.txt")


def test_the_predict_command_scores_a_table(exported):
    folder, X, expected = exported
    X.to_csv(folder / "rows.csv", index=False)
    run(folder, "treelr-export", "predict", "model.onnx", "rows.csv", "-o", "scores.csv", "--score-empty-rows")
    assert_close(pd.read_csv(folder / "scores.csv")["probability_1"], expected[:, 1])


def test_the_dll_runs_the_kernel_in_onnxruntime(exported):
    folder, X, expected = exported
    library = os.environ.get("TREELR_TEST_DLL") or kernel_library()  # under wine, the one that Linux built
    stock, options = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    for settings, runs_the_kernel in ((stock, 0), (options, 1)):
        session = onnxruntime.InferenceSession(folder / "model.onnx", settings)
        probe = bytes.fromhex(session.get_modelmeta().custom_metadata_map["treelr.probe"])
        assert onnxruntime.InferenceSession(probe, settings).run(None, {})[0].item() == runs_the_kernel
        for n_rows in (1, 7, len(X)):
            (scores,) = session.run(["probabilities"], {"X": X[:n_rows].to_numpy(np.float32)})
            assert_close(scores, expected[:n_rows])


def test_train_and_update_write_files_that_agree(tmp_path):
    for day in (0, 1):
        clicks(day).to_csv(tmp_path / f"day-{day}.csv", index=False)
    X, scores = clicks(2).drop(columns="click"), []
    for command in (("train", "day-0.csv"), ("update", "model.pkl", "day-1.csv")):
        run(tmp_path, "treelr-export", *command, "--target", "click", "-o", "model.pkl")
        scores.append(pickle.loads((tmp_path / "model.pkl").read_bytes()).predict_proba(X))
        assert_close(Predictor(tmp_path / "model.onnx").predict_proba(X), scores[-1])
    assert np.abs(scores[1] - scores[0]).max() > 1e-4


def test_a_file_from_linux_gives_the_scores_that_it_gave_there():
    rows = pd.read_csv(STORED / "rows.csv")
    assert_close(Predictor(STORED / "model.onnx").predict_proba(rows)[:, 1], rows["model"])
