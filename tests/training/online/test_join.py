import io
import json
import sys
from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from treelr_export.cli.main import run

from tests.releases import needs
from treelr_export.errors import TreeLRError
from treelr_export.training.online import carried
from treelr_export.training.online.event_logs import window_microseconds
from treelr_export.training.online.join import join

IMPRESSIONS = """request_id,time,site
007,2024-03-13 10:00:00,NA
7,2024-03-13 10:01:00,b
late,2024-03-13 10:02:00,c
7,2024-03-13 10:03:00,repeat
99999999999999999999,2024-03-13 09:00:00,"d, e"
early,2024-03-13 10:05:00,f
,2024-03-13 10:06:00,no id
open,2024-03-13 10:55:00,g
open and clicked,2024-03-13 10:59:00,h
"""
CLICKS = """request_id,time
007,2024-03-13 10:10:00
007,2024-03-13 10:11:00
late,2024-03-13 10:12:01
99999999999999999998,2024-03-13 09:01:00
early,2024-03-13 10:04:00
open and clicked,2024-03-13 11:00:00
"""
LABELLED = [
    ["99999999999999999999", "d, e", "0"],
    ["007", "NA", "1"],
    ["7", "b", "0"],
    ["late", "c", "0"],
    ["early", "f", "0"],
]


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shown.csv").write_text(IMPRESSIONS)
    (tmp_path / "clicks.csv").write_text(CLICKS)


