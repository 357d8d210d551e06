"""`predict` gives a score for every row, from whichever files hold them."""

import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix
from sklearn.datasets import dump_svmlight_file
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor
from treelr_export.cli.main import run
from xgboost import XGBRegressor

from treelr_export import to_onnx

WORDS = pd.DataFrame({"keyword": ["shoes", "hats", "total", "hats"], "site": list("abab"), "city": list("xxyy")})


@pytest.fixture(scope="module")
def words():
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    model = make_pipeline(encoder, DecisionTreeRegressor(random_state=0)).fit(WORDS, [1, 2, 3, 4])
    return model, to_onnx(model)


@pytest.fixture
def predict(tmp_path, monkeypatch, capsys):
    """Returns the scores and the report, or None and the error."""
    monkeypatch.chdir(tmp_path)

    def command(graph, *arguments, text=None):
        Path("model.onnx").write_bytes(graph.SerializeToString())
        if text is not None:
            Path("rows").write_text(text)
        status = run(["predict", "model.onnx", *arguments, "-o", "scores.csv"])
        printed = capsys.readouterr()
        return (None, printed.err) if status else (pd.read_csv("scores.csv", dtype={"id": str}), printed.out)

    return command


def test_files_and_standard_input_are_scored_in_order(words, predict, monkeypatch):
    WORDS[:2].to_csv("a.csv", index=False, encoding="utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(WORDS[2:].to_csv(index=False).encode("utf-16"))))
    scores, _ = predict(words[1], "a.*", "-", "--encoding", "utf-16", "--keep", "site,CITY", "--keep", "keyword")
    assert scores.equals(WORDS[["site", "city", "keyword"]].assign(prediction=[1, 2, 3, 4]))


def test_no_file_of_a_folder_is_overwritten(words, predict):
    WORDS.to_csv("scores.csv", index=False)
    assert "is also an input" in predict(words[1], "*.csv")[1]


@pytest.mark.parametrize("options", [[], ["--no-header"]])
def test_a_first_row_that_is_mostly_empty_is_no_title(options, words, predict):
    scores, _ = predict(words[1], "rows", *options, text="hats,,\nshoes,a,x\nhats,b,y\nshoes,b,x\n")
    rows = pd.DataFrame([["hats", "", ""], ["shoes", "a", "x"], ["hats", "b", "y"], ["shoes", "b", "x"]])
    assert scores["prediction"].tolist() == words[0].predict(rows.set_axis(WORDS.columns, axis=1)).tolist()
    assert "Row 1 has 1 cells" in predict(words[1], "rows", *options, text="hats\nshoes,a,x\nshoes,b,y\n")[1]


def test_a_first_row_is_not_taken_for_names_on_a_guess(predict):
    graph = to_onnx(DecisionTreeRegressor().fit([[0, 0, 0], [1, 1, 1]], [1, 2]))
    assert "--header or --no-header" in predict(graph, "rows", text="0,1,2\n0.5,1,1\n3,1,1\n")[1]
    assert len(predict(graph, "rows", text="0,1,2\n0.5,1,1\n3.0,1,1\n")[0]) == 2


def test_a_last_row_of_the_category_total_is_data(words, predict):
    assert predict(words[1], "rows", text=WORDS[:3].to_csv(index=False))[0]["prediction"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("options", [[], ["--keep", "site"]])
@pytest.mark.parametrize("rows", [",,\nhats,a,x\n", "hats,a,x\n,,\n", "hats,a,x\n-,-,-\n"])
def test_an_empty_row_is_scored_or_refused(rows, options, words, predict):
    assert "--score-empty-rows" in predict(words[1], "rows", *options, text="keyword,site,city\n" + rows)[1]
    assert len(predict(words[1], "rows", "--score-empty-rows", *options)[0]) == 2


def test_the_report_counts_kept_cells_that_were_changed(words, predict):
    ids = ["-12", "+4912", "+49 170 123456", "a-b"]
    scores, report = predict(words[1], "rows", "--keep", "id", text=WORDS.assign(id=ids).to_csv(index=False))
    assert scores["id"].tolist() == ids and "apostrophe" not in report
    ids[:2] = "=1+1", "-A1"
    scores, report = predict(words[1], "rows", "--keep", "id", text=WORDS.assign(id=ids).to_csv(index=False))
    assert scores["id"].tolist() == ["'=1+1", "'-A1", *ids[2:]] and "2 cells gained a leading apostrophe" in report


@pytest.mark.parametrize("model", [XGBRegressor(n_estimators=3, n_jobs=1), DecisionTreeRegressor(max_depth=4)])
def test_libsvm_scores_as_the_library_scores_the_sparse_matrix(model, predict):
    rng = np.random.default_rng(0)
    dense = rng.integers(-9, 9, (200, 4)) * (rng.random((200, 4)) < 0.6) / 4
    y = dense.sum(axis=1) + 5 * (dense[:, 1] == 0)
    graph = to_onnx(model.fit(csr_matrix(dense), y), csr_matrix(dense))
    for first_index in (0, 1):
        dump_svmlight_file(dense, y, "rows", zero_based=not first_index)
        np.testing.assert_allclose(predict(graph, "rows")[0]["prediction"], model.predict(csr_matrix(dense)), atol=1e-5)

        inner = csr_matrix(dense * [0, 1, 1, 0])
        dump_svmlight_file(inner, y, "rows", zero_based=not first_index)
        assert "could be index 0 or index 1" in predict(graph, "rows")[1]
        scores, _ = predict(graph, "rows", "--first-index", str(first_index))
        np.testing.assert_allclose(scores["prediction"], model.predict(inner), atol=1e-5)
    assert "run from 0 to 4, but the model reads 4" in predict(graph, "rows", text="1 0:1 4:1\n")[1]


def test_a_zero_entry_is_refused_where_the_file_reads_zero_as_missing(predict):
    X = csr_matrix([[0.0, 1], [2, 0], [-1, 3], [0, 0]])
    graph = to_onnx(XGBRegressor(n_estimators=2, n_jobs=1).fit(X, [1, 2, 3, 4]), X)
    assert "has entries of value 0" in predict(graph, "rows", text="1 0:0 1:1\n")[1]
