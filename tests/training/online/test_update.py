import copy
import hashlib
import io
import json
import pickle
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import dump_svmlight_file
from treelr_export.cli.main import run
from xgboost import XGBClassifier

from tests.training.online.killed_updates import COMMAND
from tests.training.online.plain_learner import PlainLearner, examples, link
from tests.training.online.streams import clicks, three_classes, trained, users_parts
from treelr_export import TreeLRError, to_onnx
from treelr_export.export.pipeline import GraphOptions, export_model
from treelr_export.predictor import Predictor
from treelr_export.readers.facts import Question
from treelr_export.readers.options import read_options
from treelr_export.training.metrics import measure
from treelr_export.training.online import update as updating
from treelr_export.training.online.update import update

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def model_file(tmp_path, monkeypatch):
    (tmp_path / "start").mkdir()
    monkeypatch.chdir(tmp_path / "start")
    Path("model.pkl").write_bytes(pickle.dumps(trained()))


@pytest.fixture(scope="module")
def served_graph():
    return export_model(trained()).proto.SerializeToString()


def save(path, X, y, **options):
    X.assign(click=y).to_csv(path, index=False, **options)


def load(path):
    return pickle.loads(Path(path).read_bytes())


def files(folder="."):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_two_updates_equal_one_and_equal_partial_fit(capsys):
    X, y = clicks(1, 5000, drift=1)
    save("both.csv", X, y)
    save("first.csv", X[:1234], y[:1234], sep=";", decimal=",")
    X[1234:].assign(Click=y[1234:] == 1).to_parquet("second.parquet")

    assert run(["update", "model.pkl", "both.csv", "-o", "once.pkl", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert run(["update", "model.pkl", "first.csv", "-o", "twice.pkl"]) == 0
    assert run(["update", "twice.pkl", "second.parquet", "-o", "twice.pkl"]) == 0

    assert "3,766 rows, 5,000 since training" in capsys.readouterr().out
    assert Path("once.onnx").read_bytes() == Path("twice.onnx").read_bytes()
    assert np.array_equal(
        load("twice.pkl").predict_proba(X), copy.deepcopy(trained()).partial_fit(X, y).predict_proba(X)
    )
    old = measure(y, trained().predict_proba(X))
    assert (report["old"]["ne"], report["old"]["calibration"]) == pytest.approx((old.ne, old.calibration), rel=1e-5)
    assert report["new"]["ne"] < 0.97 * old.ne and report["n_labels"] == {"ad": 40}
    assert run(["update", "twice.pkl", "first.csv", "-o", "twice.pkl"]) == 2
    assert "already learned from first.csv" in capsys.readouterr().err


def test_down_sampled_negatives_are_weighted_back_to_a_known_click_rate():
    X, y = clicks(1, 20_000, shift=-0.7)  # the model was trained at -1.5
    kept = (y == 1) | (np.random.default_rng(0).random(len(y)) < 0.25)
    save("new.csv", X[kept], y[kept])

    assert run([*COMMAND, "--negative-rate", "0.25"]) == 0

    assert trained().predict_proba(X)[:, 1].mean() < y.mean() - 0.1
    assert Predictor("model.onnx").predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), abs=0.02)


def test_labels_are_matched_to_the_models_classes_whatever_their_order_in_the_file():
    names = np.array(["buy", "leave", "view"])
    X, y = three_classes(0, 1000)
    model = clone(trained(three_classes)).fit(X, names[y])
    Path("model.pkl").write_bytes(pickle.dumps(model))
    X, y = three_classes(1, 400, drift=1)
    y[:3] = 2, 0, 1
    save("new.csv", X, names[y])
    plain = PlainLearner("per-coordinate", 0.02, 0.02)
    for example, label in zip(examples(model, X), y, strict=True):
        plain.learn(example, label)

    assert run([*COMMAND, "--rate", "0.02"]) == 0

    expected = [link(plain.margins(example)) for example in examples(model, X)]
    np.testing.assert_allclose(Predictor("model.onnx").predict_proba(X), expected, atol=1e-5)


