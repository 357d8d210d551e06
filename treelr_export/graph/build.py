"""Assemble the file: the front, one call of our operator, any tail, and the function that stands in for it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError
from onnx import FunctionProto, GraphProto, ModelProto, ValueInfoProto, helper

from treelr_export.errors import TreeLRError
from treelr_export.graph.body import Core, standard_scores
from treelr_export.graph.cost_model import TensorPlan, plan_tensor_form
from treelr_export.graph.front import Front
from treelr_export.graph.links import KERNEL_LINKS, any_link, n_outputs_of
from treelr_export.graph.metadata import Signature
from treelr_export.graph.nodes import IR_VERSION, OPSETS, Graph, value_info
from treelr_export.kernel import format as fmt
from treelr_export.kernel.packing import pack
from treelr_export.model.arrays import Dtype
from treelr_export.model.forest import Tree, build_forest
from treelr_export.model.link import IDENTITY
from treelr_export.model.precision import split_values
from treelr_export.model.scorer import Scorer

MAX_FILE_BYTES = 2**31 - 1


def build_model(
    scorer: Scorer,
    *,
    dtype: Dtype,
    source: Mapping[str, Any],
    named: bool = True,
    extra_outputs: Collection[str] = (),
    plain: bool = False,
    wide: bool = False,
) -> ModelProto:
    """The same arguments always give the same bytes. `wide` sums the trees at twice the precision, more slowly."""
    _check_size(_least_bytes(scorer, dtype, plain))
    leaves, margin = "leaves" in extra_outputs, "margin" in extra_outputs
    g = Graph()
    front = Front(g, scorer, dtype)
    x, n_columns, forest = front.tree_input()
    n_sums = scorer.n_margins * (1 + wide)
    core = Core(split_values(forest) if wide else forest, np.zeros(n_sums), IDENTITY, n_columns, False, dtype)
    plan = None if plain else plan_tensor_form(core.forest, n_columns, n_sums, dtype)
    names, text = tuple(c.name for c in scorer.columns), tuple(c.name for c in scorer.columns if c.is_text)
    signature = Signature(names, text, dtype, scorer.classes, named, (), source, plan.from_rows if plan else None)

    operator = _Operator(g, plan, plain)
    scores, best, margins = _scores(g, x, core, scorer, front, operator, margin)
    outputs = [_output(g, scores, signature.scores, np.float32, n_outputs_of(scorer.link, scorer.n_margins))]
    if best:
        is_index = signature.labels.dtype == np.int64 and scorer.classes == tuple(range(len(signature.labels)))
        outputs.append(
            _output(g, best if is_index else g.Gather(signature.labels, best), "label", signature.labels.dtype)
        )
    if leaves:
        outputs.append(_output(g, _leaf_ids(g, x, core), "leaves", np.int64, forest.n_trees))
    if margins:
        outputs.append(_output(g, margins, "margin", np.float32, scorer.n_margins))
    inputs = [value_info("X", dtype, ["N", len(signature.numeric)])]
    if text:
        inputs.append(value_info("X_text", object, ["N", len(text)]))

    model = _model(g.to_proto(inputs, outputs), operator.functions)
    probe = {} if plain else {"treelr.probe": _probe(dtype).SerializeToString().hex()}
    helper.set_model_props(model, signature.metadata() | probe)
    _check_size(_byte_size(model))
    return model


class _Operator:
    """Adds a call of our operator and keeps its function, or with `plain` adds the function's nodes themselves."""

    def __init__(self, g: Graph, plan: TensorPlan | None, plain: bool) -> None:
        self.g, self.plan, self.plain = g, plan, plain
        self.functions: list[FunctionProto] = []

    def __call__(self, x: str, core: Core, *, labels: bool) -> list[str]:
        body = self.g if self.plain else self.g.nested()
        features = x if self.plain else "features"
        outputs = [standard_scores(body, features, core, self.plan)]
        if labels:
            outputs.append(_best(body, outputs[0]))
        return outputs if self.plain else self.call(x, core, body, outputs)

    def call(self, x: str, core: Core, body: Graph, outputs: Sequence[str]) -> list[str]:
        name, link = fmt.operator_name(core.dtype, labels=len(outputs) == 2), KERNEL_LINKS[core.link]
        tables = pack(
            core.forest, core.bias, n_columns=core.n_columns, dtype=core.dtype, link=link, offsets=core.offsets
        )
        function = helper.make_function(fmt.DOMAIN, name, ["features", "tables"], outputs, body.function_body(), OPSETS)
        self.functions.append(function)
        return self.g.add(name, [x, tables], {}, n_outputs=len(outputs), domain=fmt.DOMAIN)


