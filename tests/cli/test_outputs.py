"""No command loses a file, or ends in a traceback when it cannot write."""

import gzip
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn.ensemble import GradientBoostingClassifier
from treelr_export.cli.main import run

from treelr_export import Predictor, TreeLRError, to_onnx
from treelr_export.data.atomic import write_bytes
from treelr_export.data.overwrite import Kind, kind_of

COMMAND = [sys.executable, "-c", "from treelr_export.cli.main import main; main()"]
TRAIN = "train rows.csv --trees none --threads 1 --target"
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(400, 3)), columns=["age", "price", "hour"])
Y = (X["age"] + RNG.normal(size=400) > 0).astype(int)
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def fit(n_trees, rows=X):
    return GradientBoostingClassifier(n_estimators=n_trees, max_depth=2, random_state=0).fit(rows, Y)


def save(model, name):
    Path(name).write_bytes(pickle.dumps(model))


@pytest.fixture(scope="module")
def exported():
    return to_onnx(fit(3)).SerializeToString()


@pytest.fixture(autouse=True)
def folder(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(fit(3), "own.pkl")
    X.assign(y=Y, late=(X["hour"] > 0).astype(int) ^ Y).to_csv("rows.csv", index=False)
    Path("own.onnx").write_bytes(exported)
    later("own.onnx")


@pytest.fixture
def refused(capsys):
    def check(line, message):
        before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
        assert run(line.split()) == 2
        assert message in capsys.readouterr().err
        assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before

    return check


def later(name):
    """Touch a file until the file system's clock has moved on."""
    start = max(path.stat().st_ctime_ns for path in Path().iterdir())
    while os.stat(name).st_mtime_ns <= start:
        os.utime(name)


def succeed(line):
    assert run(line.split()) == 0


def test_each_kind_of_file_is_known_by_its_contents():
    from matplotlib.figure import Figure
    from xgboost import XGBClassifier

    trees = XGBClassifier(n_estimators=1).fit(X, Y)
    writers = {
        Kind.PICKLE: {name: lambda name: joblib.dump(trees, name) for name in ("m.pkl", "m.gz", "m.z", "m.xz")},
        Kind.MODEL: dict.fromkeys(["m.json", "m.ubj"], trees.save_model),
        Kind.PICKLED_TABLE: {"t.pkl": X.to_pickle},
        Kind.TABLE: {"t.csv.gz": X.to_csv, "t.parquet": X.to_parquet, "t": lambda n: X.to_csv(n, encoding="utf-16")},
        Kind.IMAGE: dict.fromkeys(["f.png", "f.svg", "f.pdf"], Figure((1, 1)).savefig),
        Kind.OTHER: {"a.npy": lambda n: np.save(n, X), "a.npz": lambda n: np.savez(n, X, Y)},
        Kind.LIBRARY: {"lib": lambda name: shutil.copy(np.random.mtrand.__file__, name)},
        None: {"empty": lambda name: Path(name).touch()},
    }
    for kind, files in writers.items():
        for name, write in files.items():
            write(name)
            assert kind_of(Path(name)) == kind, name
    assert kind_of(Path("own.onnx")) == Kind.ONNX


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("own.pkl -o {}", "head.pkl"),
        ("predict own.onnx rows.csv -o {}", "model.txt"),
        ("join rows.csv rows.csv --id age --time y --window 1m -o {}", "model.txt"),
        ("compare rows.csv --target y -o {}", "model.html"),
        ("bench own.onnx --plot {}", "model.png"),
        ("kernel --target x86_64-linux", "libtreelr.so"),
        (f"{TRAIN} y -o {{}}", "table.csv.gz"),
        ("update own.pkl rows.csv --target y -o {}", "table.csv.gz"),
        ("update own.pkl rows.csv --target y -o new.pkl --onnx {}", "head.pkl"),
    ],
)
def test_no_output_replaces_a_file_of_another_kind(line, name, refused):
    Path(name).write_bytes(gzip.compress(b"a,b\n1,2\n") if "table" in name else Path("own.pkl").read_bytes())
    refused(line.format(name), f"{name} holds a {'table' if 'table' in name else 'pickled model'}")


def test_a_model_is_exported_again_with_other_options_and_after_retraining():
    succeed("own.pkl --threshold 0.3")
    succeed("own.pkl")
    wider = X.assign(extra=X["age"] ** 2)
    save(model := fit(4, wider), "own.pkl")
    succeed("own.pkl")
    np.testing.assert_allclose(Predictor("own.onnx").predict_proba(wider), model.predict_proba(wider), atol=1e-6)