def test_partial_fit_reads_labels_as_update_does_from_the_last_column_of_a_file_with_no_header():
    X, y = clicks(0, 1000)
    model = clone(trained()).set_params(online_rate=0.05).fit(X, np.where(y, "yes", "no"))
    Path("model.pkl").write_bytes(pickle.dumps(model))
    X, y = clicks(1, 400)
    expected = copy.deepcopy(model).partial_fit(X, np.where(y, "yes", "no")).predict_proba(X)
    save("new.csv", X, np.where(y, " Yes.", " No."), header=False)

    assert run([*COMMAND, "--target", "-1"]) == 0

    assert np.array_equal(load("model.pkl").predict_proba(X), expected)
    assert np.array_equal(model.partial_fit(X, pd.read_csv("new.csv", header=None)[3]).predict_proba(X), expected)
    with pytest.raises(TreeLRError, match="holds 'maybe', but the model's classes are 'no', 'yes'"):
        model.partial_fit(X[:1], ["maybe"])


def test_a_users_own_parts_are_updated_and_the_graph_keeps_its_interface(capsys):
    for name, part in zip(("trees", "encoder", "lr"), users_parts(), strict=True):
        Path(f"{name}.pkl").write_bytes(pickle.dumps(part))
    export_model(users_parts(), graph=GraphOptions("float64", ("margin",))).save("new.onnx")
    X, y = clicks(1, 3000, drift=1)
    save("a.csv", X[:2000], y[:2000])
    save("b.csv", X[2000:], y[2000:])

    assert run(["update", "trees.pkl", "encoder.pkl", "lr.pkl", "a.csv", "-o", "lr.pkl"]) == 2
    assert "lr.pkl is your own model" in capsys.readouterr().err
    assert run(["update", "trees.pkl", "encoder.pkl", "lr.pkl", "a.csv", "-o", "new.pkl", "--learner", "bopr"]) == 0
    assert run(["update", "new.pkl", "b.csv", "-o", "new.pkl"]) == 0
    assert run(["verify", "new.pkl", "--onnx", "new.onnx"]) == 0

    served = Predictor("new.onnx")
    assert served.signature.dtype == "float64" and "margin" in served.signature.outputs
    assert load("new.pkl").online_.learner == "bopr"
    np.testing.assert_allclose(served.predict_proba(X), load("new.pkl").predict_proba(X), atol=1e-5)


def test_a_layout_that_was_proved_once_need_not_be_proved_again():
    trees, _, head = users_parts()
    X, y = clicks(0, 2000)
    X = X[["price", "hour"]]
    by_hand = np.eye(16)[trees.apply(X)[:, :, 0].astype(int) - 1].reshape(len(X), -1)
    head = copy.deepcopy(head).fit(by_hand, y)
    Path("parts.pkl").write_bytes(pickle.dumps((trees, head)))
    X[:200].assign(city="北京").to_csv("sample-1.csv", index=False, encoding="gb18030")
    pd.DataFrame({"p": head.predict_proba(by_hand[:200])[:, 1]}).to_csv("scores.csv", index=False)
    save("a.csv", *clicks(1, 500))
    save("b.csv", *clicks(2, 500))

    assert run(["update", "parts.pkl", "a.csv", "-o", "new.pkl"]) == 2
    proof = ["--data", "sample-*.csv", "--expect", "scores.csv", "--encoding", "gb18030"]
    assert run(["update", "parts.pkl", "a.csv", "-o", "new.pkl", *proof]) == 0
    assert run(["update", "new.pkl", "b.csv", "-o", "new.pkl"]) == 0

    assert np.abs(Predictor("new.onnx").predict_proba(X) - head.predict_proba(by_hand)).mean() < 0.03


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda X, y: (X, y * 0), [], "The click rate has collapsed: 0% of the rows are positive"),
        (lambda X, y: (X, y), ["--learner", "constant", "--rate", "1"], "The update makes the model worse"),
        (lambda X, y: (X, np.where(X.index == 4, None, y)), [], "Column 'click' is empty in row 5"),
        (lambda X, y: (X, y * 2), [], "The target holds '2'"),
        (lambda X, y: (X[:0], y[:0]), [], "holds no rows"),
        (lambda X, y: (X.drop(columns="hour"), y), [], "Column 'hour' is missing"),
        (lambda X, y: (X, y), ["--target", "label"], "has no column 'label'"),
        (lambda X, y: (X, y), ["--negative-rate", "10"], "must be the fraction of negatives kept"),
        (lambda X, y: (X, y), ["--onnx", "new.csv"], "is also an input"),
    ],
)
def test_a_refused_update_names_its_cause_and_changes_no_file(served_graph, capsys, change, options, message):
    save("new.csv", *change(*clicks(1, 1000)))
    Path("model.onnx").write_bytes(served_graph)
    before = files()
    assert run([*COMMAND, *options]) == 2
    assert message in capsys.readouterr().err
    assert files() == before


