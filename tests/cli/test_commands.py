import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder
from treelr_export.cli.main import run
from treelr_export.cli.render import print_text
from xgboost import XGBClassifier

from treelr_export import Predictor, TreeLRError, benchmark, to_onnx
from treelr_export.data.model_files import default_output
from treelr_export.export import pipeline as export
from treelr_export.kernel import library

COMMAND = [sys.executable, "-c", "from treelr_export.cli.main import main; main()"]
X = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=["age", "price", "größe"])
Y = (X["age"] * X["price"] > 0).astype(int)


def fit(depth):
    trees = XGBClassifier(n_estimators=5, max_depth=depth, n_jobs=1).fit(X, Y)
    encoder = OneHotEncoder().fit(trees.apply(X))
    return trees, encoder, LogisticRegression().fit(encoder.transform(trees.apply(X)), Y)


@pytest.fixture(scope="module")
def model():
    return fit(3)


@pytest.fixture(scope="module")
def exported(model):
    return to_onnx(model).SerializeToString()


@pytest.fixture(autouse=True)
def folder(model, exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.pkl").write_bytes(pickle.dumps(model))
    Path("old.onnx").write_bytes(exported)
    X.to_csv("rows.csv", index=False)


def scores(model):
    trees, encoder, head = model
    return head.predict_proba(encoder.transform(trees.apply(X)))


def test_export_writes_the_file_and_a_summary(model, capsys):
    assert run(["model.pkl", "--data", "rows.csv"]) == 0
    out, err = capsys.readouterr()
    for line in ("XGBClassifier", "X float32 [N, 3]: age, price, größe", "your 300 rows", "worst error", "at batch 1,"):
        assert line in out
    assert "Wrote     model.onnx" in out and err == ""
    np.testing.assert_allclose(Predictor("model.onnx").predict_proba(X), scores(model), atol=1e-6)


def test_parts_in_several_files_with_every_option(model, capsys):
    for name, part in zip("abc", model, strict=True):
        Path(f"{name}.pkl").write_bytes(pickle.dumps(part))
    np.savetxt("scores.csv", scores(model)[:, 1])
    options = "--leaves --margin --plain --no-golden --dtype float64 --missing nan --data rows.csv --expect scores.csv"
    assert run(["c.pkl", "a.pkl", "b.pkl", "-o", "new/x.onnx", "--json", *options.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [output["name"] for output in report["outputs"]] == ["probabilities", "label", "leaves", "margin"]
    assert report["inputs"][0]["dtype"] == "float64" and report["size_bytes"] == os.path.getsize("new/x.onnx")
    np.testing.assert_array_equal(Predictor("new/x.onnx").run(X)["leaves"], model[0].apply(X))


def test_equal_models_give_equal_bytes_in_another_process_after_pickling(exported):
    done = subprocess.run([*COMMAND, "model.pkl"], capture_output=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert (done.returncode, done.stderr) == (0, b"")
    assert Path("model.onnx").read_bytes() == exported


def test_a_parity_failure_exits_1_and_leaves_the_old_file(exported, monkeypatch, capsys):
    monkeypatch.setattr(export, "prune", lambda scorer: replace(scorer, bias=scorer.bias + 0.01))
    assert run(["model.pkl", "-o", "old.onnx"]) == 1
    out, err = capsys.readouterr()
    assert out == "" and "On the worst row" in err and "age=" in err and "No file was written." in err
    assert Path("old.onnx").read_bytes() == exported
    assert sorted(os.listdir()) == ["model.pkl", "old.onnx", "rows.csv"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("verfy model.pkl", "no file or command called verfy"),
        ("model.pkl old.onnx", "old.onnx is already an ONNX file"),
        ("model.pkl -o model.pkl", "also an input"),
        ("model.pkl --data rows.csv -o ./rows.csv", "also an input"),
        ("model.pkl -o .", "it is a folder"),
        ("model.pkl --dtype float16", "float32"),
        ("model.pkl --nonsense", "--nonsense"),
        ("model.pkl --expect rows.csv", "Pass those with --data"),
        ("model.pkl --data none.csv", "none.csv"),
        ("empty.pkl -o old.onnx", "empty.pkl"),
        ("cut.pkl -o old.onnx", "cut.pkl"),
        ("verify model.pkl", "--onnx"),
        ("verify model.pkl --onnx model.pkl", "model.pkl"),
        ("inspect empty.pkl", "not written by treelr-export"),
        ("bench old.onnx --batch 1,x", "whole numbers"),
        ("bench old.onnx --batch 0", "between 1 and"),
        ("bench old.onnx --batch 99999999999", "between 1 and"),
        ("bench old.onnx --threads 0", "threads is 0"),
        ("bench old.onnx --plot x.gif", "End its name with .png"),
    ],
)
def test_bad_input_exits_2_and_changes_nothing(arguments, message, capsys):
    Path("empty.pkl").touch()
    Path("cut.pkl").write_bytes(Path("model.pkl").read_bytes()[:500])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (BrokenPipeError, 141)])
def test_interruptions_are_quiet(error, status, monkeypatch, capsys):
    def interrupt(*_, **__):
        raise error

    monkeypatch.setattr(export, "export_model", interrupt)
    assert run(["model.pkl"]) == status
    assert capsys.readouterr() == ("", "")


def test_a_library_that_prints_warnings_does_not_spoil_the_json(capsys):
    lightgbm = pytest.importorskip("lightgbm")
    noisy = lightgbm.LGBMClassifier(n_estimators=3, feature_fraction=0.9, n_jobs=1, verbose=0).fit(X, Y)
    Path("noisy.pkl").write_bytes(pickle.dumps(noisy))
    assert "[Warning]" in capsys.readouterr().out
    assert run(["noisy.pkl", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["parity"]["passed"] and err == ""


def test_help_loads_no_heavy_library():
    script = (
        "import sys; from treelr_export.cli.main import run; run(['--help']); "
        "print({'numpy', 'onnx', 'pandas', 'sklearn', 'llvmlite'} & set(sys.modules))"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "verify" in out and out.endswith("set()\n")


def test_the_default_output_keeps_versions_apart():
    names = ["a/ctr.pkl", "ctr.joblib.gz", "ctr.v2", "ctr.v2.PKL"]
    expected = ["a/ctr.onnx", "ctr.onnx", "ctr.v2.onnx", "ctr.v2.onnx"]
    assert [default_output(Path(name)) for name in names] == list(map(Path, expected))


def test_a_label_cannot_drive_the_terminal(capsys):
    print_text("[red]a\x1b[2J")
    assert capsys.readouterr().out == "[red]a\\x1b[2J\n"


def test_verify_passes_its_own_model_and_fails_another(capsys):
    assert run(["verify", "model.pkl", "--onnx", "old.onnx", "--data", "rows.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["n_given_checked"] == 300
    Path("other.pkl").write_bytes(pickle.dumps(fit(2)))
    assert run(["verify", "other.pkl", "--onnx", "old.onnx"]) == 1
    assert "exported from another model" in capsys.readouterr().err


def test_inspect_shows_the_interface_the_source_and_the_engine(capsys):
    assert run(["inspect", "old.onnx"]) == 0
    out = capsys.readouterr().out
    assert "age, price, größe" in out and "xgboost" in out and "Engine    the kernel" in out
    assert run(["inspect", "old.onnx", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["engine"] == "kernel" and len(report["source"]["hash"]) == 64 and report["n_golden_rows"] > 12


def test_bench_times_each_engine_at_each_batch_size(capsys):
    arguments = "bench old.onnx --batch 1,500 --seconds 0.002 --data rows.csv --model model.pkl --plot b.png --json"
    assert run(arguments.split()) == 0
    report = json.loads(capsys.readouterr().out)
    engines = ["stock", *["plugin"] * (not report["notes"]), "Predictor", "Python"]
    assert [(t["batch"], t["engine"]) for t in report["timings"]] == [(n, e) for n in (1, 500) for e in engines]
    assert all(0 < t["p50_us"] <= t["p99_us"] for t in report["timings"])
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")


def test_bench_works_without_a_linker_and_says_what_to_install(monkeypatch):
    def no_linker():
        raise TreeLRError("Run `pip install ziglang`.")

    monkeypatch.setattr(library, "kernel_library", no_linker)
    text = str(benchmark("old.onnx", batches=[2], seconds=0.002))
    assert "The plugin was not timed. Run `pip install ziglang`." in text
    assert "Predictor.predict_proba on the kernel" in text and "1 thread" in text
