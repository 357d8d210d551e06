from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.forests import category_finder, random_click_model, random_rows, random_scorer
from treelr_export.graph.build import build_model
from treelr_export.graph.metadata import Signature
from treelr_export.graph.tensor_form import TensorForm, TensorPlan, plan_tensor_form
from treelr_export.model import evaluate
from treelr_export.model import link as links
from treelr_export.model.columns import Column, decode, encode
from treelr_export.model.link import LOGISTIC, SOFTMAX, Affine, Branches, Interpolate
from treelr_export.model.prune import prune
from treelr_export.model.scorer import CategoryTerm, NumberTerm
from treelr_export.predictor.engines import every_engine, open_session


@pytest.fixture(autouse=True)
def tensor_form_wherever_it_can_run(monkeypatch):
    def plan(forest, n_columns, n_margins, dtype):
        return TensorPlan(TensorForm(forest, dtype), 100) if 1 < np.diff(forest.leaf_start).max() <= 256 else None

    monkeypatch.setattr("treelr_export.graph.operator.plan_tensor_form", plan)


def runners(proto):
    signature, session = Signature.of(proto), open_session(proto, plugin=True, threads=2)
    plugin = {"plugin": lambda rows: dict(zip(signature.outputs, session.run(None, signature.feed(rows)), strict=True))}
    return every_engine(proto) | plugin


def assert_graph_is_the_scorer(scorer, matrix, dtype, *, rtol=2e-6, atol=1e-9, **options):
    proto = build_model(scorer, dtype=dtype, source={}, **options)
    onnx.checker.check_model(proto, full_check=True)
    rows = decode(scorer.columns, matrix.astype(float))
    matrix = encode(scorer.columns, rows)
    expected = evaluate.scores(scorer, matrix)
    for name, run in runners(proto).items():
        for count in (0, 1, len(rows)):
            outputs = run(rows[:count])
            scores = outputs["prediction" if scorer.classes is None else "probabilities"]
            np.testing.assert_allclose(scores, expected[:count], rtol=rtol, atol=atol, err_msg=name)
        if scorer.classes:
            scored = ~np.isnan(scores[:, 0])
            assert outputs["label"][scored].tolist() == [scorer.classes[k] for k in scores.argmax(axis=1)[scored]], name
        if "leaves" in options.get("extra_outputs", ()):
            np.testing.assert_array_equal(
                outputs["leaves"], scorer.forest.leaf_id[evaluate.leaves(scorer.forest, matrix)]
            )
        if "margin" in options.get("extra_outputs", ()):
            np.testing.assert_allclose(outputs["margin"], evaluate.margins(scorer, matrix), rtol=rtol, atol=atol)
    return proto


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "seed, shape",
    list(
        enumerate(
            [
                dict(n_trees=2, n_leaves=1),
                dict(n_trees=200, n_leaves=12, link=LOGISTIC),
                dict(n_trees=200, n_leaves=40, link=LOGISTIC),
                dict(n_trees=100, sets=0.3, n_thresholds=300),
                dict(n_trees=100, sets=0.3, width=3, link=SOFTMAX),
                dict(n_trees=200, n_runs=4, link=SOFTMAX),
                dict(n_trees=2, n_leaves=2000, chain=True),
                dict(n_trees=40, n_leaves=256, n_columns=2, n_thresholds=2000),
                dict(n_trees=30, n_leaves=2, sets=1.0),
                dict(n_trees=30, width=9, n_runs=2),
                dict(n_trees=6, n_leaves=3, n_runs=6),
            ]
        )
    ),
)
def test_every_engine_runs_the_file_as_the_evaluator_does(seed, shape, dtype):
    scorer = random_scorer(seed, **shape)
    assert_graph_is_the_scorer(scorer, random_rows(scorer, 2100, dtype), dtype)


@pytest.mark.parametrize(
    "options", [dict(plain=True), dict(extra_outputs=["leaves", "margin"]), dict(extra_outputs=["leaves"], plain=True)]
)
def test_optional_outputs_and_plain_files(options):
    scorer = replace(random_scorer(1, sets=0.2, link=LOGISTIC), classes=("no", "yés"))
    proto = assert_graph_is_the_scorer(scorer, random_rows(scorer, 1500, "float32"), "float32", **options)
    assert bool(proto.functions) != options.get("plain", False)


CURVE = Interpolate((np.array([-1, 0, 0.25, 1]), np.array([0.5])), (np.array([0, 0, 0.5, 1]), np.array([0.3])))
LINKS = [
    (1, links.PROBIT),
    (1, (Affine(np.array([[12.0]]), np.zeros(1)), "probit")),
    (3, links.ONE_VS_REST),
    (1, ("exp",)),
    (1, ("softplus",)),
    (1, ("signed_square",)),
    (2, (CURVE, Affine(np.array([[1.0, 2], [0, 0]]), np.zeros(2)), "normalize")),
    (3, (Branches((2, 1), (SOFTMAX, ("exp",))), Branches((1, 2), ((), ("standardize",))))),
]


@pytest.mark.parametrize("width, link", LINKS)
def test_every_link(width, link):
    scorer = replace(random_scorer(0, width=width), link=link)
    assert_graph_is_the_scorer(scorer, random_rows(scorer, 300, "float32"), "float32", atol=1e-37)


