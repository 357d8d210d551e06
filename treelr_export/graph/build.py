"""Assemble the file: the front, one call of our operator, any tail, and the function that stands in for it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError
from onnx import FunctionProto, GraphProto, ModelProto, helper

from treelr_export.errors import TreeLRError
from treelr_export.graph.body import Core, standard_scores
from treelr_export.graph.float32_sums import ordered_margins, with_output_per_tree
from treelr_export.graph.front import Front
from treelr_export.graph.links import KERNEL_LINKS, any_link, n_outputs_of
from treelr_export.graph.metadata import Signature
from treelr_export.graph.nodes import IR_VERSION, OPSETS, Graph, value_info
from treelr_export.graph.outputs import OutputSpec, specs_to_build
from treelr_export.graph.tensor_form import TensorPlan, plan_tensor_form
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
    """The ONNX model of a scorer. The same arguments always give the same bytes.

    `dtype` is the type of the input X. `source` and `named` are stored in the metadata, as `Signature` describes.
    `extra_outputs` names any of `outputs.EXTRA_OUTPUTS`. A `plain` file has standard operators only. `wide` sums the
    trees at twice the precision, more slowly.
    """
    _check_size(_min_size_bytes(scorer, dtype, plain))
    specs = specs_to_build(is_classifier=scorer.classes is not None, extra_outputs=extra_outputs)
    graph = ScoringGraph(scorer, dtype, specs, source=source, named=named, plain=plain, wide=wide)
    model = graph.to_model()
    metadata = graph.signature.metadata()
    if not plain:
        metadata["treelr.probe"] = _probe(dtype).SerializeToString().hex()
    helper.set_model_props(model, metadata)
    _check_size(_byte_size(model))
    return model


class ScoringGraph:
    """The nodes from the inputs to the scores. Each `OutputSpec` builds its output from this."""

    g: Graph
    scorer: Scorer
    signature: Signature
    n_scores: int
    scores: str  # float32, (n_rows, n_scores)
    best_class: str  # int64, (n_rows,): the index of the row's class. Only for a classifier
    margins: str  # float32, (n_rows, n_margins). Only if an output needs margins

    def __init__(
        self,
        scorer: Scorer,
        dtype: Dtype,
        specs: Sequence[OutputSpec],
        *,
        source: Mapping[str, Any],
        named: bool,
        plain: bool,
        wide: bool,
    ) -> None:
        self.g, self.scorer, self._specs = Graph(), scorer, specs
        self.n_scores = n_outputs_of(scorer.link, scorer.n_margins)
        self._front = Front(self.g, scorer, dtype)
        self.tree_input, n_columns, forest = self._front.tree_input()
        n_sums = scorer.n_margins
        if wide:
            forest, n_sums = split_values(forest), 2 * n_sums
        elif scorer.float32_sums:
            forest, n_sums = with_output_per_tree(forest)
        self.core = Core(forest, np.zeros(n_sums), IDENTITY, n_columns, offsets=False, dtype=dtype)
        plan = None if plain else plan_tensor_form(forest, n_columns, n_sums, dtype)
        self._operator = _Operator(self.g, plan, plain)
        self.signature = Signature(
            names=tuple(column.name for column in scorer.columns),
            text=tuple(column.name for column in scorer.columns if column.is_text),
            dtype=dtype,
            classes=scorer.classes,
            named=named,
            source=source,
            tensor_from=plan.from_rows if plan else None,
            decision=scorer.decision,
        )
        needs_margins = any(spec.needs_margins for spec in specs)
        if scorer.link in KERNEL_LINKS and not needs_margins and not wide:
            self._link_in_operator()
        else:
            margins = self._link_after_operator(wide)
            if needs_margins:
                self.margins = self.g.cast(margins, np.float32)

    def _link_in_operator(self) -> None:
        """The operator does everything, and the sum of the terms reaches it as extra columns."""
        g, scorer, x, core = self.g, self.scorer, self.tree_input, self.core
        if scorer.terms:
            terms = self._front.term_sum()
            x = g.join([x, terms if core.dtype == "float64" else g.cast(terms, core.dtype)])
            core = replace(core, n_columns=core.n_columns + scorer.n_margins, offsets=True)
        else:
            core = replace(core, bias=scorer.bias)
        takes_argmax = scorer.classes is not None and scorer.decision is None  # the only rule that the kernel has
        results = self._operator(x, replace(core, link=scorer.link), labels=takes_argmax)
        self.scores = results[0]
        if scorer.classes is not None:
            self.best_class = results[1] if takes_argmax else self._class_from_scores()

    def _link_after_operator(self, wide: bool) -> str:
        """The operator gives the trees' sums, and the rest follows in float64. Returns the float64 margins."""
        g, scorer = self.g, self.scorer
        sums = self._operator(self.tree_input, self.core, labels=False)[0]
        if scorer.float32_sums:
            margins = ordered_margins(g, sums, scorer)
        else:
            sums = g.cast(sums, np.float64)
            if wide:
                sums = g.MatMul(sums, np.repeat(np.eye(scorer.n_margins), 2, axis=0))
            margins = g.Add(sums, self._front.term_sum() if scorer.terms else scorer.bias.astype(np.float64))
        self.scores = g.cast(any_link(g, margins, scorer.n_margins, scorer.link), np.float32)
        if scorer.classes is not None:
            self.best_class = self._class_from_scores()
        return margins

    def _class_from_scores(self) -> str:
        g, decision = self.g, self.scorer.decision
        if decision is None:
            return _argmax(g, self.scores)
        positive = g.Gather(self.scores, np.int64(1), axis=1)
        return g.cast(g.GreaterOrEqual(positive, decision.lowest_positive), np.int64)

    def labels(self) -> str:
        """(n_rows,): each row's class."""
        labels = self.signature.labels
        is_index = labels.dtype == np.int64 and self.scorer.classes == tuple(range(len(labels)))
        return self.best_class if is_index else self.g.Gather(labels, self.best_class)

    def leaf_ids(self) -> str:
        """int64, (n_rows, n_trees), from a copy of the forest in which tree k adds its leaf's id to margin k."""
        forest = self.core.forest
        if forest.leaf_id.max() >= 2**24:
            raise TreeLRError(
                "--leaves gives leaf ids up to 16,777,215, and a tree has a higher one. Export without it."
            )
        numbered = forest.with_values(forest.leaf_id[:, None].astype(np.float64), np.arange(forest.n_trees))
        core = replace(self.core, forest=numbered, bias=np.zeros(forest.n_trees))
        return self.g.cast(standard_scores(self.g, self.tree_input, core, None), np.int64)

    def to_model(self) -> ModelProto:
        """Add the outputs, and return the model without its metadata."""
        signature = self.signature
        inputs = [value_info("X", signature.dtype, ["N", len(signature.numeric)])]
        if signature.text:
            inputs.append(value_info("X_text", object, ["N", len(signature.text)]))
        values = [spec.build(self) for spec in self._specs]  # all before any is renamed, as one may read another
        outputs = []
        for spec, value in zip(self._specs, values, strict=True):
            self.g.rename(value, spec.name)
            width = spec.width(self)
            outputs.append(value_info(spec.name, spec.dtype(signature), ["N"] if width is None else ["N", width]))
        return _model(self.g.to_proto(inputs, outputs), self._operator.functions)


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
            outputs.append(_argmax(body, outputs[0]))
        return outputs if self.plain else self.call(x, core, body, outputs)

    def call(self, x: str, core: Core, body: Graph, outputs: Sequence[str]) -> list[str]:
        name = fmt.operator_name(core.dtype, labels=len(outputs) == 2)
        link = KERNEL_LINKS[core.link]
        tables = pack(
            core.forest, core.bias, n_columns=core.n_columns, dtype=core.dtype, link=link, offsets=core.offsets
        )
        function = helper.make_function(fmt.DOMAIN, name, ["features", "tables"], outputs, body.function_body(), OPSETS)
        self.functions.append(function)
        return self.g.add(name, [x, tables], {}, n_outputs=len(outputs), domain=fmt.DOMAIN)


def _argmax(g: Graph, scores: str) -> str:
    return g.ArgMax(scores, axis=1, keepdims=0)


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


def _min_size_bytes(scorer: Scorer, dtype: Dtype, plain: bool) -> int:
    """A lower bound on the file's size that is quick to compute, so that a model far too large is refused early."""
    forest, itemsize = scorer.forest, np.dtype(dtype).itemsize
    n_weights = max(forest.n_leaves, int(np.count_nonzero(forest.values)))
    standard = forest.n_nodes * (21 + itemsize) + n_weights * (6 + itemsize)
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
