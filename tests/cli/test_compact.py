import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.datasets import dump_svmlight_file
from sklearn.ensemble import RandomTreesEmbedding
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from treelr_export.cli.main import run

from treelr_export import ParityError, Predictor, to_onnx, verify
from treelr_export.data import libsvm
from treelr_export.graph.metadata import golden_entries

USED = [2, 5, 11]
X = np.zeros((300, 14))
X[:, USED] = np.random.default_rng(0).normal(size=(300, 3))
Y = (X.sum(axis=1) > 0).astype(int)
FRAME = pd.DataFrame(X).add_prefix("f")


def trees():
    return LGBMClassifier(n_estimators=8, num_leaves=6, n_jobs=1, verbose=-1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(model, *options):
    Path("model.pkl").write_bytes(pickle.dumps(model))
    assert run(["model.pkl", "--compact", *options]) == 0
    return model


def predicted(*arguments):
    assert run(["predict", "model.onnx", *arguments, "-o", "scores.csv"]) == 0
    return pd.read_csv("scores.csv").filter(like="prob").to_numpy()[:, -1]


def test_the_file_takes_the_used_columns_and_says_so(capsys):
    model = export(trees().fit(FRAME, Y))
    assert "kept 3 of the model's 14 columns" in capsys.readouterr().out
    assert run(["inspect", "model.onnx", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["inputs"][0]["columns"] == ["f2", "f5", "f11"]
    assert report["source"]["compact"] == {"n_columns": 14, "positions": USED}
    assert run(["verify", "model.pkl", "--onnx", "model.onnx"]) == 0
    assert run(["model.pkl"]) == 0  # it is this model's file, so it may be replaced
    assert "compact" not in Predictor("model.onnx").signature.source
    assert {*golden_entries(to_onnx(model, compact=True))[-1]["cells"]} == {"f2", "f5", "f11"}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("table", ["whole", "kept", "no header", "from 1", "libsvm 0", "libsvm 1"])
def test_predict_reads_the_models_table_or_the_kept_columns(table, named):
    model = export(trees().fit(FRAME if named else X, Y))
    options = []
    if table.startswith("libsvm"):
        dump_svmlight_file(sparse.csr_matrix(X), Y, "rows.txt", zero_based=table[-1] == "0")
        options = ["--first-index", table[-1]]
    elif table == "from 1" and not named:  # the same names as the generated ones, for other columns
        FRAME.set_axis([f"x{i + 1}" for i in range(14)], axis=1).to_csv("rows.txt", index=False)
    else:
        frame = FRAME.iloc[:, USED] if table == "kept" else FRAME
        frame.to_csv("rows.txt", index=False, header=table != "no header")
    np.testing.assert_allclose(predicted("rows.txt", *options), model.predict_proba(FRAME)[:, 1], atol=1e-6)


def test_names_from_the_sample_survive_verify():
    FRAME.to_csv("rows.csv", index=False)
    FRAME.assign(id=1).iloc[:, ::-1].to_csv("other.csv", index=False)
    model = export(trees().fit(X, Y), "--data", "rows.csv")
    assert Predictor("model.onnx").signature.names == ("f2", "f5", "f11")
    np.testing.assert_allclose(predicted("other.csv"), model.predict_proba(X)[:, 1], atol=1e-6)
    for rows in (None, X, "rows.csv"):
        assert verify(model, "model.onnx", rows).coverage.is_complete


@pytest.mark.parametrize("other", [np.roll(X, 1, axis=1), X[:, :13]], ids=["moved", "narrower"])
def test_verify_refuses_a_model_of_other_columns(other):
    with pytest.raises(ParityError, match="exported from"):
        verify(trees().fit(other, Y), to_onnx(trees().fit(X, Y), compact=True))


def test_text_columns_and_terms_are_kept_only_where_they_count():
    frame = FRAME.assign(site=np.where(Y, "a", "b"), city=np.resize(["p", "q"], len(Y)), price=X[:, 2] ** 2)
    steps = [
        ("trees", RandomTreesEmbedding(3, max_depth=2, random_state=0), ["f0", "f5"]),
        ("ids", OneHotEncoder(handle_unknown="ignore"), ["city", "site"]),
        ("raw", "passthrough", ["f1", "price"]),
    ]
    model = make_pipeline(ColumnTransformer(steps), LogisticRegression()).fit(frame, Y)
    model[-1].coef_[:, model[0].output_indices_["ids"].start + np.arange(2)] = 0
    predictor = Predictor(to_onnx(model, frame, compact=True, leaves=True, margin=True))
    assert predictor.signature.names == ("f5", "site", "price")
    np.testing.assert_allclose(predictor.predict_proba(frame), model.predict_proba(frame), atol=1e-6)


def test_a_model_that_reads_no_column_keeps_one():
    model = trees().fit(np.zeros((300, 4)), Y)
    np.testing.assert_allclose(Predictor(to_onnx(model, compact=True)).predict_proba([[1.0]])[0, 1], Y.mean(), 1e-6)


def test_update_keeps_a_file_compact():
    model = trees().fit(FRAME, Y)
    leaves = model.predict(FRAME, pred_leaf=True)
    encoder = OneHotEncoder().fit(leaves)
    export((model, encoder, LogisticRegression().fit(encoder.transform(leaves), Y)), "-o", "new.onnx")
    FRAME.assign(click=Y).to_csv("rows.csv", index=False)
    assert run(["update", "model.pkl", "rows.csv", "-o", "new.pkl"]) == 0
    assert Predictor("new.onnx").signature.names == ("f2", "f5", "f11")
    assert "Online updates" in Predictor("new.onnx").signature.source["found"][-1]


def test_update_keeps_a_sparse_sample_sparse():
    rows = sparse.csr_matrix(X)
    model = trees().fit(rows, Y)
    leaves = model.predict(rows, pred_leaf=True)
    encoder = OneHotEncoder().fit(leaves)
    head = LogisticRegression().fit(encoder.transform(leaves), Y)
    Path("model.pkl").write_bytes(pickle.dumps((model, encoder, head)))
    dump_svmlight_file(rows, Y, "rows.svm")
    np.savetxt("scores.csv", head.predict_proba(encoder.transform(leaves))[:, 1])
    proof = ["--data", "rows.svm", "--expect", "scores.csv", "--first-index", "0"]
    assert run(["update", "model.pkl", "rows.svm", "-o", "new.pkl", *proof]) == 0
    assert run(["verify", "new.pkl", "--onnx", "new.onnx"]) == 0
    saved = pickle.loads(Path("new.pkl").read_bytes()).sample_rows
    assert [sparse.issparse(numbers) for numbers, _ in saved.values()] == [True]


def test_libsvm_of_many_indices_can_be_scored_with_a_compact_file(monkeypatch, capsys):
    monkeypatch.setattr(libsvm, "MAX_COLUMNS", 5)
    dump_svmlight_file(X + 1e-3, Y, "rows.svm")
    model = export(trees().fit(X, Y), "--data", "rows.svm")
    np.testing.assert_allclose(predicted("rows.svm"), model.predict_proba(X + 1e-3)[:, 1], atol=1e-6)
    assert run(["model.pkl"]) == 0
    assert run(["predict", "model.onnx", "rows.svm", "-o", "scores.csv"]) == 2
    assert "over 5 different indices" in capsys.readouterr().err


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("named", [True, False])
def test_predictor_reads_the_models_rows_or_the_kept_columns(named, plain):
    model = trees().fit(FRAME if named else X, Y)
    predictor = Predictor(to_onnx(model, compact=True, plain=plain))
    frame = FRAME if named else FRAME.set_axis([f"x{i + 1}" for i in range(14)], axis=1)  # names of other columns
    kept = X[:, USED]
    for rows in (X, X.tolist(), sparse.csr_matrix(X), frame, frame.to_dict("records"), kept, sparse.coo_matrix(kept)):
        np.testing.assert_allclose(predictor.predict_proba(rows), model.predict_proba(FRAME), atol=1e-6)


@pytest.mark.parametrize("options", [[], ["--compact"]])
def test_predict_keeps_wide_libsvm_rows_sparse(monkeypatch, options):
    rows = sparse.hstack([sparse.csr_matrix((len(X), 600)), sparse.csr_matrix(X)], format="csr")
    model = trees().fit(rows, Y)
    Path("model.pkl").write_bytes(pickle.dumps(model))
    assert run(["model.pkl", *options]) == 0
    dump_svmlight_file(rows[:100], Y[:100], "a.svm")
    dump_svmlight_file(rows[100:], Y[100:], "b.svm")
    monkeypatch.delattr(libsvm.LibsvmFile, "blocks")
    scores = predicted("a.svm", "b.svm", "--first-index", "0", "--keep", "label")
    np.testing.assert_allclose(scores, model.predict_proba(rows)[:, 1], atol=1e-6)
    assert pd.read_csv("scores.csv")["label"].tolist() == Y.tolist()
