import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

from treelr_export.data.frames import to_rows
from treelr_export.errors import TreeLRError

BIG = 2**63 - 1
DATA = {"id": [BIG, None, 7], "extra": ["a", "b", "c"], "Unit Price": [0.1, None, 3.0], "city": ["é", None, "NA"]}
NAMES, TEXT = ("city", "Unit_Price", "id"), ("city", "id")
NULLABLE = {"id": "Int64", "Unit Price": "Float64", "city": "string"}
LISTS = [["é", 0.1, BIG], [None, None, None], ["NA", 3, 7]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.DataFrame(DATA, dtype=object),
        lambda: pd.DataFrame(DATA, dtype=object).astype(NULLABLE),
        lambda: pd.DataFrame(DATA, dtype=object).astype(NULLABLE).astype("category"),
        lambda: pa.table(DATA).to_pandas(types_mapper=pd.ArrowDtype),
        lambda: pa.table(DATA),
        lambda: pa.record_batch({name: pa.array(values).dictionary_encode() for name, values in DATA.items()}),
        lambda: pl.DataFrame(DATA),
        lambda: pl.DataFrame(DATA).with_columns(pl.col("city").cast(pl.Categorical)),
        lambda: pa.table(DATA).to_pylist(),
        lambda: LISTS,
        lambda: np.array(LISTS, object),
    ],
)
def test_every_kind_of_table_gives_the_same_rows(make):
    rows = to_rows(make(), names=NAMES, text=TEXT)
    np.testing.assert_array_equal(rows.numbers, [[0.1], [np.nan], [3.0]], strict=True)
    assert rows.text.tolist() == [["é", str(BIG)], ["", ""], ["NA", "7"]]


def test_floats_keep_their_precision_and_an_array_is_not_copied():
    single = np.asfortranarray(np.random.default_rng(0).random((4, 2), np.float32))
    assert to_rows(single, names="ab").numbers is single
    assert to_rows(pa.table({"b": single[:, 0], "a": single[:, 1]}), names="ab").numbers.dtype == np.float32
    mixed = pd.DataFrame({"b": single[:, 0], "a": np.arange(4) + 2**24})
    np.testing.assert_array_equal(to_rows(mixed, names="ab").numbers, mixed[["a", "b"]].astype(float), strict=True)


def test_an_absent_sparse_entry_is_zero_or_what_the_caller_says():
    matrix = scipy.sparse.csr_matrix(([0.0, 2.0], ([0, 1], [0, 1])))
    assert to_rows(matrix, names="ab").numbers.tolist() == [[0, 0], [0, 2]]
    np.testing.assert_array_equal(to_rows(matrix, names="ab", absent=np.nan).numbers, [[0, np.nan], [np.nan, 2]])


def test_whole_floats_and_booleans_become_categories():
    frame = pd.DataFrame({"a": [7, np.nan, 2.5], "b": pd.array([True, None, False])})
    assert to_rows(frame, names="ab", text="ab").text.tolist() == [["7", "True"], ["", ""], ["2.5", "False"]]


def test_position_counts_only_where_one_side_has_no_names():
    frame = pd.DataFrame([[1.0, 2.0]], columns=["b", "a"])
    assert to_rows(frame, names="ab").numbers.tolist() == [[2, 1]]
    assert to_rows(frame, names=["x0", "x1"], named=False).numbers.tolist() == [[1, 2]]
    assert to_rows(pd.DataFrame(frame.to_numpy()), names="ab").numbers.tolist() == [[1, 2]]
    assert to_rows(frame.rename(columns={"b": "A"}), names="aA").numbers.tolist() == [[2, 1]]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame({"prize": [1], "id": [1]}), "Column 'price' is missing.*Is 'prize' meant to be 'price'"),
        (pd.DataFrame({"Price": [1], "PRICE": [1], "id": [1]}), "'price' could be any of 'Price', 'PRICE'"),
        (pd.DataFrame({"price": [1, "free"], "id": [1, 2]}), "'price' holds 'free' in row 1"),
        (pd.DataFrame({"price": pd.to_datetime(["2024-01-31"]), "id": [1]}), "'price' holds a datetime64"),
        (pd.DataFrame({"price": [1, 1], "id": [BIG, None]}), "too large to be an exact ID"),
        (np.array([[1, 2**24]], np.float32), "too large to be an exact ID"),
        (pa.table({"price": [1], "id": [[1]]}), "'id' holds a ndarray.*expects a category"),
        (np.zeros((2, 3)), r"rows of 2 columns, but the input has shape \(2, 3\)"),
        ([1, 2], r"For a single row, pass \[row\]"),
        ([[1, 2], [3]], "rows of 2 columns"),
        (None, "rows of 2 columns"),
    ],
)
def test_a_wrong_input_is_named(X, message):
    with pytest.raises(TreeLRError, match=message):
        to_rows(X, names=["price", "id"], text=["id"])


def test_arrays_need_no_table_library():
    script = (
        "import sys; from treelr_export.data.frames import to_rows; to_rows([[1, 'a']], names='ab', text='b');"
        "sys.exit(bool({'pandas', 'pyarrow', 'scipy', 'sklearn'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_table_that_would_be_read_by_position_for_its_age_is_refused():
    class OldTable(list):
        def to_arrow(self):
            return pa.table({"b": [2.0], "a": [1.0]})

    table = OldTable([[2.0, 1.0]])
    with pytest.raises(TreeLRError, match=r"Pass its to_arrow\(\)"):
        to_rows(table, names=["a", "b"])
    assert to_rows(table.to_arrow(), names=["a", "b"]).numbers.tolist() == [[1.0, 2.0]]