def _scores(
    g: Graph, x: str, core: Core, scorer: Scorer, front: Front, operator: _Operator, margin: bool
) -> tuple[str, str | None, str | None]:
    """The scores, the index of each row's best class, and the margins if asked for.

    Where the kernel has the link, the operator does everything, and the terms come in as extra columns.
    Otherwise it gives the trees' sums, and the rest follows in float64.
    """
    classify, wide = scorer.classes is not None, len(core.bias) > scorer.n_margins
    if scorer.link in KERNEL_LINKS and not margin and not wide:
        if scorer.terms:
            x = g.join([x, front.term_sum() if core.dtype == "float64" else g.cast(front.term_sum(), core.dtype)])
            core = replace(core, n_columns=core.n_columns + scorer.n_margins, offsets=True)
        else:
            core = replace(core, bias=scorer.bias)
        outputs = operator(x, replace(core, link=scorer.link), labels=classify)
        return outputs[0], outputs[1] if classify else None, None
    sums = g.cast(operator(x, core, labels=False)[0], np.float64)
    if wide:
        sums = g.MatMul(sums, np.repeat(np.eye(scorer.n_margins), 2, axis=0))
    margins = g.Add(sums, front.term_sum() if scorer.terms else scorer.bias.astype(np.float64))
    scores = g.cast(any_link(g, margins, scorer.n_margins, scorer.link), np.float32)
    return scores, _best(g, scores) if classify else None, g.cast(margins, np.float32) if margin else None


def _best(g: Graph, scores: str) -> str:
    return g.ArgMax(scores, axis=1, keepdims=0)


def _leaf_ids(g: Graph, x: str, core: Core) -> str:
    """Each tree adds its leaf's id to a margin of its own."""
    forest = core.forest
    if forest.leaf_id.max() >= 2**24:
        raise TreeLRError("--leaves gives leaf ids up to 16,777,215, and a tree has a higher one. Export without it.")
    numbered = forest.with_values(forest.leaf_id[:, None].astype(np.float64), np.arange(forest.n_trees))
    return g.cast(standard_scores(g, x, replace(core, forest=numbered, bias=np.zeros(forest.n_trees)), None), np.int64)


def _output(g: Graph, value: str, name: str, dtype: Any, *width: int) -> ValueInfoProto:
    g.rename(value, name)
    return value_info(name, dtype, ["N", *width])


def _model(graph: GraphProto, functions: Sequence[FunctionProto]) -> ModelProto:
    opsets = [*OPSETS, helper.make_opsetid(fmt.DOMAIN, 1)] if functions else list(OPSETS)
    return helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=opsets, functions=functions, producer_name="treelr-export"
    )


def _probe(dtype: Dtype) -> ModelProto:
    """A model with no inputs whose output is 1 on our kernel and 0 on the function that stands in for it."""
    g, zero = Graph(), np.zeros(1, np.int64)
    forest = build_forest([], [Tree(zero - 1, zero - 1, zero, zero, zero, zero, np.ones((1, 1)))])
    operator, body = _Operator(g, None, plain=False), g.nested()
    core = Core(forest, np.zeros(1), IDENTITY, 1, offsets=False, dtype=dtype)
    (result,) = operator.call(g.name_of(np.zeros((1, 1), dtype)), core, body, [body.cast("features", np.float32)])
    g.rename(result, "kernel")
    return _model(g.to_proto([], [value_info("kernel", np.float32, [1, 1])]), operator.functions)


def _least_bytes(scorer: Scorer, dtype: Dtype, plain: bool) -> int:
    """A lower bound on the file's size that takes no time to find."""
    forest, item = scorer.forest, np.dtype(dtype).itemsize
    n_weights = max(forest.n_leaves, int(np.count_nonzero(forest.values)))
    standard = forest.n_nodes * (21 + item) + n_weights * (6 + item)
    return standard if plain else standard + forest.n_nodes * 20 + forest.values.size * 8


def _byte_size(model: ModelProto) -> int:
    try:
        return int(model.ByteSize())
    except EncodeError:
        return MAX_FILE_BYTES + 1


def _check_size(n_bytes: int) -> None:
    if n_bytes > MAX_FILE_BYTES:
        raise TreeLRError(
            f"The model needs at least {n_bytes / 2**30:.1f} GB, but an ONNX file is limited to 2 GB. Train fewer or "
            "smaller trees, or try --plain, which is about half the size."
        )
