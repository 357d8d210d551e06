import json
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from treelr_export.cli.main import run

from treelr_export.training.compare import page
from treelr_export.training.compare.experiment import compare
from treelr_export.training.dataset import TableOptions, read_prepared

MODELS = ["LR", "Trees alone", "RF+LR", "GBDT+LR", "XGBoost+LR", "TreeLR (default)"]
MARKUP_NAME, MARKUP_LABEL = '<b id="x">price</b> & co', "</td><i>yes"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)

    @property
    def plots(self):
        return [value for name, value in self.attributes if name == "aria-label"]


def write_table(path, target, n_rows=240):
    rng = np.random.default_rng(0)
    price, site = rng.normal(size=n_rows), rng.choice(list("abc"), n_rows)
    score = 2 * price + 0.5 * (site == "a") + rng.normal(size=n_rows)
    columns = {MARKUP_NAME: price, "site": site, "noise": rng.normal(size=n_rows), "y": target(score)}
    pd.DataFrame(columns | {"day": pd.date_range("2024-01-01", periods=n_rows)}).to_csv(path, index=False)
    return str(path)


@pytest.fixture
def clicks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_table(tmp_path / "rows.csv", lambda score: np.where(score > 0.5, MARKUP_LABEL, "no"))


def test_a_binary_table_over_time_gives_json_and_a_page_that_keeps_text_as_text(clicks, tmp_path, capsys):
    options = ["--positive", MARKUP_LABEL, "--time", "day", "--group", "<u>money=*price*", "--threads", "1", "--json"]
    assert run(["compare", clicks, "--target", "y", *options]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [model["name"] for model in found["models"]] == MODELS and found["notes"] == []
    assert found["classes"] == ["no", MARKUP_LABEL] and (found["n_train_rows"], found["n_test_rows"]) == (192, 48)
    assert all(model["figures"]["auc"]["value"] > 0.75 for model in found["models"])
    assert [size["n_trees"] for size in found["sizes"]] == [1, 4, 16, 64, 256]
    assert found["sizes"][2]["trees_alone"] < found["sizes"][0]["trees_alone"]
    assert found["importances"][0]["column"] == MARKUP_NAME
    assert max(found["importances"], key=lambda one: one["gain"])["column"] == MARKUP_NAME
    assert found["ablations"][0]["against_default"]["low"] > 0
    assert {"frozen", "retrained"} < set(found["replay"]["ne"])

    shown = Page((tmp_path / "report.html").read_text())
    assert shown.plots == [
        *("NE against the default", "ROC curves", "ROC curves, top left", "Calibration, by tenths of the rows"),
        *("NE against the number of trees", "Latency against the number of trees", "Cumulative importance"),
        *("Change in NE without the group", "NE over time", "NE against the frozen model"),
        "NE against the age of the model",
    ]
    assert {MARKUP_NAME, MARKUP_LABEL, "<u>money"} <= set(shown.texts)
    assert not shown.tags & {"b", "i", "u", "script", "link", "img"}
    assert not any(name in ("src", "href") or "nan" in value for name, value in shown.attributes)
    assert page.is_report(tmp_path / "report.html")


def test_a_regression_table_is_judged_by_rmse(tmp_path):
    table = read_prepared(write_table(tmp_path / "rows.csv", lambda score: 1000 * score), TableOptions("y", time="day"))
    found = compare(table, max_rows=100, threads=1)
    assert found.n_train_rows == 100 and 700 < found.models[-1].figures["rmse"].value < 1500
    text = str(found)
    assert (
        "RMSE against default" in text and "sampled from 192" in text and "online updates are for classifiers" in text
    )
    assert not any("ROC" in title or "NE" in title for title in Page(page.render(found)).plots)


def test_several_classes_are_reported_one_by_one(tmp_path):
    path = write_table(
        tmp_path / "rows.csv", lambda score: np.array(["low", "mid", "top"])[np.digitize(score, [-1, 1])], 90
    )
    found = compare(read_prepared(path, TableOptions("y")), threads=1)
    assert [one.label for one in found.models[-1].classes] == ["low", "mid", "top"]
    assert "3 classes" in str(found) and "Recall by class" in str(found) and "Columns not used: day" in str(found)
    assert "too few to trust the figures" in found.notes[0]
    assert "ROC curves, top left" in Page(page.render(found)).plots


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "clicked"], "Column 'clicked' is missing"),
        (["--target", "y", "--group", "g=y"], "names 'y', which is not a feature"),
        (["--target", "y", "--max-rows", "3"], "--max-rows"),
        (["--target", "y", "-o", "rows.csv"], "is also an input"),
        (["--target", "y", "-o", "model.pkl"], "must end in .html"),
        (["--target", "y", "-o", "rows.csv/report.html"], "Cannot write"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(clicks, tmp_path, capsys, options, message):
    assert run(["compare", clicks, *options]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]


def test_the_default_name_does_not_replace_another_page(clicks, tmp_path, capsys):
    (tmp_path / "report.html").write_text("mine")
    assert run(["compare", clicks, "--target", "y"]) == 2
    assert "`compare` did not write it" in capsys.readouterr().err
    assert (tmp_path / "report.html").read_text() == "mine"
