import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from treelr_export.cli.main import run

from treelr_export.predictor import Predictor
from treelr_export.training.demo import click_log

TRAIN = ["train", "log.csv", "--target", "click", "--threads", "1"]


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = click_log(390).to_pandas()
    frame.assign(click=np.where(frame["click"], "clicked", "seen")).to_csv("log.csv", index=False)


def test_writes_a_pickle_and_a_graph_that_agree_and_reports_three_models(capsys):
    assert run([*TRAIN, "--positive", "clicked", "--ids", "position,hour", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["classes"] == ["seen", "clicked"] and report["n_test_rows"] == 78
    assert list(report["held_out"]) == ["trees + LR", "trees alone", "LR alone"]
    rows, model = pd.read_csv("log.csv"), pickle.loads(Path("model.pkl").read_bytes())
    np.testing.assert_allclose(Predictor("model.onnx").predict_proba(rows), model.predict_proba(rows), atol=1e-5)
    assert model.predict_proba(rows)[:, 1].mean() < 0.2 and set(model.predict(rows)) <= {"seen", "clicked"}


def test_a_quantity_trains_a_regressor(capsys):
    assert run(["train", "log.csv", "--target", "price"]) == 0
    assert "RMSE" in capsys.readouterr().out
    assert type(pickle.loads(Path("model.pkl").read_bytes())).__name__ == "TreeLRRegressor"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "`train` did not write it"),
        (["-o", "log.csv"], "log.csv is also an input"),
        (["-o", "out.onnx"], "-o names the pickle"),
        (["-o", "model.pkl", "--subsample", "2"], "subsample is 2.0, but must be"),
        (["-o", "log.csv/model.pkl"], "Cannot write log.csv/model.pkl"),
    ],
)
def test_a_refusal_loses_nothing(options, message, capsys):
    Path("model.pkl").write_bytes(pickle.dumps("mine"))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run([*TRAIN, *options]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_demo_trains_verifies_and_benchmarks_in_a_folder_of_its_own(capsys):
    assert run(["demo", "--rows", "390"]) == 0
    shown = capsys.readouterr().out
    assert all(f"$ treelr-export {command} treelr-demo/" in shown for command in ("train", "verify", "bench"))
    assert Predictor("treelr-demo/model.onnx").predict_proba(pd.read_csv("treelr-demo/clicks.csv")).shape == (390, 2)
    assert run(["demo", "--rows", "380"]) == 0
    with open("treelr-demo/clicks.csv", "a") as log:
        log.write("1,1,9.5,0.1,0,tv,ad1,site1,city1,1\n")
    assert run(["demo"]) == 2
    assert "clicks.csv exists, and the demo did not write it" in capsys.readouterr().err


def test_demo_keeps_off_a_users_files(capsys):
    Path("model.pkl").write_bytes(pickle.dumps("mine"))
    assert run(["demo", "-o", "."]) == 2
    assert "model.pkl exists, and the demo did not write it" in capsys.readouterr().err
