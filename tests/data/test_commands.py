"""Every command that reads a table gives the same result from several files as from one."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file
from treelr_export.cli.main import run

TRAIN = "--target click --head none --threads 1"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def succeed(line):
        assert run([*line.split(), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return succeed


def save_clicks(name, seed):
    """As NAME.csv, and as NAME-1 and NAME-2 in another encoding."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"price": rng.normal(size=400).round(3), "city": rng.choice(["北京", "上海"], 400)})
    frame["click"] = (frame["price"] + (frame["city"] == "北京") > rng.normal(size=400)).astype(int)
    frame.to_csv(f"{name}.csv", index=False)
    frame[:150].to_csv(f"{name}-1", index=False, encoding="gb18030")
    frame[150:].to_csv(f"{name}-2", index=False, encoding="gb18030")


def assert_same_scores(one, other):
    np.testing.assert_allclose(pd.read_csv(one), pd.read_csv(other), rtol=0, atol=2e-7)  # float32 rounding


def test_train_and_bench(command):
    save_clicks("old", 0)
    for name, rows in (("one", "old.csv"), ("two", "old-1 old-2 --encoding gb18030")):
        command(f"train {rows} {TRAIN} --subsample 0.8 -o {name}.pkl")
        command(f"predict {name}.onnx {rows} -o {name}.csv")
    assert_same_scores("one.csv", "two.csv")
    assert "your data" in str(command("bench one.onnx --data old-1 old-2 --encoding gb18030 --batch 1 --seconds 0.01"))


def test_a_model_trained_from_libsvm_reads_it_as_in_training(command):
    rng = np.random.default_rng(0)
    X = rng.integers(-9, 9, (300, 3)) * (rng.random((300, 3)) < 0.6)
    dump_svmlight_file(X, X[:, 1] > 3 * rng.normal(size=300), "rows", zero_based=False)
    command("train rows --target label --head none --threads 1")
    X[:, 0] = 0  # so that the file does not show where its indices start
    dump_svmlight_file(X, np.zeros(300), "rows", zero_based=False)
    pd.DataFrame(X, columns=["libsvm_1", "libsvm_2", "libsvm_3"]).to_csv("dense", index=False)
    for rows in ("rows", "dense"):
        command(f"predict model.onnx {rows} -o {rows}.csv")
    assert_same_scores("rows.csv", "dense.csv")
