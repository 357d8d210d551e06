from collections import deque, namedtuple
from dataclasses import make_dataclass

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from treelr_export.data.frames import has_names, to_rows
from treelr_export.errors import TreeLRError

FRAME = pd.DataFrame({"b": [2.0, 4.0], "id": [8, 9], "a": [1.0, 3.0]})
DICTS = FRAME.to_dict("records")
Named, Data = namedtuple("Named", list(FRAME)), make_dataclass("Data", list(FRAME))


def read(X, names="ab", **options):
    return to_rows(X, names=names, **options).numbers.tolist()


def spark_rows():
    return [pytest.importorskip("pyspark.sql").Row(**row) for row in DICTS]


ROWS = [
    lambda: DICTS,
    lambda: [DICTS[0], {"A": 3, "B": 4}],
    lambda: [FRAME.iloc[0], FRAME.iloc[1, ::-1]],
    lambda: deque(Named(**row) for row in DICTS),
    lambda: list(FRAME.itertuples()),
    lambda: [Data(**row) for row in DICTS],
    lambda: list(FRAME.to_records()),
    spark_rows,
]
COLUMNS = [
    FRAME.to_records,
    lambda: np.asarray(FRAME.to_records()),
    lambda: FRAME.to_dict("list"),
    lambda: FRAME.to_dict("series"),
    lambda: pl.from_pandas(FRAME).to_dict(),
    lambda: {name: pa.array(values) for name, values in FRAME.items()},
]


@pytest.mark.parametrize("make", ROWS + COLUMNS)
def test_whatever_carries_names_is_read_by_name(make):
    assert has_names(make())
    assert read(make()) == [[1, 2], [3, 4]]


@pytest.mark.parametrize("make", ROWS)
def test_one_such_row_is_a_table_of_one_row(make):
    assert read(make()[1]) == [[3, 4]]


def test_an_absent_key_is_missing_whatever_the_other_rows_hold():
    np.testing.assert_array_equal(read({"b": 2}), [[np.nan, 2]])
    np.testing.assert_array_equal(read([{"b": 2, "id": 7}, {}, DICTS[1]]), [[np.nan, 2], [np.nan, np.nan], [3, 4]])


def test_position_counts_only_where_one_side_has_no_names():
    assert read([{"p": 1, "q": 2}, {"q": 4, "p": 3}], named=False) == [[1, 2], [3, 4]]
    assert read([pd.Series([1, 2]), pd.Series({1: 4, 0: 3})]) == [[1, 2], [3, 4]]
    spaced = pd.DataFrame({"a": [1], "unit price": [2]})
    assert read(list(spaced.itertuples(index=False)), list(spaced)) == [[1, 2]]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([{"price": 1, "age": 2}, {"id": 3, "prize": 1, "age": 2}], "'price' is missing from row 1, which has 'prize'"),
        ({"cost": 1, "age": 2}, "'price' is missing from row 0, which has 'cost'"),
        ({"age": [1, 2]}, "'price' is missing"),
        ({"price": [1], "age": [1, 2]}, "differ in length"),
        ({"price": pd.Series([1, 2]), "age": pd.Series([1, 2], [1, 0])}, "in index"),
        ([[1, 2], {"price": 1, "age": 2}], "Row 0 has no column names"),
        (pd.Series([1, 2, 3], ["price", "age", "age"]), "could be any of"),
        (pd.Series([1, 2]), r"pass \[row\]"),
    ],
)
def test_rows_that_could_be_misread_are_refused(X, message):
    with pytest.raises(TreeLRError, match=message):
        read(X, ["price", "age"])