def test_a_default_name_spares_the_graph_of_another_model(refused):
    save(fit(4), "own.joblib")
    refused("own.joblib", "it goes with own.pkl")
    succeed("own.joblib -o own.onnx")
    os.remove("own.joblib")
    later("own.onnx")
    refused("own.pkl", "own.pkl, which has not changed")
    save(fit(3, X.add_prefix("other_")), "own.pkl")
    refused("own.pkl", "other columns or classes")
    foreign = onnx.load("own.onnx")
    del foreign.metadata_props[:]
    onnx.save(foreign, "own.onnx")
    refused("own.pkl", "not written by treelr-export")


def test_a_graph_is_replaced_only_with_the_pickle_that_it_came_from(refused):
    refused("update own.pkl rows.csv --target y -o own.joblib", "replace it with --onnx own.onnx")
    refused(f"{TRAIN} y -o own.joblib", "there is no own.joblib that it came from")
    succeed(f"{TRAIN} y -o own.pkl")


def test_an_update_that_wrote_only_its_graph_can_be_run_again_but_no_other(refused):
    update = "update own.pkl rows.csv --target y --force -o new.pkl"
    succeed(update)
    os.remove("new.pkl")
    refused(f"{update} --rate 0.123", "new.onnx is another model's")
    succeed(update)
    succeed(f"{update} --rate 0.123")


def test_train_without_an_output_replaces_only_its_earlier_model_of_that_target(refused):
    succeed(f"{TRAIN} y")
    succeed(f"{TRAIN} y --seed 1")
    refused(f"{TRAIN} late", "it predicts 'y'")
    X.add_prefix("other_").assign(y=Y).to_csv("other.csv", index=False)
    refused("train other.csv --target y", "it has other columns")
    succeed("update model.pkl rows.csv --force -o model.pkl")
    refused(f"{TRAIN} y", "it has been updated")
    succeed(f"{TRAIN} late -o model.pkl")


@posix
def test_a_replaced_file_keeps_its_owner_group_mode_and_links():
    group = next((group for group in os.getgroups() if group != os.getegid()), os.getegid())
    owner = (65534, 65534) if os.geteuid() == 0 else (os.geteuid(), group)
    os.chown("own.onnx", *owner)
    os.chmod("own.onnx", 0o640)
    os.symlink("own.onnx", "live.onnx")
    write_bytes(Path("live.onnx"), b"new")
    after = os.stat("own.onnx")
    assert (after.st_uid, after.st_gid, after.st_mode & 0o777) == (*owner, 0o640)
    assert os.readlink("live.onnx") == "own.onnx" and Path("own.onnx").read_bytes() == b"new"


@posix
def test_the_longest_name_is_written_and_a_longer_one_gets_a_message(refused):
    succeed(f"predict own.onnx rows.csv -o {'数' * 83}.csv")
    refused(f"predict own.onnx rows.csv -o {'a' * 300}.csv", "too long")
    refused(f"{'a' * 300}.pkl -o a.onnx", "a" * 300)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("redirect", "status", "message"),
    [(">/dev/full", 74, "Cannot print the report: No space"), (">/dev/full 2>&1", 74, ""), ("<&- >&- 2>&-", 0, "")],
)
def test_an_unwritable_standard_output_gives_no_traceback(redirect, status, message):
    shell = ["sh", "-c", f'"$@" predict own.onnx rows.csv -o s.csv {redirect}', "sh", *COMMAND]
    done = subprocess.run(shell, capture_output=True, text=True)
    assert done.returncode == status and message in done.stderr and done.stderr.count("\n") == bool(message)
    assert len(pd.read_csv("s.csv")) == len(X)


def test_text_that_the_terminal_cannot_show_is_escaped():
    line = [*COMMAND, "predict", "own.onnx", "rows.csv", "-o", "数.csv"]
    done = subprocess.run(line, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and rb"\u6570.csv" in done.stdout


def test_a_file_with_external_data_opens_from_any_folder(exported, refused):
    os.mkdir("far")
    options = {"location": "m.data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(onnx.load("own.onnx"), "far/m.onnx", save_as_external_data=True, **options)
    assert os.path.getsize("far/m.data")
    np.testing.assert_array_equal(Predictor("far/m.onnx").predict_proba(X), Predictor(exported).predict_proba(X))
    for line in ("inspect", "verify own.pkl --onnx", "bench --batch 1 --seconds 0.001"):
        succeed(f"{line} far/m.onnx")
    succeed("predict far/m.onnx rows.csv -o s.csv")
    with pytest.raises(TreeLRError, match="Pass the path"):
        Predictor(Path("far/m.onnx").read_bytes())
    os.truncate("far/m.data", 10)
    refused("inspect far/m.onnx", "external data of far/m.onnx")
    os.remove("far/m.data")
    refused("inspect far/m.onnx", "Copy the data file beside it")