def read_text(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def test_every_impression_and_click_is_accounted_for(capsys):
    assert run(["join", "shown.csv", "clicks.csv", "-o", "out.csv", "--window", "10m", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert read_text("out.csv")[["request_id", "site", "click"]].values.tolist() == LABELLED
    assert {name[2:]: n for name, n in report.items() if name.startswith("n_")} == {
        **{"impressions": 9, "labelled": 5, "held": 2, "duplicate_impressions": 1, "impressions_without_id": 1},
        **{"clicks": 6, "joined_clicks": 1, "held_clicks": 1, "late_clicks": 1, "early_clicks": 1},
        **{"unmatched_clicks": 1, "duplicate_clicks": 1, "escaped": 0},
    }
    assert report["click_coverage"] == 0.25


@pytest.mark.parametrize(("seed", "ending"), [(0, "csv"), (1, "parquet")])
def test_two_joins_with_held_impressions_label_as_one_plain_loop_does(seed, ending):
    rng = np.random.default_rng(seed)
    shown = pd.DataFrame({"request_id": np.arange(400), "time": 1_700_000_000 + rng.integers(0, 1000, 400)})
    clicks = shown.sample(300, replace=True, random_state=seed)
    clicks["time"] += rng.integers(0, 150, 300)
    for name, log in (("shown", shown), ("clicks", clicks)):
        for half, part in log.groupby(log["time"] > 1_700_000_500):
            getattr(part, f"to_{ending}")(f"{name}{half}.{ending}", index=False)

    held = f"held.{ending}"
    first = join(f"shownFalse.{ending}", f"clicksFalse.{ending}", "a.csv", window="100", held=held)
    join(f"shownTrue.{ending}", f"clicksTrue.{ending}", "b.csv", window="100s", resume=held, now="2030-01-01")

    actual = pd.concat([pd.read_csv("a.csv"), pd.read_csv("b.csv")])
    expected = [(i, int(((clicks.request_id == i) & (clicks.time <= t + 100)).any())) for i, t in shown.values]
    assert first.n_held_clicks > 0 and actual["time"].is_monotonic_increasing
    assert sorted(zip(actual.request_id, actual.click, strict=True)) == expected


def test_other_spellings_and_names_that_look_like_sql_give_the_same_labels():
    name = 'id"); DROP TABLE clicks; --'
    shown = pd.read_csv("shown.csv", dtype=str, keep_default_na=False).rename(columns={"request_id": name})
    shown["time"] = pd.to_datetime(shown["time"]).dt.strftime("%d.%m.%Y %H:%M")
    shown.assign(price="1,250", share="0,5").to_csv("it's [1]*.csv", sep=";", index=False)
    clicks = read_text("clicks.csv")
    milliseconds = pd.to_datetime(clicks["time"]).dt.as_unit("ms").astype("int64")
    pd.DataFrame({"Request ID": clicks["request_id"], "At": milliseconds}).to_parquet("clicks.parquet")

    names = {"id_columns": [name], "click_id_columns": ["request_id"], "click_time": "at"}
    join("it's [1]*.csv", "clicks.parquet", "out.csv", window="10 minutes", **names)

    assert read_text("out.csv")[[name, "price", "click"]].values.tolist() == [[i, "1.25", y] for i, _, y in LABELLED]


@pytest.mark.parametrize(
    ("clicks", "options", "message"),
    [
        ("request_id,time\n", {}, "holds no clicks, so the click feed may have stalled"),
        ("request_id,time\nx,2024-03-13 11:00\n", {}, "No click has the ID of an impression.*'007'.*'x'"),
        ("request_id,time\n7,2024-03-13 11:00\n7,\n", {}, "Column 'time' is empty in row 2"),
        ("request_id,time\n7,20240313110000\n", {}, "holds 20240313110000, which is not a count of seconds"),
        (
            "request_id,time\n" + "".join(f"{i},2024-03-13 09:30\n" for i in ("007", 7, "late", "early")),
            {"now": "2025-01-01"},
            "same zone",
        ),
        (CLICKS, {"time": "when"}, "Column 'when' is missing.*--time"),
        (CLICKS, {"window": "soon"}, "The window is 'soon'"),
        (CLICKS, {"window": "1,5h"}, "The window is '1,5h'"),
        (CLICKS, {"window": "1 month"}, "The window is '1 month'"),
        (CLICKS, {"window": "9" * 30}, "The window is '999"),
        (CLICKS, {"now": "noon"}, "--now is 'noon'"),
        (CLICKS, {"label": "Site"}, "already has a column 'site'"),
        (CLICKS, {"held": "clicks.csv"}, "is also an input"),
    ],
)
def test_bad_logs_are_named_and_leave_the_output_alone(tmp_path, clicks, options, message):
    (tmp_path / "clicks.csv").write_text(clicks)
    (tmp_path / "out.csv").write_text("as it was")
    with pytest.raises(TreeLRError, match=message):
        join("shown.csv", "clicks.csv", "out.csv", **{"window": "10m"} | options)
    assert (tmp_path / "out.csv").read_text() == "as it was"


@pytest.mark.filterwarnings("error")
def test_each_spelling_of_a_window():
    spellings = {
        0.25: ["250ms", "0.25"],
        90: ["90", "90s", "90 sec", "90 secs", "90 seconds", "1.5m", timedelta(seconds=90)],
        600: ["10m", "10M", "10min", "10 mins", "10 minutes", "10.m"],
        7200: ["2h", "2H", "2 hours"],
        86_400: ["1d", "1D", "1 day", "1 days"],
    }
    for seconds, windows in spellings.items():
        assert [window_microseconds(window) for window in windows] == [seconds * 1e6] * len(windows)


@needs("pyarrow", "21")  # to write string views to Parquet
def test_every_arrow_type_comes_out_as_it_went_in_through_a_held_file(monkeypatch):
    monkeypatch.setattr(carried, "_BUCKET_ROWS", 2)
    numbers, words = [1, None, 3, 4, 5], ["b", None, "", "a", "NA"]
    columns = [
        *(pa.array(numbers, dtype) for dtype in (pa.timestamp("ns", "Asia/Tokyo"), pa.duration("s"), pa.uint64())),
        *(pa.array(numbers, dtype) for dtype in (pa.decimal256(50, 2), pa.time64("ns"), pa.date32())),
        *(pa.array(words, dtype) for dtype in (pa.string(), pa.large_string(), pa.string_view(), pa.binary_view())),
        pa.array(np.arange(5, dtype=np.float16)),
        pa.array([[{"a": n}] for n in numbers]),
        pa.array([[("key", n)] for n in numbers], pa.map_(pa.string(), pa.int8())),
        pa.nulls(5),
    ]
    shown = {"request_id": range(5), "time": [50, 10, 900, 30, 20]} | {f"c{k}": c for k, c in enumerate(columns)}
    pq.write_table(pa.table(shown), "shown.parquet")
    pq.write_table(pa.table(shown).slice(0, 0), "none.parquet")
    pq.write_table(pa.table({"request_id": [2], "time": [901]}), "clicks.parquet")

    join("shown.parquet", "clicks.parquet", "a.parquet", window="1m", held="held.parquet")
    join("none.parquet", "clicks.parquet", "b.parquet", window="1m", resume="held.parquet", now="9999")

    before = pq.read_table("shown.parquet")
    for name, order in (("a", [1, 4, 3, 0]), ("b", [2])):
        after = pq.read_table(f"{name}.parquet").drop_columns("click")
        assert after.schema == before.schema
        assert after.equals(pa.concat_tables(before.slice(row, 1) for row in order))


def test_an_ordered_categorical_keeps_its_order():
    grade = pd.Categorical(["high", "low"], ["low", "medium", "high"], ordered=True)
    pd.DataFrame({"request_id": [1, 2], "time": [10, 20], "grade": grade}).to_parquet("shown.parquet")
    pd.DataFrame({"request_id": [1], "time": [99]}).to_parquet("clicks.parquet")
    join("shown.parquet", "clicks.parquet", "out.parquet", window="1m")
    pd.testing.assert_extension_array_equal(pd.read_parquet("out.parquet")["grade"].array, grade)


def test_every_csv_cell_comes_out_as_it_went_in_through_a_held_file(tmp_path):
    header, first = "request_id,time,price,zip,note", "a,13/03/2024 10:00,1.50,007, x "
    held, last = "b,01/04/2024 10:00,1e3,12,NA", "c,13/04/2024 10:00,+2,,5%"
    (tmp_path / "shown.csv").write_text(f"{header}\n{first}\n{held}\n")
    (tmp_path / "next.csv").write_text(f"{header}\n{last}\n")
    (tmp_path / "clicks.csv").write_text("request_id,time\nb,2024-04-01 10:01:00\n")

    join("shown.csv", "clicks.csv", "a.csv", window="10m", held="held.csv")
    for output in ("b.csv", "b.parquet"):
        join("next.csv", "clicks.csv", output, window="10m", resume="held.csv", now="2025-01-01")

    assert (tmp_path / "a.csv").read_text() == f"{header},click\n{first},0\n"
    assert (tmp_path / "b.csv").read_text() == f"{header},click\n{held},1\n{last},0\n"
    typed = pd.read_parquet("b.parquet")
    assert typed["price"].tolist() == [1000, 2] and typed["note"].tolist() == ["NA", "5%"]
    assert typed["time"].dt.day.tolist() == [1, 13]


def test_the_report_counts_the_cells_that_a_csv_output_changes(tmp_path):
    (tmp_path / "shown.csv").write_text(IMPRESSIONS.replace(",b\n", ",@b\n"))
    assert "1 cell gained a leading apostrophe" in str(join("shown.csv", "clicks.csv", "out.csv", window="10m"))
    assert "apostrophe" not in str(join("shown.csv", "clicks.csv", "out.parquet", window="10m"))
    assert "@b" in pd.read_parquet("out.parquet")["site"].tolist()


def test_logs_in_several_files_and_another_encoding_with_a_list_of_ids(tmp_path, monkeypatch, capsys):
    shown = pd.DataFrame({"request": [1, 1, 2], "ad": ["甲", "乙", "甲"], "time": [10, 10, 500]})
    shown[:1].to_csv("shown-1.csv", index=False, encoding="utf-16")
    shown[1:].to_csv("shown-2.csv", index=False, encoding="utf-16")
    clicks = shown[1:].assign(time=[20, 510], hour=[0, 1])
    clicks.to_parquet("hours", partition_cols=["hour"])
    lines = clicks.to_json(orient="records", lines=True)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode("utf-16"))))
    options = ["--id", "request,ad", "--window", "1m", "--encoding", "utf-16", "-o", "out.csv"]

    assert run(["join", "shown-1.csv", "shown-2.csv", "hours", *options]) == 2
    assert "put --clicks between them" in capsys.readouterr().err
    for tables in ("shown-1.csv shown-2.csv --clicks hours", "shown-?.csv -"):
        assert run(["join", *tables.split(), *options, "--held", "held.csv"]) == 0
        assert read_text("out.csv")[["ad", "click"]].values.tolist() == [["甲", "0"], ["乙", "1"]]
    shown[:0].to_csv("none.csv", index=False, encoding="utf-16")
    assert run(["join", "none.csv", "hours", *options, "--resume", "held.csv", "--now", "999"]) == 0
    assert read_text("out.csv")[["ad", "click"]].values.tolist() == [["甲", "1"]]
