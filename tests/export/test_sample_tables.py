"""`--data` and `X` take a table in every form that the other commands do."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from treelr_export.cli.main import run

from tests.readers.checking import forest, numbers, with_holes, xgb
from treelr_export import Predictor, to_onnx

X, Y = numbers()
FRAME = pd.DataFrame(X, columns=["a", "b", "größe", "d"])
MODEL = forest().fit(FRAME, Y)


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("days").mkdir()
    FRAME[:150].to_csv("days/2.csv", index=False)
    FRAME[150:].to_csv("days/10.csv", index=False)
    FRAME.to_json("rows.jsonl", orient="records", lines=True, double_precision=15)
    FRAME.to_csv("windows.csv", index=False, encoding="cp1252")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(FRAME.to_csv(index=False).encode())))
    np.save("scores.npy", MODEL.predict_proba(FRAME))
    Path("m.pkl").write_bytes(pickle.dumps(MODEL))


@pytest.mark.parametrize("X", [["days/2.csv", Path("days/10.csv")], "days/*.csv", "days", "rows.jsonl"], ids=str)
def test_the_rows_of_every_form_line_up_with_their_scores(X):
    assert "400 scores" in Predictor(to_onnx(MODEL, X, expect="scores.npy")).signature.source["judged_by"]


def test_the_commands_take_standard_input_an_encoding_and_several_files(capsys):
    verify = ["verify", "m.pkl", "--onnx", "m.onnx"]
    for command, data in [
        (["m.pkl"], ["-"]),
        (verify, ["windows.csv", "--encoding", "cp1252"]),
        (verify, ["days/2.csv", "days/10.csv"]),
    ]:
        assert run([*command, "--data", *data, "--expect", "scores.npy", "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report.get("parity", report)["n_given_rows"] == 400


def test_a_file_of_the_table_is_not_overwritten():
    before = Path("days/10.csv").read_bytes()
    assert run(["m.pkl", "--data", "days", "-o", "days/10.csv"]) == 2
    assert Path("days/10.csv").read_bytes() == before


@pytest.mark.parametrize("stores_zeros", [False, True])
def test_libsvm_rows_are_sparse(stores_zeros):
    rows = sparse.csr_matrix(with_holes(np.round(X, 3) + 1000 * stores_zeros, 0))
    rows.data -= 1000 * stores_zeros
    model = xgb(n_estimators=10).fit(rows, Y)
    if stores_zeros:
        entries = (" ".join(f"{i}:{value}" for i, value in zip(row.indices, row.data, strict=True)) for row in rows)
        Path("rows.svm").write_text("".join(f"0 {line}\n" for line in entries))
    else:
        dump_svmlight_file(rows, Y, "rows.svm")
    expected = model.predict_proba(rows)
    for expect in (None, expected):
        predictor = Predictor(to_onnx(model, "rows.svm", expect=expect))
        np.testing.assert_allclose(predictor.predict_proba(rows), expected, atol=1e-5)
