"""Every command that a question offers is run as it is printed, and the file must score as the model does."""

import pickle
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from treelr_export.cli.main import run

from tests.readers.checking import forest, lgbm, numbers, with_holes, xgb
from treelr_export import Predictor, to_onnx, verify
from treelr_export.readers.facts import TOPICS, OpenQuestions

pytestmark = pytest.mark.filterwarnings("ignore")

X, Y = numbers()
FRAME = pd.DataFrame(X, columns=list("abcd"))


class Holder:
    def __init__(self, trees):
        self.trees = trees

    def predict_proba(self, rows):
        return self.trees.predict_proba(rows)


def missing():
    rows = with_holes(X)
    model = xgb().fit(rows, Y).get_booster()
    return model, rows, model.inplace_predict(rows)


def dtype():
    rows = np.random.default_rng(0).normal(size=X.shape).astype(np.float32)
    model = make_pipeline(StandardScaler(), forest()).fit(rows, Y)
    return model, rows, model.predict_proba(rows.astype(np.float64))[:, 1]


def rounds():
    matrix = xgboost.DMatrix(FRAME, Y)
    model = xgboost.train({"objective": "binary:logistic", "max_depth": 4, "nthread": 1}, matrix, 12)
    model.set_attr(best_iteration="5")
    return model, FRAME, model.predict(matrix)


def beside(**others):
    trees = lgbm().fit(X, Y)
    return {"model": trees, **others}, X, trees.predict_proba(X)[:, 1]


def layout():
    trees = lgbm().fit(X, Y)
    columns = np.eye(6)[trees.predict(X, pred_leaf=True)].reshape(len(X), -1)
    head = LogisticRegression().fit(columns, Y)
    return (trees, head), X, head.predict_proba(columns)[:, 1]


def raw_columns():
    trees = lgbm().fit(FRAME, Y)
    leaves = pd.DataFrame(trees.predict(FRAME, pred_leaf=True)).add_prefix("leaf_")
    columns = pd.concat([pd.get_dummies(leaves, columns=leaves.columns), FRAME[["a"]]], axis=1)
    head = LogisticRegression().fit(columns, Y)
    return (trees, head), FRAME, head.predict_proba(columns)[:, 1]


def code():
    model = Holder(lgbm().fit(X, Y))
    return model, X, model.predict_proba(X)[:, 1]


CASES = {
    "missing": missing,
    "dtype": dtype,
    "rounds": rounds,
    "threshold": lambda: beside(**{"cut off threshold": 0.3}),
    "side objects": lambda: beside(**{"it's auc": 0.8, "-1": [2]}),
    "layout": layout,
    "raw columns": raw_columns,
    "code": code,
}


def test_every_topic_but_the_version_has_a_case():
    assert set(CASES) == set(TOPICS) - {"version"}  # which needs another release of a library


@pytest.mark.parametrize("topic", CASES)
def test_each_command_in_the_message_exports_the_model(topic, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, rows, expected = CASES[topic]()
    Path("m.pkl").write_bytes(pickle.dumps(model))
    pd.DataFrame(np.asarray(rows, np.float64), columns=list("abcd")).to_csv("ROWS.csv", index=False)
    np.savetxt("SCORES.csv", expected)
    assert run(["m.pkl"]) == 2
    said = capsys.readouterr().err
    commands = [shlex.split(line)[1:] for line in said.splitlines() if line.startswith("  treelr-export ")]
    assert f". {TOPICS[topic]}. " in said and commands
    for command in commands:
        status, asked = run(command), capsys.readouterr().err
        if status and "but they differ on others" in asked:  # these rows fit two answers
            status = run(shlex.split(asked.splitlines()[-1])[1:])
        assert status == 0, asked
        np.testing.assert_allclose(Predictor("m.onnx").predict_proba(np.asarray(rows))[:, 1], expected, atol=1e-5)
        Path("m.onnx").unlink()


def test_verify_ends_its_questions_with_a_call_of_verify():
    model = beside(auc=0.8)[0]
    onnx = to_onnx(model, ignore="auc")
    with pytest.raises(OpenQuestions) as raised:
        verify(model, onnx)
    assert eval(str(raised.value).splitlines()[-1]).worst_error < 1e-5