def test_a_fixed_rate_that_only_fits_short_lived_drift_is_refused(capsys):
    spells = [clicks(seed, 300, shift=-1.5 + 2 * (-1) ** seed) for seed in range(1, 21)]
    save("new.csv", pd.concat(X for X, _ in spells), np.concatenate([y for _, y in spells]))
    assert run([*COMMAND, "--learner", "constant", "--rate", "0.03"]) == 2
    assert "on rows scored with the last checkpoint" in capsys.readouterr().err


def test_force_overrules_a_refusal_and_says_so(capsys):
    X, y = clicks(1, 1000)
    save("new.csv", X, y * 0)
    assert run([*COMMAND, "--force"]) == 0
    assert "Forced    The click rate has collapsed" in capsys.readouterr().out
    assert Predictor("model.onnx").predict_proba(X)[:, 1].mean() < 0.1


@pytest.mark.skipif(sys.platform != "linux", reason="forks after loading the training libraries")
def test_a_kill_at_any_write_leaves_whole_files_and_running_again_finishes_the_update(tmp_path, monkeypatch):
    save("new.csv", *clicks(1, 500, drift=1))
    export_model(trained()).save("model.onnx")
    subprocess.run([sys.executable, "-m", "tests.training.online.killed_updates", tmp_path], cwd=ROOT, check=True)
    *killed, finished = sorted(tmp_path.glob("[0-9]*"), key=lambda folder: int(folder.name))
    old, new = files(), files(finished)

    assert len(killed) >= 4 and old["model.onnx"] != new["model.onnx"]
    for folder in killed:
        assert files(folder)["model.pkl"] == old["model.pkl"]
        assert files(folder)["model.onnx"] in (old["model.onnx"], new["model.onnx"])
    monkeypatch.chdir(shutil.copytree(killed[-1], tmp_path / "again"))
    assert run(COMMAND) == 0
    assert files()["model.onnx"] == new["model.onnx"]


def test_the_estimators_learner_and_rate_are_used():
    Path("model.pkl").write_bytes(pickle.dumps(copy.deepcopy(trained()).set_params(learner="bopr", online_rate=0.01)))
    X, y = clicks(1, 500)
    save("new.csv", X, y)
    expected = load("model.pkl").partial_fit(X, y).predict_proba(X)
    assert run(COMMAND) == 0
    assert np.array_equal(load("model.pkl").predict_proba(X), expected)


def test_rows_are_learned_once_in_whatever_file_they_come(capsys):
    X, y = clicks(1, 1500, drift=1)
    save("new.csv", X[:1000], y[:1000])
    save("same.csv.gz", X[:1000].iloc[:, ::-1], y[:1000], sep=";")
    X.assign(click=y)[200:600].to_parquet("part.parquet")
    save("both.csv", X, y)

    names = "new.csv", "same.csv.gz", "part.parquet", "both.csv"
    assert [run(["update", "model.pkl", name, "-o", "model.pkl"]) for name in names] == [0, 2, 2, 0]

    assert "Skipped   1,000 rows learned before" in capsys.readouterr().out
    expected = copy.deepcopy(trained()).partial_fit(X, y).predict_proba(X)
    assert np.array_equal(load("model.pkl").predict_proba(X), expected)


def test_a_file_beside_its_compressed_copy_is_learned_once(capsys):
    X, y = clicks(1, 600)
    for name, part in {"day-1.csv": slice(300), "day-1.csv.gz": slice(300), "day-2.csv": slice(300, 600)}.items():
        save(name, X[part], y[part])

    assert run(["update", "model.pkl", "day-*", "-o", "model.pkl", "--rate", "0.02"]) == 0

    assert "300 rows learned before" in capsys.readouterr().out
    expected = copy.deepcopy(trained()).set_params(online_rate=0.02).partial_fit(X, y).predict_proba(X)
    assert np.array_equal(load("model.pkl").predict_proba(X), expected)