def with_text_and_terms(link):
    rng, scorer = np.random.default_rng(0), random_scorer(0, link=link)
    columns = list(scorer.columns)
    columns[1], columns[4] = Column("site", ("a", "😀", "0")), Column("ad", ("x", "y"))
    one, nan = np.ones(1), np.full(1, np.nan)
    terms = (
        CategoryTerm(1, np.array([0.0, 2.0]), rng.normal(size=(2, 1)), 0.5 * one, -0.5 * one),
        CategoryTerm(6, np.array([1.0]), rng.normal(size=(1, 1)), 0 * one, one),
        CategoryTerm(7, np.array([-3, 0, 0.25, 2**40]), rng.normal(size=(4, 1)), 0.1 * one, 0.2 * one),
        NumberTerm(0, 0.3 * one, 2 * one, missing=(0.0, 0.0), bounds=(-1.0, 1.0)),
        NumberTerm(8, 0.7 * one, nan),
    )
    scorer = replace(
        scorer, columns=(*columns, Column("user", ("u", "v")), Column("hour"), Column("price")), terms=terms
    )
    matrix = random_rows(scorer, 1500, "float32").astype(float)
    for column in (1, 4, 6):
        matrix[:, column] = rng.choice([-1, np.nan, 0, 1], len(matrix))
    matrix[:, 7] = rng.choice([-3, -2.5, 0, 0.125, 0.25, 2**40, np.inf, np.nan, 2.0**100], len(matrix))
    matrix[:, 8] = rng.choice([np.nan, *range(-3, 4)], len(matrix))
    return scorer, matrix


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("link", [LOGISTIC, links.PROBIT])
def test_text_columns_and_terms(link, dtype):
    assert_graph_is_the_scorer(*with_text_and_terms(link), dtype)


@pytest.mark.parametrize("options", [{}, {"int_ids": True}, {"int_ids": True, "extra_outputs": ["leaves", "margin"]}])
@pytest.mark.parametrize("width, link", [(1, LOGISTIC), (3, SOFTMAX)])
def test_a_click_model_is_one_operator_with_few_look_ups(width, link, options):
    scorer, matrix = random_click_model(1, width=width, link=link)
    proto = assert_graph_is_the_scorer(scorer, matrix, "float32", rtol=1e-5, atol=1e-6, **options)
    signature = Signature.of(proto)
    assert signature.ints == (("slot", "ad") if options else ())
    assert [tensor.name for tensor in signature.input_tensors] == ["X", "X_text", "X_int"][: 2 + bool(options)]
    assert len(proto.graph.node) == 1 or "extra_outputs" in options
    assert sum(node.op_type == "LabelEncoder" for node in proto.functions[0].node) == (5 if options else 3)


@pytest.mark.parametrize("other", ["07", "+7", "-0", "7.0", str(2**63), str(-(2**63)), "\u0667"])
def test_a_column_stays_text_unless_every_category_is_an_int64_as_it_prints(other):
    proto = build_model(category_finder(["1", other]), dtype="float32", source={}, int_ids=True)
    assert list(Signature.of(proto).inputs) == ["X", "X_text"]


@pytest.mark.parametrize("plugin", [False, True])
def test_integer_ids_are_exact_to_64_bits(plugin):
    ids = [2**53, 2**53 + 1, 2**63 - 1, -(2**63) + 2, 0]
    proto = build_model(category_finder(list(map(str, ids))), dtype="float32", source={}, int_ids=True)
    values = np.array([*ids, 2**53 + 2, 2**63 - 2, 2**32, -(2**63) + 1, -(2**63)])[:, None]
    (found,) = open_session(proto, plugin=plugin).run(None, {"X": np.zeros((10, 0), np.float32), "X_int": values})
    assert found[:, 0].tolist() == [0, 1, 2, 3, 4, -1, -1, -1, -1, -2]


def test_wide_sums_keep_digits_that_float32_sums_lose():
    scorer = random_scorer(0, n_trees=40)
    noise = np.random.default_rng(0).normal(size=scorer.forest.values.shape)
    values = noise + np.where(scorer.forest.tree_of_leaf % 2, 1e5, -1e5)[:, None]
    scorer = replace(scorer, forest=scorer.forest.with_values(values))
    rows = random_rows(scorer, 300, "float32")
    assert_graph_is_the_scorer(scorer, rows, "float32", atol=1e-6, wide=True, extra_outputs=["margin"])


def test_the_tensor_form_is_planned_only_for_models_that_gain():
    def from_rows(n_columns=6, **shape):
        plan = plan_tensor_form(random_scorer(0, n_columns=n_columns, **shape).forest, n_columns, 1, "float32")
        return plan and plan.from_rows

    assert 64 <= from_rows(n_trees=600, n_leaves=16) < from_rows(n_trees=100, n_leaves=16) <= 1024
    assert from_rows(n_trees=3) is None
    assert from_rows(n_trees=100, n_leaves=300) is None
    assert from_rows(n_trees=100, n_columns=1000) is None


def test_pruning_keeps_the_margins_and_drops_what_an_l1_head_zeroes():
    scorer = random_scorer(1, sets=0.2)
    kept = np.random.default_rng(0).random(scorer.forest.values.shape) < 0.05
    scorer = replace(scorer, forest=scorer.forest.with_values(scorer.forest.values * kept + 1))
    pruned, rows = prune(scorer), random_rows(scorer, 500, "float64")
    np.testing.assert_array_equal(evaluate.margins(pruned, rows), evaluate.margins(scorer, rows))
    assert pruned.forest.n_trees < scorer.forest.n_trees and pruned.forest.n_nodes < scorer.forest.n_nodes / 3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_probe_tells_whether_the_plugin_runs(dtype):
    proto = build_model(random_scorer(0), dtype=dtype, source={})
    probe = onnx.load_from_string(bytes.fromhex({p.key: p.value for p in proto.metadata_props}["treelr.probe"]))
    assert [open_session(probe, plugin=plugin).run(None, {})[0].item() for plugin in (False, True)] == [0, 1]
