"""What the kernel reads in place scores as Python's rules do. A plain file has no kernel, so it is the reference."""

import enum
import sys
from dataclasses import replace
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from tests.forests import category_finder, random_click_model, random_rows, random_scorer
from treelr_export import Predictor, TreeLRError
from treelr_export.data.frames import to_frame
from treelr_export.graph.build import build_model
from treelr_export.model import evaluate
from treelr_export.model.columns import Column, decode
from treelr_export.model.link import LOGISTIC
from treelr_export.model.scorer import NumberTerm
from treelr_export.predictor import column_scorer, row_reader

VOCABULARIES = {
    "words": ["Private", " State", "self-emp.", "straße", "Zu\u0308rich", "\u2f00", "北京", "a0", "a 0", "a" * 30],
    "markers": ["NA", "null", "x", "?"],
    "integers": ["0", "1", "-7", "100", "9007199254740993", "16777217"],
    "numbers": ["02", "1.50", "1e3", "-0.5", "+7", "100.0"],
    "hexadecimal": ["0a1b", "1e2", "00ff", "007", "12345678"],
    "booleans": ["TRUE", "false"],
}
Level = enum.IntEnum("Level", ["LOW"])
OTHERS = [None, np.nan, pd.NA, True, 0, 1, 2, -7, 7.0, 1.5, 1000, 2**53 + 1, 2**70, 1e300, Level.LOW, Decimal(100)]
OTHERS += [np.float32(2**24), np.float32(1.5), np.int32(-7), np.int64(100), np.uint8(1), np.str_("x"), b"x", "\ud800"]


def predictors(scorer, **options):
    return [
        Predictor(build_model(scorer, dtype="float32", source={}, plain=plain, **options)) for plain in (False, True)
    ]


def outcome(predictor, X):
    try:
        return predictor.predict(X).tolist()
    except TreeLRError as error:
        return str(error)


def respellings(text):
    changes = [str.upper, str.lower, str.strip, str.casefold, " {}\t".format, "\u00a0{}".format, "{}\0".format]
    changes += [pattern.format for pattern in ("{}", "0{}", "+{}", "-{}", "{}.", "{}.00", "{},0", "{}0", "{}e0", "{}x")]
    return [change(text) for change in changes] + [text.lstrip("0+"), text.rstrip(".0")]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_each_value_is_the_category_that_python_takes_it_for(name):
    fast, reference = predictors(category_finder(VOCABULARIES[name]), int_ids=True)
    texts = [text for words in VOCABULARIES.values() for text in words] + [
        "",
        "N/A",
        "1000",
        "一",
        "Zürich",
        "\uff58",
        "1,5",
    ]
    values = [*dict.fromkeys(other for text in texts for other in respellings(text)), *OTHERS]
    for value in values[:-1]:  # onnxruntime takes no surrogate
        assert outcome(fast, {"c": value}) == outcome(reference, {"c": value}), repr(value)
    assert outcome(fast, {"c": values[-1]}) == [-1]


def containers(values):
    """The same column in every form that holds it."""
    makers = [list, tuple, np.array, lambda v: np.array(v, object), lambda v: np.array(v[::-1], object)[::-1]]
    makers += [pd.Series, lambda v: pd.Series(v, dtype="category"), lambda v: pd.Series(v).convert_dtypes(), pl.Series]
    makers += [
        lambda v: pd.Series(v).convert_dtypes(dtype_backend="pyarrow"),
        lambda v: pl.Series(v, dtype=pl.Categorical),
    ]
    makers += [lambda v: pa.array(v + v)[len(v) :], lambda v: pa.array(v + v).dictionary_encode()[len(v) :]]
    makers += [lambda v: pa.chunked_array([v[:3], [], v[3:]], pa.array(v).type)]
    kinds = [pa.string_view(), pa.large_string(), pa.int8(), pa.uint16(), pa.uint64(), pa.float32(), pa.date32()]
    makers += [lambda v, kind=kind: pa.array(v, kind) for kind in kinds]
    makers += [lambda v, kind=kind: np.array(v, kind) for kind in (">f8", "f2", "f4", "i2", "u4", "?")]
    for make in makers:
        try:
            column = make(values)
        except Exception:  # that library has no such column
            continue
        yield {"c": column}
        if isinstance(column, pd.Series):
            yield column.to_frame("c")
        elif isinstance(column, pl.Series):
            yield pl.DataFrame({"other": range(len(column)), "c": column})
        elif isinstance(column, pa.Array | pa.ChunkedArray):
            yield pa.table({"other": range(len(column)), "c": column})
    yield [{"c": value} for value in values]
    yield np.array(values, object)[:, None]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*VOCABULARIES, "a column of numbers"])
def test_a_column_scores_as_by_python_in_every_container(name):
    rng, scorer = np.random.default_rng(0), category_finder(VOCABULARIES.get(name, ()))
    if name not in VOCABULARIES:
        scorer = replace(scorer, columns=(Column("c"),), terms=(NumberTerm(0, np.ones(1), np.full(1, -99.0)),))
    fast, reference = predictors(scorer)
    known = VOCABULARIES.get(name, ["1", "2.5"])
    pools = [known, [*known, "new", "a much longer new one"], respellings(known[0]), [0, 1, 2, 100], [-7.0, 1.0], [1.5]]
    for pool in [*pools, [True, False], [2**53 + 1, 1]]:
        for missing in ([], [None]):
            choices = pool + missing
            for X in containers([choices[index] for index in rng.integers(len(choices), size=21)]):
                assert outcome(fast, X) == outcome(reference, X), X