def test_a_file_that_format_version_1_knew_by_its_digest_is_refused(capsys):
    save("new.csv", *clicks(1, 100))
    model = copy.deepcopy(trained()).partial_fit(*clicks(2, 100))
    model.online_.learned_files = [hashlib.sha256(Path("new.csv").read_bytes()).hexdigest()]
    Path("model.pkl").write_bytes(pickle.dumps(model))
    assert run(COMMAND) == 2
    assert "already learned from new.csv" in capsys.readouterr().err


def test_a_second_update_waits_and_learns_on_top_of_the_first():
    save("a.csv", *clicks(1, 300))
    save("b.csv", *clicks(2, 200))
    waiting, second = threading.Event(), []

    def note_waiting(stage, done):
        if stage.startswith("Waiting"):
            waiting.set()

    with ThreadPoolExecutor(1) as pool:

        def start_second(stage, done):
            if stage == "Learning" and not second:
                second.append(pool.submit(update, "model.pkl", "b.csv", "model.pkl", "m.onnx", progress=note_waiting))
                assert waiting.wait(60)

        update("model.pkl", "a.csv", "model.pkl", "m.onnx", progress=start_second)

    assert second[0].result().n_rows_since_training == load("model.pkl").online_.n_rows == 500
    assert set(files()) == {"a.csv", "b.csv", "model.pkl", "m.onnx"}


def test_tables_as_click_logs_come_teach_the_same(monkeypatch):
    X, y = clicks(1, 600, drift=1)
    table = X.assign(ad=X["ad"].str.replace("ad3", "广告"), click=y)
    expected = copy.deepcopy(trained()).set_params(online_rate=0.02).partial_fit(table, y).predict_proba(table)
    table[:200].to_csv("part-2.csv", index=False, encoding="gb18030")
    table[200:].to_csv("part-10.csv", index=False, encoding="gb18030")
    table.assign(day=table.index // 200).to_parquet("days", partition_cols=["day"])
    table.to_json("rows.jsonl", orient="records", lines=True)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(table.to_csv(index=False).encode())))

    for rows in ("part-2.csv part-10.csv --encoding gb18030", "part-* --encoding gb18030", "days", "rows.jsonl", "-"):
        assert run(["update", "model.pkl", *rows.split(), "-o", "new.pkl", "--rate", "0.02"]) == 0
        assert np.array_equal(load("new.pkl").predict_proba(table), expected)


def test_entries_that_libsvm_leaves_out_are_missing_for_trees_fitted_on_sparse_rows():
    X, y = clicks(1, 1000)
    X = sparse.csr_matrix(np.maximum(X[["price", "hour"]].to_numpy(), 0))
    Path("trees.pkl").write_bytes(pickle.dumps(trees := XGBClassifier(n_estimators=5, n_jobs=1).fit(X, y)))
    dump_svmlight_file(X, y, "rows.svm")
    options = read_options(missing=0)
    result = update("trees.pkl", "rows.svm", "new.pkl", "new.onnx", options=options, rate=0.02)
    assert result.old.ne == pytest.approx(measure(y, trees.predict_proba(X)).ne, rel=1e-5)
    np.testing.assert_allclose(Predictor("new.onnx").predict_proba(X), load("new.pkl").predict_proba(X), atol=1e-5)


def test_a_learned_category_matches_however_pandas_reads_it():
    X, y = clicks(1, 600)
    X["ad"] = np.where(y, "007", " 08")
    save("new.csv", X, y)
    assert run([*COMMAND, "--rate", "0.05"]) == 0
    rows, served = pd.read_csv("new.csv"), Predictor("model.onnx")
    assert rows["ad"].dtype == np.int64
    assert np.array_equal(served.predict_proba(rows), served.predict_proba(X))
    np.testing.assert_allclose(load("model.pkl").predict_proba(rows), served.predict_proba(X), atol=1e-5)
    assert (served.predict_proba(rows) > served.predict_proba(X.assign(ad="9")))[y == 1, 1].all()


