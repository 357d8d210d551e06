"""Faults are planted in the converted model, or in the graph, and parity must find each."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.export.forests import Misread, full_tree_classifier
from treelr_export import ParityError, Predictor, TreeLRError, to_onnx, verify
from treelr_export.export import api
from treelr_export.export.pipeline import GraphOptions, export_model, wanted_outputs
from treelr_export.model import evaluate
from treelr_export.model.columns import Column
from treelr_export.model.link import IDENTITY, Interpolate
from treelr_export.model.scorer import CategoryTerm, NumberTerm
from treelr_export.readers.options import read_options

SCORER = full_tree_classifier(n_trees=10, depth=3, n_columns=8)
DEEP_SPLITS = SCORER.forest.levels[-1][[0, 13, 39]]


def changed(scorer, field, index, change):
    array = getattr(scorer.forest, field).copy()
    array[index] = change(array[index])
    return replace(scorer, forest=replace(scorer.forest, **{field: array}))


def test_a_faithful_export_passes_on_every_engine():
    parity = export_model(
        Misread(SCORER), read_options(np.random.default_rng(0).normal(size=(50, 8))), GraphOptions(outputs=("leaves",))
    ).parity
    assert parity.coverage.is_complete and parity.n_given_checked == 50
    assert {name.split()[0] for name in parity.engines} == {"onnxruntime", "kernel"}
    assert 0 < parity.worst_error < 1e-6


@pytest.mark.parametrize("toward", [-np.inf, np.inf])
@pytest.mark.parametrize("split", DEEP_SPLITS)
def test_a_threshold_one_ulp_off_is_caught(split, toward):
    reading = changed(
        SCORER, "thresholds", SCORER.forest.threshold_start[split], lambda threshold: np.nextafter(threshold, toward)
    )
    with pytest.raises(ParityError, match=rf"other leaves(.|\n)* tree {SCORER.forest.tree_of_node[split]} .*\n  c0="):
        to_onnx(Misread(SCORER, reading))


@pytest.mark.parametrize("split", SCORER.forest.levels[1][:3])
def test_a_flipped_nan_direction_is_caught(split):
    with pytest.raises(ParityError, match=r"reach other leaves(.|\n)*=nan"):
        to_onnx(Misread(SCORER, changed(SCORER, "missing_right", split, np.logical_not)))


@pytest.mark.parametrize("leaf", [0, 41, 79])
def test_one_wrong_weight_is_caught(leaf):
    with pytest.raises(ParityError, match=r"gives other scores(.|\n)*the probability of . is .* Python gives"):
        to_onnx(Misread(SCORER, changed(SCORER, "values", leaf, lambda value: value + 0.001)))


def test_one_wrong_category_among_thousands_is_caught():
    column, zero = Column("user", tuple(f"u{i}" for i in range(5000))), np.zeros(1)
    term = CategoryTerm(8, np.arange(5000.0), np.zeros((5000, 1)), zero, zero)
    truth = replace(SCORER, columns=(*SCORER.columns, column), terms=(term,))
    reading = replace(truth, terms=(replace(term, weights=(term.categories[:, None] == 4321) * 0.01),))
    with pytest.raises(ParityError, match="user='u4321'"):
        to_onnx(Misread(truth, reading))


@pytest.mark.parametrize("rounded", [np.float32, np.float64])
def test_a_small_probability_is_held_to_the_relative_bound(rounded):
    rare = replace(SCORER, bias=np.array([-20.0]))
    to_onnx(Misread(rare, rounded=rounded))
    with pytest.raises(ParityError, match="the probability of 1"):
        to_onnx(Misread(rare, replace(rare, bias=np.array([-20.01])), rounded=rounded))


def test_the_relative_bound_is_relaxed_where_the_library_subtracts_in_float32():
    class Float32Library(Misread):
        def reference(self, rows):
            output = super().reference(rows)
            output.scores[:, 0] = 1 - output.scores[:, 1]
            return output

    assert export_model(Float32Library(replace(SCORER, bias=np.array([12.0])), rounded=np.float32)).widened is False


@pytest.mark.parametrize(
    ("output", "spoil", "message"),
    [
        ("probabilities", lambda p: np.where(np.arange(len(p))[:, None] == 7, np.nan, p), "other scores(.|\n)* is nan"),
        ("label", lambda label: 1 - label, "other labels"),
        ("leaves", lambda leaves: leaves + 1, "other leaves"),
        ("margin", lambda margin: margin * 1.01, "other margins"),
    ],
)
def test_a_fault_in_one_output_of_one_engine_is_caught(monkeypatch, output, spoil, message):
    def with_a_faulty_engine(proto, every_engine=api.every_engine):
        engines = every_engine(proto)
        first = next(iter(engines.values()))
        return engines | {"faulty": lambda rows: first(rows) | {output: spoil(first(rows)[output])}}

    proto = to_onnx(Misread(SCORER), leaves=True, margin=True)
    monkeypatch.setattr(api, "every_engine", with_a_faulty_engine)
    with pytest.raises(ParityError, match=f"faulty gives {message}"):
        verify(Misread(SCORER), proto)


def test_a_number_where_python_gives_nan_is_caught():
    one = np.ones(1)
    truth = replace(SCORER, terms=(NumberTerm(0, one, one * np.nan),))
    assert export_model(Misread(truth)).parity.n_unscored > 0
    with pytest.raises(ParityError, match="Python gives nan"):
        to_onnx(Misread(truth, replace(truth, terms=(NumberTerm(0, one, one),))))


def test_rows_on_which_python_raises_are_counted_apart():
    parity = export_model(Misread(SCORER, scored=lambda matrix: np.isfinite(matrix).all(axis=1))).parity
    assert 0 < parity.n_unscored < parity.n_generated_rows
    assert f"raises or returns NaN on {parity.n_unscored} of the rows" in str(parity)


def test_a_model_that_scores_no_row_is_not_said_to_pass():
    with pytest.raises(TreeLRError, match=r"Parity cannot be shown.*--data"):
        to_onnx(Misread(SCORER, scored=lambda matrix: np.zeros(len(matrix), bool)))


def test_the_worst_of_the_users_rows_is_named():
    X = np.zeros((9, 8))
    X[6, 0] = 5000
    term = NumberTerm(0, np.zeros(1), np.zeros(1))
    reading = replace(SCORER, terms=(replace(term, weights=np.array([1e-6])),))
    with pytest.raises(
        ParityError, match=r"on 1 of .*\nOn the worst row \(row 7 of your data\).*\n  c0=5000.0, c1=0.0"
    ):
        to_onnx(Misread(replace(SCORER, terms=(term,)), reading), X)


@pytest.mark.parametrize("margin", [False, True])
def test_sums_are_widened_where_float32_misses_the_bound(margin):
    signs = np.where(SCORER.forest.tree_of_leaf % 2, 3000.0, -3000.0)[:, None]
    huge = replace(SCORER, forest=SCORER.forest.with_values(SCORER.forest.values + signs))
    result = export_model(Misread(huge), graph=GraphOptions(outputs=wanted_outputs(margin=margin)))
    assert result.widened and "higher precision" in str(result)
    X = np.random.default_rng(0).normal(size=(200, 8))
    np.testing.assert_allclose(Predictor(result.proto).predict_proba(X), evaluate.scores(huge, X), atol=1e-6)


def test_a_steep_calibration_curve_exports():
    steps = np.linspace(-3, 3, 400)
    xs, ys = np.column_stack([steps, steps + 0.002]).ravel(), np.tile([0.1, 0.9], 400)
    result = export_model(Misread(replace(SCORER, link=(Interpolate((xs,), (ys,)), "complement"))))
    assert result.parity.worst_error < 1e-5


def test_a_library_whose_rounding_exceeds_the_bound_fails():
    ramp = Interpolate((np.array([0.0, 1e-4]),), (np.array([0.2, 0.8]),))
    flat = SCORER.forest.with_values(SCORER.forest.values * 1e-5)
    reading = replace(SCORER, forest=flat, link=(ramp, "complement"), dtype="float32")
    with pytest.raises(ParityError, match="gives other scores"):
        to_onnx(Misread(replace(reading, bias=np.array([1e-7])), reading))


def test_float32_input_is_refused_where_it_would_change_a_category():
    lightgbm, zero = pytest.importorskip("lightgbm"), np.zeros(1)
    term = CategoryTerm(2, np.array([1.0, 2.0**24 + 1]), np.ones((2, 1)), zero, zero)
    ids = pd.DataFrame({"c2": pd.Categorical(2**30 + np.arange(400) % 4)})
    trees = lightgbm.LGBMClassifier(n_estimators=2, n_jobs=1, verbose=-1).fit(ids, np.arange(400) % 2)
    for model in (trees, Misread(replace(SCORER, terms=(term,)))):
        to_onnx(model)
        with pytest.raises(TreeLRError, match=r"Column 'c2' has categor.* that float32 cannot hold"):
            to_onnx(model, dtype="float32")


def test_regression_is_bound_by_the_scale_of_its_outputs():
    prices = replace(SCORER, forest=SCORER.forest.with_values(SCORER.forest.values * 1e6), link=IDENTITY, classes=None)
    assert export_model(Misread(prices)).parity.worst_relative_error < 1e-6
    with pytest.raises(ParityError, match="the prediction is"):
        to_onnx(Misread(prices, changed(prices, "values", 3, lambda value: value + 200)))


def test_with_float32_input_the_reference_model_gets_those_values_as_float64():
    class Watching(Misread):
        def reference(self, rows):
            assert rows.numbers.dtype == np.float64
            np.testing.assert_array_equal(rows.numbers, rows.numbers.astype(np.float32))
            return super().reference(rows)

    proto = to_onnx(Watching(SCORER), np.random.default_rng(0).normal(size=(20, 8)), dtype="float32")
    assert Predictor(proto).signature.dtype == "float32"


def test_verify_refuses_a_file_of_another_model_even_where_the_scores_agree():
    proto = to_onnx(Misread(SCORER))
    assert verify(Misread(SCORER), proto).coverage.is_complete
    with pytest.raises(ParityError, match=r"other scores(.|\n)*exported from another model"):
        verify(Misread(full_tree_classifier(1, n_columns=8)), proto)
    with pytest.raises(ParityError, match=r"another model.* though they agree"):
        verify(Misread(changed(SCORER, "values", 0, lambda value: value + 2e-6)), proto)


def test_verify_refuses_other_columns_and_classes():
    proto, (first, second, *rest) = to_onnx(Misread(SCORER)), SCORER.columns
    with pytest.raises(ParityError, match=r"other columns.* differ in position 1: 'c0', 'c1'"):
        verify(Misread(replace(SCORER, columns=(second, first, *rest))), proto)
    with pytest.raises(ParityError, match="other classes than the model: 0, 1 against no, yes"):
        verify(Misread(replace(SCORER, classes=("no", "yes"))), proto)
