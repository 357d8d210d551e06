"""One table, stored in the ways that click logs are."""

import gzip
import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.datasets import dump_svmlight_file

from treelr_export import TreeLRError
from treelr_export.data import delimited, stored
from treelr_export.data.table_source import TableSource
from treelr_export.data.tables import open_table

FRAME = pd.DataFrame(
    {
        "n": range(120),
        "price": np.random.default_rng(0).normal(size=120),
        "city": ["北京", "São Paulo", "Oslo"] * 40,
        "hour": [f"{n // 10:02}" for n in range(120)],
    }
)
PARTS = [part for _, part in FRAME.groupby("hour")]


@pytest.fixture(autouse=True)
def small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(stored, "BLOCK_CELLS", 301)


def save(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return list(files)


def read(rows, **options):
    return open_table(rows).read(**options).to_pydict()


def as_json(frame):
    return "".join(json.dumps(record) + "\n" for record in frame.to_dict("records"))


WRITERS = {
    "csv": lambda frame: frame.to_csv(index=False),
    "semicolons": lambda frame: frame.to_csv(index=False, sep=";", decimal=","),
    "parquet": lambda frame: frame.to_parquet(index=False),
    "json": as_json,
    "json-gzip": lambda frame: gzip.compress(as_json(frame).encode()),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_files_globs_and_folders_give_the_rows_in_natural_order(kind):
    parts = [PARTS[0], PARTS[1].iloc[:, ::-1].rename(columns=str.upper), *PARTS[2:]]
    files = save({f"logs/part-{n}": WRITERS[kind](part) for n, part in enumerate(parts)})
    save({"logs/_SUCCESS": "", "logs/.part-0.crc": b"\0\xff", "logs/part-99": "", "logs/_temporary/part-0": "x"})
    for rows in (files, "logs", "logs/part-*"):
        assert read(rows) == FRAME.to_dict("list")


@pytest.mark.parametrize("kind", WRITERS)
def test_partition_columns_come_from_folder_names_as_typed(kind):
    files = save({f"logs/hour={p.hour.iloc[0]}/part": WRITERS[kind](p.drop(columns="hour")) for p in PARTS})
    for rows in (files, "logs", "logs/hour=*", "logs/**"):
        assert read(rows) == FRAME.to_dict("list")


def test_a_dataset_that_arrow_wrote_is_read_whole():
    table = pa.table({"n": [1, 2, 3, 4], "site": ["a/b c", "b=é%", "c", None], "day": [1, 2, 10, 10]})
    pq.write_to_dataset(table, "logs", partition_cols=["day", "site"])
    assert open_table("logs").read(table.column_names).sort_by("n").equals(table)


def test_types_that_differ_between_files_lose_no_digit():
    first = {"id": [2**63 - 1], "x": pa.array([0.1], pa.float32()), "code": [7], "late": pa.nulls(1)}
    second = {"id": pa.array([2**64 - 1], pa.uint64()), "x": [2**24 + 1], "code": ["b7"], "late": ["NA"]}
    pq.write_table(pa.table(first), "1.parquet")
    pq.write_table(pa.table(second), "2.parquet")
    assert read("*.parquet", labels={"code": ()}) == {
        "id": [str(2**63 - 1), str(2**64 - 1)],
        "x": [float(np.float32(0.1)), 2**24 + 1],
        "code": ["7", "b7"],
        "late": [None, "NA"],
    }


def test_json_keeps_late_keys_long_ids_and_text_that_looks_like_something_else():
    early = '{"id": 9007199254740993, "hash": 18446744073709551615, "day": "2024-01-02", "zip": "007", "x": 1}\r\n'
    save({"rows": "\ufeff" + early * 50 + '\n{"x": NaN, "late": true, "extra": {"a": [1]}}'})
    table = read("rows", text=["extra"])
    assert [table[name][0] for name in table] == [2**53 + 1, str(2**64 - 1), "2024-01-02", "007", 1, None, None]
    assert [table[name][-1] for name in table] == [None] * 5 + [True, '{"a": [1]}']


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_gives_the_matrix_that_scikit_learn_saved(zero_based):
    rng = np.random.default_rng(0)
    X = rng.integers(-99, 99, (200, 12)) / 8 * (rng.random((200, 12)) < 0.2)
    y, qid = rng.choice([-1, 1], 200), np.arange(200) // 7
    dump_svmlight_file(X, y, "rows", zero_based=zero_based, query_id=qid, comment="made up")
    table = open_table("rows")
    assert table.is_sparse and not table.stores_zeros
    assert table.names == ("label", "qid", *(f"libsvm_{n + (not zero_based)}" for n in range(12)))
    np.testing.assert_array_equal(table.read().to_pandas(), np.column_stack([y, qid, X]))


def test_libsvm_as_people_write_it():
    save({"a": "+1 3:+.5 1:0 # note\n\n-1\n", "b": "1\t2:1e2\r\n"})
    assert open_table(["a", "b"]).stores_zeros
    assert read(["a", "b"]) == {
        "label": [1, -1, 1],
        "libsvm_1": [0, 0, 0],
        "libsvm_2": [0, 0, 100],
        "libsvm_3": [0.5, 0, 0],
    }
    assert read(save({"times": "n\ttime\n1\t12:30\n2\t13:45\n"})) == {"n": [1, 2], "time": ["12:30", "13:45"]}


@pytest.mark.parametrize("kind", ["csv", "parquet", "json-gzip"])
def test_standard_input_can_be_read_again_and_leaves_no_file(kind, monkeypatch):
    data = Path(save({"rows": WRITERS[kind](FRAME)})[0]).read_bytes()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    source = TableSource.of("-")
    assert read(source) == read(source) == FRAME.to_dict("list")
    (copy,) = source.inputs
    del source
    assert not copy.exists()


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_encoding_is_stated_and_never_guessed(encoding, pack):
    frame = FRAME.replace("北京", "€") if encoding == "cp1252" else FRAME
    files = save({"rows": pack(frame.to_csv(index=False).encode(encoding))})
    assert read(TableSource.of(files, encoding)) == frame.to_dict("list")
    with pytest.raises(TreeLRError, match=r"rows: It is not UTF-8.*--encoding"):
        read(files)


def test_a_sample_is_the_same_on_every_pass_and_however_the_rows_are_stored():
    save({"whole": FRAME.to_csv(index=False)} | {f"logs/{n}": as_json(part) for n, part in enumerate(PARTS)})
    sample = open_table("whole").sampled(0.5, 1).read().to_pydict()
    assert 40 < len(sample["n"]) < 80
    assert sample == FRAME.iloc[sample["n"]].to_dict("list") == open_table("logs").sampled(0.5, 1).read().to_pydict()
    assert sample != open_table("whole").sampled(0.5, 2).read().to_pydict()


GOOD = "a,b\n" + "".join(f"{n},1\n" for n in range(50))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (GOOD, "a,c\n1,2\n", "^two: Its columns differ from those of one: it lacks 'b' and adds 'c'"),
        (GOOD, "a,b\n1,2\n3,4\n5\n", "^two: Row 3 has 1 cells"),
        (GOOD, "a,b\n1,2\n5O,4\n", "'5O' in row 2 of two"),
        (GOOD, '{"a": 1, "b": 2}', "^two: It reads as JSON Lines, but one is CSV"),
        ('{"a": 1}', '{"a": 1}\n{"a": [1]}', "^two: Column 'a' holds a nested value in row 2"),
        ('{"a": 1}', '{"a": 1}\n{"a": ', "^two: Row 2 is not one whole JSON object"),
        ('{"a": 1}', '// day 2\n{"a": 1}', "^two: Row 1 is not one whole JSON object"),
        ('{"a": 1}', '[{"a": 1}]', "^two: Row 1 .* lines=True"),
        ('{"a": 1}', '{"a": "\\ud83d"}', "^two: Column 'a' holds half of a surrogate pair in row 1"),
        ("1 1:2", "1 1:2\n0 2:x", "^two: Row 2 is not in the LibSVM format"),
        ("1 1:2", "1 1:2\n0 2:1 1:1 2:3", "^two: Row 2 has index 2 twice"),
    ],
    ids=range(11),
)
def test_a_message_names_the_file_and_its_row(first, second, message):
    with pytest.raises(TreeLRError, match=message):
        read(save({"one": first, "two": second}))


@pytest.mark.parametrize(
    ("rows", "encoding", "message"),
    [
        ("*.tsv", None, r"No file matches \*.tsv"),
        (["logs", "logs/a.csv"], None, "a.csv is named twice"),
        ("delta", None, "also holds deleted rows"),
        ("delta/day=1", None, "also holds deleted rows"),
        ("delta/*/*.csv", None, "also holds deleted rows"),
        ("iceberg/data", None, "also holds deleted rows"),
        ("logs", "klingon", "names no encoding"),
        ("logs", "zip", "names no encoding"),
        ("logs", "utf-16", "not UTF-16.*--encoding"),
    ],
)
def test_a_source_that_cannot_be_right_is_refused(rows, encoding, message):
    save({"logs/a.csv": GOOD, "delta/part.csv": GOOD, "delta/_delta_log/0.json": "{}"})
    save({"delta/day=1/a.csv": GOOD, "delta/day=2/a.csv": GOOD})
    save({"iceberg/data/a.csv": GOOD, "iceberg/metadata/v1.metadata.json": "{}"})
    with pytest.raises(TreeLRError, match=message):
        read(TableSource.of(rows, encoding))
