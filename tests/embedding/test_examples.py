"""The C++ and Java examples, built and run."""

import pickle
import shutil
import subprocess
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from treelr_export.cli.main import run as treelr_export

from tests.embedding.cases import SITES, Case, check_driver, clicks, make_case, with_ids, with_missing_values
from tests.embedding.toolchain import HERE, events, run, write_rows
from treelr_export import Predictor, kernel_library
from treelr_export.data.atomic import write_bytes

pytestmark = pytest.mark.embedding
N_CALLS = 1_000_000


@contextmanager
def serving(programs, model, table, scores):
    """The example under load until it has swapped once. Its next line of output is `next(lines)`."""
    options = ["--kernel", kernel_library(), "--output", scores, "--threads", "2", "--seconds", "0", "--swaps", "1"]
    command = ["timeout", "120", *programs.example, model, table, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8") as process:
        try:
            yield iter(process.stdout)
            assert process.wait() == 0
        finally:
            process.terminate()


def test_scores_agree_with_python(programs, kernel, cases, tmp_path):
    for name in ("categories", "ids"):
        assert set(SITES) <= set(cases[name].rows.text[:, 0])
    assert np.isnan(cases["missing"].rows.numbers).any()
    check_driver(programs.driver, kernel, list(cases.values()), tmp_path)


def test_the_program_scores_a_file_and_prints_latency(programs, kernel, cases, tmp_path):
    case, options = cases["categories"], ["--batch", "1,64", "--seconds", "0.02", "--kernel", kernel]
    loaded, *timed = events(run(*programs.example, case.model, case.table, "--output", tmp_path / "s", *options).stdout)
    case.check(tmp_path / "s")
    assert loaded["engine"] == ("kernel" if kernel else "onnxruntime") and int(loaded["golden_rows"]) > 12
    assert [event["batch"] for event in timed] == ["1", "64"]
    assert all(0 < float(event["p50_us"]) <= float(event["p99_us"]) for event in timed)


def test_a_plain_file_is_reported_as_running_on_onnxruntime(programs, tmp_path):
    case = make_case(with_missing_values(), tmp_path, "plain", plain=True, golden=False)
    options = ["--kernel", kernel_library(), "--seconds", "0", "--output", tmp_path / "s"]
    loaded, _ = events(run(*programs.example, case.model, case.table, *options).stdout)
    assert (loaded["engine"], loaded["golden_rows"]) == ("onnxruntime", "0")
    case.check(tmp_path / "s")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("order", "Golden row"), ("float32", "Golden row"), ("type", "needs the text column 'site'")],
)
def test_a_service_that_feeds_the_model_wrongly_does_not_start(programs, cases, fault, message):
    assert message in run(*programs.driver, "fault", "", cases["categories"].model, fault, status=2).stderr


def test_rows_without_a_column_are_refused(programs, cases):
    done = run(*programs.example, cases["categories"].model, cases["missing"].table, status=2)
    assert "The rows have no column 'site'" in done.stderr


def test_a_bad_file_is_not_swapped_in_and_one_with_another_column_order_is(programs, cases, tmp_path):
    model, new = shutil.copy(cases["categories"].model, tmp_path / "served.onnx"), cases["reordered"]
    with serving(programs, model, new.table, tmp_path / "s") as lines:
        assert next(lines).startswith("loaded")
        write_bytes(model, new.model.read_bytes()[:5000])
        assert next(lines).startswith("Keeping the old model")
        write_bytes(model, cases["ids"].model.read_bytes())
        assert "other classes" in next(line for line in lines if line.strip())
        write_bytes(model, new.model.read_bytes())
        assert next(lines).startswith("swapped")
    new.check(tmp_path / "s")


def test_a_million_calls_on_eight_threads_with_swaps_are_right_in_flat_memory(programs, cases):
    first, second = cases["categories"], cases["reordered"]
    done = run(*programs.driver, "stress", kernel_library(), first.model, second.model, first.table, N_CALLS)
    print(done.stdout)
    counts = {key: int(value) for key, value in events(done.stdout)[0].items() if key != "event"}
    assert counts["wrong"] == 0 and counts["swaps"] >= 10
    assert N_CALLS / 10 < counts["on_first"] < N_CALLS * 0.9
    assert counts["late_kb"] - counts["early_kb"] < 8000  # 16 bytes a call would show


def test_closing_javas_session_options_under_a_live_session_is_safe(java, cases):
    model = cases["missing"].model
    (event,) = events(run(*java.driver, "close", kernel_library(), model, 4).stdout)
    assert float(event["score"]) == pytest.approx(Predictor(model).predict_proba(np.zeros((1, 4)))[0, 1], abs=1e-6)


def test_stored_files_score_as_they_did(programs, kernel, tmp_path):
    folder = HERE.parent / "stored" / "version-1"
    rows = pd.read_csv(folder / "rows.csv", dtype=str, keep_default_na=False)
    write_rows(tmp_path / "rows.tsv", rows.to_dict("list"))
    scores = {name: rows[name].to_numpy(float) for name in ("model", "sets")}
    stored = [Case(folder / f"{name}.onnx", tmp_path / "rows.tsv", None, np.c_[1 - p, p]) for name, p in scores.items()]
    check_driver(programs.driver, kernel, stored, tmp_path)


def test_java_picks_up_a_file_that_update_refreshes(java, tmp_path):
    case, pickled = make_case(model := with_ids(), tmp_path, "model"), tmp_path / "model.pkl"
    pickled.write_bytes(pickle.dumps(model))
    X, signal = clicks(5)
    X["site"] = X["site"].replace("plain\0ly", "plain")  # a CSV file holds no NUL
    X.assign(click=(signal + 2 * (X["site"] == "🙂") > 1).astype(int)).to_csv(tmp_path / "new.csv", index=False)
    with serving(java, case.model, case.table, tmp_path / "s") as lines:
        (loaded,) = events(next(lines))
        assert treelr_export(["update", str(pickled), str(tmp_path / "new.csv"), "-o", str(pickled)]) == 0
        (swapped,) = events(next(lines))
    assert swapped["event"] == "swapped" and swapped["model"] != loaded["model"] and int(swapped["golden_rows"]) > 0
    expected = pickle.loads(pickled.read_bytes())._to_source().reference(case.rows).scores
    assert np.abs(expected - case.expected).max() > 0.01
    np.testing.assert_allclose(np.loadtxt(tmp_path / "s"), expected, rtol=0, atol=1e-5)
