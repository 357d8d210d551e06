import pickle
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler
from treelr_export.cli.main import run
from xgboost import XGBClassifier

from tests.forests import random_rows, random_scorer
from tests.graph.test_graph import with_text_and_terms
from tests.predictor import exported
from tests.strategies import fitted, numbers, target
from treelr_export import Predictor, TreeLRError, kernel_library, to_onnx
from treelr_export.graph.build import build_model
from treelr_export.model import evaluate
from treelr_export.model.columns import decode, positions
from treelr_export.model.link import LOGISTIC


def graph(scorer, **options):
    return build_model(scorer, dtype="float64", source={}, **options)


@pytest.mark.parametrize("plain, engine", [(False, "kernel"), (True, "onnxruntime")])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_pickled_predictor_scores_alike_on_any_number_of_threads(plain, engine, threads):
    scorer = random_scorer(1, link=LOGISTIC)
    predictor, rows = (
        pickle.loads(pickle.dumps(Predictor(graph(scorer, plain=plain), threads))),
        random_rows(scorer, 7001, "f8"),
    )
    expected = evaluate.scores(scorer, rows)
    assert predictor.engine == engine
    np.testing.assert_allclose(predictor.predict_proba(rows), expected, rtol=1e-6)
    np.testing.assert_array_equal(predictor.predict(rows[:50]), expected[:50].argmax(axis=1))


@pytest.mark.parametrize("n_rows", [0, 1, 1500])
@pytest.mark.parametrize("plain", [False, True])
def test_text_scores_alike_however_a_table_stores_it(n_rows, plain):
    scorer, matrix = with_text_and_terms(LOGISTIC)
    rows, (numeric, text) = decode(scorer.columns, matrix[:n_rows]), positions(scorer.columns)
    names = [column.name for column in scorer.columns]
    strings = pd.DataFrame(rows.text, columns=[names[i] for i in text], dtype="string")
    frame = pd.DataFrame(rows.numbers, columns=[names[i] for i in numeric]).join(strings.mask(strings == ""))
    many = pd.CategoricalDtype([*map(str, range(3000)), *set(rows.text.ravel()) - {"", "0"}])
    kinds = [frame.astype(dict.fromkeys(strings, kind)) for kind in ("string", object, "category", many)]
    predictor = Predictor(graph(scorer, plain=plain))
    chunked = pa.concat_tables([pa.table(frame[:700]), pa.table(frame[700:])])
    for table in (*kinds, chunked, pa.table(kinds[2]), pl.from_pandas(frame)):
        np.testing.assert_allclose(predictor.predict_proba(table), evaluate.scores(scorer, matrix[:n_rows]), rtol=2e-6)


@pytest.mark.parametrize("library", ["XGB", "LGBM"])
def test_an_absent_sparse_entry_is_what_the_library_takes_it_for(library):
    X = numbers(0, 400, 4, zeros=0.3)
    model, rows = fitted(library, X, 2), sparse.csr_matrix(X)
    np.testing.assert_allclose(Predictor(to_onnx(model, X)).predict_proba(rows), model.predict_proba(rows), atol=1e-6)


def test_sparse_rows_are_refused_where_the_parts_would_read_them_differently():
    X = numbers(0, 400, 4, zeros=0.3)
    model = make_pipeline(MaxAbsScaler(), XGBClassifier(n_estimators=3)).fit(X, target(X, 2))
    with pytest.raises(TreeLRError, match="Pass a dense array"):
        Predictor(to_onnx(model, X)).predict_proba(sparse.csr_matrix(X))


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil"])
def test_a_stored_zero_is_refused_where_the_file_reads_zero_as_missing(layout):
    scorer = random_scorer(0)
    predictor = Predictor(build_model(scorer, dtype="float64", source={"absent": "missing", "stored_zero": "unclear"}))
    rows = sparse.csr_matrix(([0.0, 2.0], ([0, 1], [0, 1])), shape=(2, 6))
    with pytest.raises(TreeLRError, match=r"eliminate_zeros\(\).*missing=nan"):
        predictor.predict(rows.asformat(layout))
    rows.eliminate_zeros()
    expected = evaluate.scores(scorer, np.where(rows.toarray() == 0, np.nan, 2.0))[:, 0]
    np.testing.assert_allclose(predictor.predict(rows.asformat(layout)), expected, rtol=1e-6)


def test_an_estimator_is_told_to_be_exported_first():
    with pytest.raises(TreeLRError, match=r"given a LGBMClassifier.*Predictor\(to_onnx\(model\)\)"):
        Predictor(exported.numeric()[0])


def test_a_file_with_tables_of_another_version_runs_on_its_standard_body():
    scorer = random_scorer(0)
    proto, rows = graph(scorer), random_rows(scorer, 20, "f8")
    proto.graph.node[0].op_type = proto.functions[0].name = "ScoreFloat64V3"
    assert Predictor(proto).engine == "onnxruntime"
    np.testing.assert_array_equal(Predictor(proto).predict(rows), evaluate.scores(scorer, rows)[:, 0])


def test_classes_and_feature_names_are_those_of_the_source_model():
    (model, frame), predictor = exported.with_text(), Predictor(exported.onnx_bytes(exported.with_text))
    assert predictor.classes_.tolist() == model.classes_.tolist()
    assert predictor.feature_names_in_.tolist() == list(frame)
    unnamed_regressor = Predictor(graph(random_scorer(0), named=False))
    assert not hasattr(unnamed_regressor, "classes_") and not hasattr(unnamed_regressor, "feature_names_in_")


def test_inspect_names_the_reference_of_the_parity_check(tmp_path, capsys):
    (tmp_path / "m.onnx").write_bytes(exported.onnx_bytes(exported.numeric))
    assert run(["inspect", str(tmp_path / "m.onnx")]) == 0
    report = capsys.readouterr().out
    assert "checked at export against" in report and "unrecorded" not in report


def test_other_files_are_refused_by_name(tmp_path):
    proto = graph(random_scorer(0))
    newer = proto.SerializeToString().replace(b'"version": 1', b'"version": 9')
    for content, message in ((b"", "not written by"), (newer[:999], "cut off"), (newer, "Upgrade treelr-export")):
        (tmp_path / "m.onnx").write_bytes(content)
        with pytest.raises(TreeLRError, match=f"m.onnx.*{message}"):
            Predictor(tmp_path / "m.onnx")


def test_predictor_loads_no_trainer_and_needs_no_program_on_the_path(tmp_path):
    onnx.save(graph(random_scorer(0)), tmp_path / "m.onnx")
    code = (
        "import os, sys, treelr_export; os.environ['PATH'] = '';"
        "p = treelr_export.Predictor(sys.argv[1]); p.predict([[0] * 6]);"
        "print(p.engine, {'sklearn', 'xgboost', 'pandas', 'onnxruntime', 'onnx'} & set(sys.modules));"
        "import onnx; assert treelr_export.Predictor(onnx.load(sys.argv[1])).engine == 'kernel'"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.onnx"], text=True) == "kernel set()\n"


def test_the_kernel_command_copies_the_library_or_says_what_to_install(tmp_path, monkeypatch, capsys):
    assert run(["kernel", "-o", str(tmp_path)]) == 0
    assert (tmp_path / kernel_library().name).read_bytes() == kernel_library().read_bytes()
    assert run(["kernel", "--target", "riscv64-linux"]) == 2
    monkeypatch.setenv("TREELR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert run(["kernel", "-o", str(tmp_path)]) == 2
    errors = capsys.readouterr().err
    assert "Choose one of x86_64-linux" in errors and "pip install ziglang" in errors
