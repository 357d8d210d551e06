import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from treelr_export.data.cells import CellLocation, to_categories
from treelr_export.data.frames import to_rows
from treelr_export.data.values import integer_spelling
from treelr_export.errors import TreeLRError
from treelr_export.model import categories
from treelr_export.model.columns import Column

IDS = [f"aB{n}" for n in range(1001)]


def read(values, known):
    X = pd.DataFrame({"c": values})
    return to_rows(X, names="c", text="c", columns=[Column("c", tuple(known))]).text[:, 0].tolist()


@pytest.mark.parametrize(
    ("known", "text", "expected"),
    [
        (["Private"], " Private", "Private"),
        ([" Private"], "Private", " Private"),
        ([" Private"], "PRIVATE.", " Private"),
        (["Z\u00fcrich"], "Zu\u0308rich", "Z\u00fcrich"),
        (["Zu\u0308rich"], "Z\u00fcrich", "Zu\u0308rich"),
        (["7", "7.0"], "7.0", "7.0"),
        (["7", "other"], "7.0", "7"),
        (["01234"], "1234", "01234"),
        (["1234"], "01234", "1234"),
        (["1.5"], "1.50", "1.5"),
        (["100000"], "1e5", "100000"),
        (["True"], "TRUE", "True"),
        (["NA"], " NA", "NA"),
        ([" ?"], "?", " ?"),
        (["a"], "?", ""),
        (["a"], " ", ""),
        (["none"], "None", ""),
        # These stay unseen.
        (["a"], " new ", "new"),
        (["a"], ".", "."),
        (["1"], "1,000", "1,000"),
        (["2", "02"], "002", "002"),
        (["unknown", "Unknown"], "UNKNOWN", "UNKNOWN"),
        (["1.1", "4.4.2"], "1.10", "1.10"),
        (["0e123456"], "0e654321", "0e654321"),
        (["00001e02", "abcdef01"], "00000100", "00000100"),
        ([str(2**64)], str(2**64 + 1), str(2**64 + 1)),
        (IDS, "ab1", "ab1"),
    ],
)
def test_text_is_the_same_category_in_memory_and_in_a_file(known, text, expected):
    for dtype in (object, "str", "category"):
        assert read(pd.Series([text], dtype=dtype), known) == [expected]
    cells = to_categories(pa.array([text]), CellLocation("c", np.array([1])), frozenset(known))
    assert cells.to_pylist() == [expected or None]


@pytest.mark.parametrize(
    ("known", "value", "expected"),
    [
        (["02"], 2, "02"),
        (["02", "other"], 2.0, "02"),
        (["2", "02", "3"], 3, "3"),
        (["7.0"], 7, "7.0"),
        ([" -05"], -5, " -05"),
        (["1.50", "4.4.2"], 1.5, "1.50"),
        (["1.10"], np.float32(1.1), "1.10"),
        (["1e5"], 1e5, "1e5"),
        (["TRUE"], True, "TRUE"),
        (["0", "1"], False, "0"),
        (["True"], 1.0, "True"),
        (["02"], 20, "20"),
    ],
)
def test_a_number_or_boolean_is_the_category_that_spells_it(known, value, expected):
    assert read(np.array([value]), known) == [expected]
    assert read(pd.Series([value, None], dtype=object), known) == [expected, ""]
    assert read(pd.Series([value, None], dtype="category"), known) == [expected, ""]


@pytest.mark.parametrize(
    ("cells", "options", "fix"),
    [
        (["3", "02", "2"], {"dtype": str}, "dtype={'c': str}"),
        (["false", "TRUE", "true"], {"dtype": str}, "dtype={'c': str}"),
        (["12345678", "0e123456"], {"dtype": str}, "dtype={'c': str}"),
        (["12345678", "12e45678"], {"dtype": str}, "dtype={'c': str}"),
        (["DE", "NA"], {"keep_default_na": False}, "keep_default_na=False"),
        (["1", "None"], {"keep_default_na": False}, "keep_default_na=False"),
    ],
)
def test_a_spelling_that_pandas_lost_is_refused_with_a_fix_that_works(cells, options, fix, tmp_path):
    (tmp_path / "t.csv").write_text("\n".join(["c", *cells]))
    for dtype in (None, object, "category"):
        values = pd.read_csv(tmp_path / "t.csv").c
        if pd.api.types.is_string_dtype(values) and "dtype" in options:  # this pandas kept the text
            assert read(values, cells) == cells
            continue
        with pytest.raises(TreeLRError, match=f"Column 'c' holds .* in row 1.*{fix}"):
            read(values.astype(dtype or values.dtype), cells)
    assert read(pd.read_csv(tmp_path / "t.csv", **options).c, cells) == cells


def test_a_missing_value_beside_the_category_na_is_missing_where_that_is_clear():
    assert read(["NA", np.nan], ["NA"]) == ["NA", ""]
    assert read(pd.Categorical([None], ["NA"]), ["NA"]) == [""]
    assert read(pd.Series([None, ""], dtype=object), ["NA"]) == ["", ""]


def test_text_in_a_numeric_column_is_parsed_as_in_a_file():
    numbers = to_rows([[" 5"], ["?"], ["1,5"], [2.25], ["TRUE"], [None]], names="x").numbers
    np.testing.assert_array_equal(numbers[:, 0], [5, np.nan, 1.5, 2.25, 1, np.nan])
    with pytest.raises(TreeLRError, match=r"'x' holds '1,234' in row 1.*decimals or thousands"):
        to_rows([[1], ["1,234"]], names="x")


def test_only_distinct_unknown_values_pay_and_an_index_is_built_once(monkeypatch):
    calls, trimmed = [], categories._trimmed
    monkeypatch.setattr(categories, "_trimmed", lambda text: calls.append(text) or trimmed(text))
    known = Column("c", tuple(IDS)).known
    known.respellings(IDS)
    assert not calls
    known.respellings(["new"])
    calls.clear()
    known.respellings([*IDS, *["other"] * 100])
    assert calls == ["other"]


def test_a_pickled_column_leaves_its_indexes_behind():
    column = Column("c", ("a",))
    before = pickle.dumps(column)
    assert column.known.of_text("A") == "a"
    assert pickle.dumps(column) == before


@pytest.mark.parametrize("text", ["007", "7.5", "7.", "v1.0", "1.0.0", "9007199254740993.0"])
def test_other_text_keeps_its_spelling(text):
    assert integer_spelling(text) == text