@cache
def click_model():
    scorer, matrix = random_click_model(0, link=LOGISTIC)
    frame = to_frame(scorer.columns, decode(scorer.columns, matrix))
    return build_model(scorer, dtype="float32", source={}), frame, evaluate.scores(scorer, matrix)


def tables(frame):
    text = ["site", "slot", "user", "ad", "unread"]
    yield from (frame, frame.astype(dict.fromkeys(text, "string")), frame.astype(dict.fromkeys(text, "category")))
    yield from (pa.table(frame), pa.table(frame).to_batches()[0], pl.from_pandas(frame), frame.to_numpy())
    yield pa.concat_tables(pa.table(frame).slice(start, 300) for start in range(0, len(frame), 300))
    yield from (frame.to_dict("list"), frame.to_dict("records"), frame[frame.columns[::-1]].assign(more=1))


@pytest.mark.parametrize("threads", [1, 3])
def test_clean_tables_and_dicts_take_no_python_for_their_cells(monkeypatch, threads):
    proto, frame, expected = click_model()
    predictor, frame, expected = Predictor(proto, threads), pd.concat([frame] * 7), np.tile(expected, (7, 1))
    monkeypatch.delattr(column_scorer, "_converted")
    monkeypatch.delattr(row_reader, "to_rows")
    for X in tables(frame.reset_index(drop=True)):
        np.testing.assert_allclose(predictor.predict_proba(X), expected, rtol=1e-5, err_msg=str(type(X)))
    for row, scores in zip(frame[:50].to_dict("records"), expected, strict=False):
        present = {name: value for name, value in row.items() if not pd.isna(value)}
        np.testing.assert_allclose(predictor.predict_proba(present)[0], scores, rtol=1e-5)


def test_a_misspelt_key_is_not_taken_for_a_missing_value():
    proto, frame, _ = click_model()
    row = frame.rename(columns={"price": "prise"}).to_dict("records")[0]
    for X in (row, [row]):
        with pytest.raises(TreeLRError, match="'price' is missing from row 0, which has 'prise'"):
            Predictor(proto).predict_proba(X)


def test_a_dict_of_columns_is_never_taken_for_one_row():
    constant = Predictor(build_model(random_scorer(0, n_leaves=1, n_columns=1), dtype="float32", source={}))
    for X in ({"x0": [1, 2, 3]}, pa.table({"x0": [1, 2, 3]}), sparse.csr_matrix(np.ones((3, 1)))):
        assert len(constant.predict(X)) == 3
    with pytest.raises(TreeLRError, match="missing"):
        Predictor(click_model()[0]).predict({"unread": ["a", "b"]})


def test_a_polars_frame_too_old_for_arrows_interface_is_refused(monkeypatch):
    proto, frame, _ = click_model()
    X = pl.from_pandas(frame)
    monkeypatch.delattr(pl.DataFrame, "__arrow_c_stream__")
    with pytest.raises(TreeLRError, match=r"polars before 1\.3"):
        Predictor(proto).predict_proba(X)


def test_a_call_keeps_nothing_of_the_callers():
    proto, frame, _ = click_model()
    predictor, row = Predictor(proto), frame.to_dict("records")[0]
    before = pa.total_allocated_bytes(), sys.getrefcount(row), sys.getrefcount(row["price"])
    for X in (row, [row], *tables(frame), *tables(frame.assign(site=" A"))):
        predictor.predict_proba(X)
    del X
    assert (pa.total_allocated_bytes(), sys.getrefcount(row), sys.getrefcount(row["price"])) == before


@pytest.mark.parametrize("absent", ["zero", "missing"])
@pytest.mark.parametrize("terms", [(), (NumberTerm(500, np.ones(1), np.ones(1), bounds=(-1.0, 1.0)),)])
@pytest.mark.parametrize("n_columns", [6, 3000])
def test_sparse_rows_score_as_dense_ones_and_stay_sparse(monkeypatch, n_columns, terms, absent):
    terms = tuple(replace(term, column=term.column % n_columns) for term in terms)
    scorer, rng = replace(random_scorer(0, n_columns=n_columns), terms=terms), np.random.default_rng(0)
    predictor = Predictor(build_model(scorer, dtype="float32", source={"absent": absent}))
    dense = random_rows(scorer, 600, "float32")
    row, column = np.nonzero((rng.random(dense.shape) < 0.3) & (np.abs(dense) > 1e-30))
    halves = np.tile(dense[row, column] / 2, 2), (np.tile(row, 2), np.tile(column, 2))  # each entry is stored twice
    stored = sparse.coo_matrix(halves, dense.shape)
    filled = np.full(dense.shape, 0.0 if absent == "zero" else np.nan)
    filled[row, column] = dense[row, column]
    monkeypatch.delattr(row_reader, "to_rows")
    for X in (stored, stored.tocsr(), sparse.csc_array(stored).astype(float)):
        np.testing.assert_allclose(predictor.predict(X), evaluate.scores(scorer, filled)[:, 0], atol=1e-6)
