"""With no options, long IDs stay distinct, dates are not memorised, and None can be a class."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score
from treelr_export.cli.main import run

from tests.training.logs import few_trees
from treelr_export import Predictor, TreeLRClassifier
from treelr_export.training.dataset import TableOptions, prepare, read_prepared
from treelr_export.training.target import class_indices

N = 390
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=N), RNG.integers(2, size=N)
AD = RNG.integers(20, size=N)
WHEN = pd.Series(pd.Timestamp("2024-01-20") + pd.to_timedelta(RNG.permutation(N) * 3, "h"))
SECONDS = (WHEN - pd.Timestamp(0)) // pd.Timedelta(1, "s")


def rows(**columns):
    return pd.DataFrame({"x": X, "y": Y} | columns)


def from_file(frame, path, **options):
    frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path)
    return read_prepared(path, TableOptions("y", **options))


def fitted(frame, **parameters):
    return TreeLRClassifier("none", C=1, **parameters).fit(frame.drop(columns="y"), frame["y"])


def roles(frame, **options):
    return {entry.column: entry.role for entry in prepare(pa.table(frame), TableOptions("y", **options)).readings}


LONG_IDS = {
    "int64": 1_700_000_000_000_000_000 + AD,
    "uint64": np.uint64(2**63) + AD.astype(np.uint64),
    "nine digits": 300_000_000 + AD,
    "nullable": pd.Series(2**62 + AD, dtype="Int64").mask(AD == 0),
    "floats with missing values": np.where(AD == 0, np.nan, 300_000_000 + AD),
    "negative hashes": RNG.integers(-(2**63), 2**63, 20)[AD],
    "32-bit hashes": RNG.integers(-(2**31), 2**31, 20)[AD],
    "past 64 bits": pd.Series([10**20 + int(ad) for ad in AD], dtype=object),
}


@pytest.mark.parametrize("kind", LONG_IDS)
def test_long_ids_are_categories(kind, tmp_path):
    frame = rows(c=LONG_IDS[kind], y=(AD % 2) ^ (X > 1.5))
    model = fitted(frame)
    assert model.ids_ == ["c"] and roc_auc_score(AD % 2, model.predict_proba(frame)[:, 1]) > 0.99
    assert from_file(frame, tmp_path / "t.csv").readings[-1].role in ("ID", "text")


def test_the_file_scores_long_ids_exactly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = rows(c=LONG_IDS["nullable"], y=(AD % 2) ^ (X > 1.5))
    frame.to_parquet("t.parquet")
    assert run(["train", "t.parquet", "--target", "y", "--threads", "1"]) == 0
    scores = Predictor("model.onnx").predict_proba(frame)
    np.testing.assert_allclose(scores, pickle.loads(Path("model.pkl").read_bytes()).predict_proba(frame), atol=1e-5)
    assert roc_auc_score(AD % 2, scores[:, 1]) > 0.95


@pytest.mark.parametrize("spelling", ["PARIS", "Paris.", " Paris"])
def test_a_rare_spelling_trains_as_the_category_that_it_scores_as(spelling):
    clean = rows(city=np.where(AD < 10, "Paris", "Rome"))
    typed = clean.copy()
    typed.loc[np.flatnonzero(AD < 10)[-1], "city"] = spelling
    np.testing.assert_allclose(fitted(typed).predict_proba(typed), fitted(clean).predict_proba(clean), atol=1e-6)


def test_large_quantities_and_codes_are_neither_ids_nor_dates():
    frame = rows(
        a=np.exp(RNG.normal(17, 2, N)).astype(np.int64),
        b=RNG.integers(10**8, 10**9, N),
        round=RNG.integers(20, 40, N) * 10**6,
        bytes=RNG.integers(10**9, 2 * 10**9, 20)[AD],
        response_time=RNG.integers(10**6, size=N),
        spend_to_date=RNG.integers(10**6, size=N),
        year=RNG.integers(1990, 2020, N),
        day=AD + 1,
        version=[f"1.{ad % 3}.{10 + ad}" for ad in AD],
        place=[f"Market {ad}" for ad in AD],
    )
    assert set(roles(frame).values()) == {"number", "text", "target"}
    model = fitted(frame)
    assert (model.ids_, model.left_out_, model.time_) == ([], {}, None)


FORMATS = ["%Y-%m-%dT%H:%M:%S+02:00", "%m/%d/%y %H:%M", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%Y/%m/%d"]
FORMATS += ["%H:%M %d/%m/%Y", "[%d/%b/%Y:%H:%M:%S +0000]", "%Y-%m-%d %H:%M:%S +0000", "%Y-%m-%d %H:%M PST", "%y/%m/%d"]
FORMATS += ["%d%b%y:%H:%M:%S", "%Y-%m-%d-%H", "%Y%m%d_%H%M", "%Y_%m_%d", "%A %d/%m/%Y"]
SPELLINGS = {spelling: WHEN.dt.strftime(spelling) for spelling in FORMATS}
SPELLINGS |= {
    spelling: WHEN.dt.strftime(spelling).astype(np.int64) for spelling in ("%Y%m%d", "%y%m%d%H", "%Y%m%d%H%M%S")
}
SPELLINGS |= {f"epoch times {scale}": SECONDS * scale for scale in (1, 1.0, 1000, 10**6, 10**9)}
SPELLINGS |= {"datetime": WHEN, "zoned": WHEN.dt.tz_localize("Asia/Tokyo"), "date": WHEN.dt.date}
SPELLINGS |= {"Chinese": WHEN.map(lambda day: f"{day.year}年{day.month}月{day.day}日")}
SPELLINGS |= {"category": SPELLINGS["%d %b %Y"].astype("category")}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_dates_in_any_spelling_hold_out_the_latest_rows(spelling, tmp_path):
    frame = rows(when=SPELLINGS[spelling])
    for name in ("t.csv", "t.parquet"):
        prepared = from_file(frame.rename(columns={"when": "c"}), tmp_path / name)
        train, test = prepared.split()
        assert prepared.time == "c" and WHEN[train].max().date() <= WHEN[test].min().date()
    model = fitted(frame)
    assert model.time_ == "when" and [column.name for column in model.model_.columns] == ["x"]
    np.testing.assert_array_equal(model.predict_proba(frame[["x"]]), model.predict_proba(frame))


def test_an_ambiguous_date_is_read_in_the_rows_order_or_only_left_out():
    days = pd.Series(pd.to_datetime({"year": 2024, "month": 1 + AD // 5, "day": 1 + AD % 5}))
    assert roles(rows(c=days.dt.strftime("%d/%m/%Y")))["c"] == "left out"
    in_order = rows(c=days.sort_values(ignore_index=True).dt.strftime("%d/%m/%Y"))
    assert prepare(pa.table(in_order), TableOptions("y")).X["c"].tolist() == sorted(days)


def test_the_time_of_the_row_is_chosen_among_several_dates():
    earlier = WHEN - pd.to_timedelta(RNG.integers(2000, size=N), "D")
    frame = rows(birth_date=earlier, signup=earlier, paid_time=WHEN.where(Y == 1), shown=WHEN.mask(WHEN.index == 0))
    assert [roles(frame)[name] for name in frame.columns[2:]] == ["left out"] * 3 + ["time"]
    assert fitted(frame).time_ == "shown" and fitted(frame.drop(columns=["signup", "shown"])).time_ is None


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_month_and_day_that_follow_the_rows_are_the_time(newest_first):
    when = pd.Series(pd.Timestamp("2023-10-01") + pd.to_timedelta(np.arange(N) // 2, "D"))
    when = when.sort_values(ascending=not newest_first, ignore_index=True)
    frame = rows(day=when.dt.day, month=when.dt.strftime("%b").str.lower(), weekday=when.dt.day_of_week)
    prepared = prepare(pa.table(frame), TableOptions("y"))
    train, test = prepared.split()
    assert when[train].max() <= when[test].min() and list(prepared.X) == ["x", "month", "weekday"]
    assert set(fitted(frame).left_out_) == {"month", "day"}
    assert fitted(frame.sample(frac=1, random_state=0)).left_out_ == {}
    assert fitted(frame.assign(year=when.dt.year).sample(frac=1, random_state=0)).time_ == "year"


def test_a_model_does_not_carry_the_last_days_luck_into_later_rows():
    day = np.sort(RNG.integers(10, size=N))
    frame = pd.DataFrame({"x": X, "ts": 1_700_000_000 + 86_400 * day})
    y = np.where(day == 9, 1, Y)
    later = frame.assign(ts=1_800_000_000)
    assert TreeLRClassifier(few_trees()).fit(frame, y).predict_proba(later)[:, 1].mean() < 0.65
    assert TreeLRClassifier(few_trees(), keep=["ts"]).fit(frame, y).predict_proba(later)[:, 1].mean() > 0.7


def test_a_name_reveals_dates_whose_spelling_does_not():
    assert roles(rows(shown_on=SECONDS // 86_400 + 25_569))["shown_on"] == "time"  # a spreadsheet's days
    assert roles(rows(日期=WHEN.dt.strftime("%y%m%d").astype(int)))["日期"] == "time"
    assert roles(rows(log_date=WHEN.dt.strftime("%Y-%j")))["log_date"] == "left out"
    assert roles(rows(c=[f"{1 + ad}. März 2024" for ad in AD]))["c"] == "left out"


def test_a_spreadsheets_times_and_those_with_no_year_are_not_features():
    assert roles(rows(event_time=SECONDS / 86_400 + 25_569))["event_time"] == "time"
    assert roles(rows(c=WHEN.dt.strftime("%m/%d %H:%M")))["c"] in ("time", "left out")
    assert roles(rows(departure_time=WHEN.dt.strftime("%H:%M")))["departure_time"] == "text"


def test_monthly_dates_with_short_years_are_not_read_year_first():
    months = pd.Series(pd.date_range("2018-01-01", periods=60, freq="MS") + pd.Timedelta(days=14))
    when = months.sample(N, replace=True, random_state=0, ignore_index=True)
    assert prepare(pa.table(rows(c=when.dt.strftime("%d/%m/%y"))), TableOptions("y")).X["c"].tolist() == when.tolist()


def test_dates_among_placeholders_are_left_out():
    assert roles(rows(c=SPELLINGS["%Y/%m/%d"].mask(AD < 8, "9999/12/31")))["c"] == "left out"


def test_a_number_that_looks_like_an_epoch_is_reported_and_can_be_kept():
    frame = rows(c=SECONDS)
    with pytest.warns(UserWarning, match="Column 'c' is not a feature.*name it in keep"):
        fitted(frame)
    with pytest.warns(UserWarning, match="Column 'x1' is not a feature"):
        assert TreeLRClassifier("none").fit(frame[["x", "c"]].to_numpy(), Y).time_ == "x1"
    assert fitted(frame, keep=["c"]).left_out_ == {} and roles(frame, keep=("c",))["c"] == "number"


def test_latest_rows_that_lack_a_class_give_way_to_random_ones():
    frame = rows(when=WHEN, y=Y * (WHEN.median() > WHEN))
    prepared = prepare(pa.table(frame), TableOptions("y"))
    assert prepared.time is None and "the latest rows hold too few of one class" in prepared.readings[-1].detail
    with pytest.warns(UserWarning, match="random rows are held out instead"):
        assert list(fitted(frame).left_out_) == ["when"]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["None", "Mild", "Severe", ""], ["Mild", "None", "Severe"]),
        (["None", "Fraud"], ["Fraud", "None"]),
        (["NA", "EU", "APAC", "?"], ["APAC", "EU", "NA"]),
        (["yes", "no", "NA"], ["no", "yes"]),
        (["0", "1", "None"], ["0", "1"]),
        (["left", "stayed"] * 20 + ["NA"], ["left", "stayed"]),
    ],
)
def test_a_word_such_as_none_is_a_class_unless_it_means_no_answer(labels, classes, name, tmp_path):
    y = np.resize(labels, N)
    prepared = from_file(rows(y=y), tmp_path / name)
    assert list(map(str, prepared.classes)) == classes
    np.testing.assert_array_equal(class_indices(y[np.isin(y, classes)], prepared.classes), prepared.y)
    assert len(from_file(rows(y=y), tmp_path / name, keep=("y",)).classes) == len(set(labels) - {""})


def test_a_sample_is_drawn_while_reading(tmp_path):
    rows().to_csv(path := tmp_path / "t.csv", index=False)
    assert 150 < len(read_prepared(path, TableOptions("y"), subsample=0.5).y) < 240


def test_the_report_names_the_time_and_credits_no_trees_that_the_model_lacks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows(when=WHEN).to_csv("t.csv", index=False)
    assert run(["train", "t.csv", "--target", "y", "--trees", "none", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["time"] == "when" and list(report["held_out"]) == ["LR alone"]