def test_learned_rows_are_known_once_pandas_has_sorted_them_and_respelled_their_ids(capsys):
    X, y = clicks(1, 400)
    save("new.csv", X.assign(ad=[f"{k:05}" for k in range(400)]), y)
    pd.read_csv("new.csv").sort_values("hour").to_parquet("sorted.parquet")
    assert run(COMMAND) == 0
    assert run(["update", "model.pkl", "sorted.parquet", "-o", "model.pkl"]) == 2
    assert "already learned" in capsys.readouterr().err


def test_questions_come_with_a_command_to_copy_and_are_asked_once(capsys):
    trees, encoder, head = users_parts()
    Path("parts.pkl").write_bytes(pickle.dumps({"trees": trees, "encoder": encoder, "lr": head, "fill": np.ones(2)}))
    for seed in (1, 2, 3):
        save(f"{seed}.csv", *clicks(seed, 300))

    assert run(["update", "parts.pkl", "1.csv", "-o", "new.pkl", "--threshold", "0.2"]) == 2
    assert run(shlex.split(capsys.readouterr().err.splitlines()[-1])[1:]) == 0
    assert run(["update", "new.pkl", "2.csv", "-o", "new.pkl", "--ignore", "fill"]) == 0
    assert run(["update", "new.pkl", "3.csv", "-o", "new.pkl", "--rounds", "2"]) == 2
    assert "first updated without that --rounds" in capsys.readouterr().err
    assert run(["update", "new.pkl", "3.csv", "-o", "new.pkl"]) == 0

    X = clicks(4, 300)[0]
    for served in (Predictor("new.onnx"), Predictor(to_onnx("new.pkl"))):
        assert np.array_equal(served.predict(X), served.predict_proba(X)[:, 1] >= 0.2)


class OwnModel:
    """Its head reads the leaves in a layout, and it decides at a threshold, that only its code shows."""

    def __init__(self, X, y):
        self.trees, _, head = users_parts()
        self.head = clone(head).fit(self.features(X), y)

    def features(self, X):
        return np.eye(15)[self.trees.apply(X)[:, :, 0].astype(int) - 1].reshape(len(X), -1)

    def predict_proba(self, X):
        return self.head.predict_proba(self.features(X))

    def predict(self, X):
        return (self.predict_proba(X)[:, 1] >= 0.25).astype(int)


@pytest.mark.filterwarnings("ignore:X has feature names")
def test_what_a_users_code_showed_is_kept_where_that_code_is_not_run():
    X, y = clicks(0, 1000)
    X = X[["price", "hour"]]
    save("new.csv", *clicks(1, 300))
    update(OwnModel(X, y), "new.csv", "new.pkl", "new.onnx", options=read_options(X), rate=0.02)
    first, later = Predictor("new.onnx"), Predictor(to_onnx("new.pkl"))
    assert np.array_equal(later.predict_proba(X), first.predict_proba(X))
    assert np.array_equal(later.predict(X), later.predict_proba(X)[:, 1] >= 0.25)


def test_a_threshold_that_was_stated_for_the_replaced_graph_is_kept():
    Path("model.onnx").write_bytes(to_onnx(trained(), threshold=0.2).SerializeToString())
    for seed in (1, 2):
        save("new.csv", *clicks(seed, 200))
        assert run(COMMAND) == 0
        assert Predictor("model.onnx").signature.decision.threshold == 0.2


@pytest.mark.parametrize("model", [trained, users_parts])
def test_a_question_from_loading_is_asked(model, monkeypatch, capsys):
    findings = (Question("version", "Another release saved it."),)
    monkeypatch.setattr(updating, "load", lambda _, options: (model(), replace(options, findings=findings)))
    X, y = clicks(1, 200)
    save("new.csv", X, y)
    command = ["update", "model.pkl", "new.csv", "-o", "new.pkl"]
    assert run(command) == 2
    assert "Another release saved it" in capsys.readouterr().err
    pd.DataFrame({"p": Predictor(to_onnx(model())).predict_proba(X)[:, 1]}).to_csv("scores.csv", index=False)
    assert run([*command, "--data", "new.csv", "--expect", "scores.csv"]) == 0
