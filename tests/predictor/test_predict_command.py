import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.tree import DecisionTreeRegressor
from treelr_export.cli.main import run

from tests.predictor import exported
from treelr_export import TreeLRError, to_onnx
from treelr_export.batch import score_file
from treelr_export.data import delimited
from treelr_export.data.scores import read_scores
from treelr_export.data.tables import open_table


@pytest.fixture
def predict(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(model, *arguments, status=0):
        (tmp_path / "model.onnx").write_bytes(model if isinstance(model, bytes) else exported.onnx_bytes(model))
        assert run(["predict", "model.onnx", *arguments]) == status, capsys.readouterr().err
        return capsys.readouterr()

    return command


@pytest.mark.parametrize("make", [exported.numeric, exported.with_text])
@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_scores_agree_with_the_library(make, ending, predict, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 4096)
    model, frame = make()
    shuffled = frame.iloc[:, ::-1].assign(unused="x")
    getattr(shuffled, f"to_{ending}")(f"rows.{ending}")
    report = json.loads(predict(make, f"rows.{ending}", "-o", f"scores.{ending}", "--json").out)
    assert report["n_rows"] == len(frame)
    assert report["columns"] == [*(f"probability_{label}" for label in model.classes_), "label"]
    np.testing.assert_allclose(read_scores(f"scores.{ending}"), model.predict_proba(frame), atol=1e-6)
    assert open_table(f"scores.{ending}").read()["label"].to_pylist() == model.predict(frame).tolist()


@pytest.mark.parametrize("cell", ["OSLO", "Oslo.", "\uff2fslo"])
def test_a_known_category_in_another_spelling_is_not_silently_unseen(cell, predict, tmp_path):
    (tmp_path / "rows.csv").write_text(f"price,city\n0.5,Oslo\n0.5,{cell}\n", "utf-8")
    predict(exported.with_text, "rows.csv", "-o", "scores.csv")
    expected = exported.with_text()[0].predict_proba(
        exported.with_text()[1].query("city == 'Oslo'")[:1].assign(price=0.5)
    )
    np.testing.assert_allclose(read_scores("scores.csv"), [expected[0]] * 2, atol=1e-6)


def test_kept_columns_stay_as_typed_and_formulas_stay_text(predict, tmp_path):
    ids = ["007", "10000169349117863715", "1.50", "NA", "-5", "", '"a,b"', "=SUM(A1)"]
    (tmp_path / "rows.csv").write_text("ID,label,price,city\n" + "".join(f"{i},1,0.5,Oslo\n" for i in ids))
    predict(exported.with_text, "rows.csv", "-o", "scores.csv", "--keep", "id,label")
    header, *lines = (tmp_path / "scores.csv").read_text("utf-8").splitlines()
    assert header == "ID,label,probability_nö,probability_yes,predicted_label"
    assert [line.rsplit(",", 4)[0] for line in lines] == [*ids[:-1], "'=SUM(A1)"]


def test_parquet_keeps_the_type_of_an_id(predict):
    table = pa.table({"id": pa.array([2**64 - 1, None], pa.uint64()), "price": [1, 2], "city": ["Oslo", None]})
    pq.write_table(table, "rows.parquet")
    predict(exported.with_text, "rows.parquet", "-o", "scores.parquet", "--keep", "id")
    assert pq.read_table("scores.parquet")["id"].equals(table["id"])


def test_a_model_without_names_reads_by_position_around_kept_columns(predict, tmp_path):
    model = to_onnx(DecisionTreeRegressor().fit([[0, 0], [0, 1]], [2.5, 4]), leaves=True).SerializeToString()
    (tmp_path / "rows.csv").write_text("id,a,b\nx,0,1\ny,0,0\n")
    predict(model, "rows.csv", "-o", "scores.csv", "--keep", "id")
    assert (tmp_path / "scores.csv").read_text() == "id,prediction,leaf\nx,4,2\ny,2.5,1\n"
    assert "reads 2 columns, but the table has 3" in predict(model, "rows.csv", "-o", "scores.csv", status=2).err


def test_margins_come_before_the_leaves(predict, tmp_path):
    model, frame = exported.numeric()
    frame.to_parquet("rows.parquet")
    predict(exported.onnx_bytes(exported.numeric, leaves=True, margin=True), "rows.parquet", "-o", "scores.parquet")
    scores, leaves = pd.read_parquet("scores.parquet"), [f"leaf_{tree}" for tree in range(6)]
    assert list(scores) == ["probability_0", "probability_1", "label", "margin", *leaves]
    np.testing.assert_allclose(scores["margin"], model.predict(frame, raw_score=True), atol=1e-6)
    np.testing.assert_array_equal(scores[leaves], model.predict(frame, pred_leaf=True))


def test_an_error_in_python_names_the_argument(tmp_path):
    (tmp_path / "rows.csv").write_text("price,city\n1,Oslo\n,\n2,Oslo\n")
    with pytest.raises(TreeLRError, match="In Python, --score-empty-rows is score_empty_rows=True"):
        score_file(exported.onnx_bytes(exported.with_text), tmp_path / "rows.csv", tmp_path / "scores.csv")


def test_a_header_alone_gives_a_header_alone(predict, tmp_path):
    (tmp_path / "rows.csv").write_text("price,city\n")
    assert "Scored 0 rows" in predict(exported.with_text, "rows.csv", "-o", "scores.csv").out
    assert (tmp_path / "scores.csv").read_text("utf-8") == "probability_nö,probability_yes,label\n"


@pytest.mark.parametrize(
    ("text", "output", "message"),
    [
        ("price,city\n" + "1,Oslo\n" * 900 + "free,Oslo\n", "old.csv", "Column 'price' holds 'free' in row 901"),
        ("prize,city\n1,Oslo\n", "old.csv", "Column 'price' is missing"),
        ("price,city\n1,Oslo\n,\n2,Oslo\n", "old.csv", "Row 2 is empty"),
        ("price,city\n1,Oslo\n", "rows.csv", "is also an input"),
        ("price,city\n1,Oslo\n", "old.xlsx", "End its name with .csv"),
    ],
    ids=range(5),
)
def test_bad_input_gets_a_message_and_loses_nothing(text, output, message, predict, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1024)
    (tmp_path / "rows.csv").write_text(text)
    (tmp_path / "old.csv").write_text("old")
    assert message in predict(exported.with_text, "rows.csv", "-o", output, status=2).err
    assert (tmp_path / "old.csv").read_text() == "old" and (tmp_path / "rows.csv").read_text() == text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "old.csv", "rows.csv"]


def test_a_marker_is_a_category_only_where_the_model_knows_it(predict, tmp_path):
    (tmp_path / "rows.csv").write_text("price,city\n0,NA\n0,?\nNA, Oslo \n")
    predict(exported.with_text, "rows.csv", "-o", "scores.csv")
    same = pd.DataFrame({"price": [0, 0, np.nan], "city": pd.Categorical(["NA", None, "Oslo"])})
    np.testing.assert_allclose(read_scores("scores.csv"), exported.with_text()[0].predict_proba(same), atol=1e-6)
