"""The standard operators that do what the kernel does. Stock onnxruntime runs these."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from treelr_export.graph.bit_masks import WORD_ROWS
from treelr_export.graph.links import kernel_link
from treelr_export.graph.nodes import Graph, ints, value_info
from treelr_export.graph.tensor_form import BLOCK_ROWS, TensorPlan
from treelr_export.graph.tree_operator import tree_margins, widens_rows
from treelr_export.model.arrays import Dtype, Floats
from treelr_export.model.forest import Forest
from treelr_export.model.link import Link


@dataclass(frozen=True, eq=False)
class Core:
    """The part of a scorer that the kernel's operator computes."""

    forest: Forest
    bias: Floats
    link: Link
    n_columns: int
    offsets: bool  # whether the last columns are added to the margins
    dtype: Dtype


def standard_scores(g: Graph, x: str, core: Core, plan: TensorPlan | None) -> str:
    """The tree operator, or from `plan.from_rows` rows up the tensor form."""

    def apply_link(g: Graph, x: str, margins: str) -> str:
        if core.offsets:
            added = g.Slice(x, ints(core.n_columns - len(core.bias)), ints(core.n_columns), ints(1))
            margins = g.Add(margins, added if core.dtype == "float32" else g.cast(added, np.float32))
        return kernel_link(g, margins, core.link)

    def tree_scores(g: Graph, x: str) -> str:
        return apply_link(g, x, tree_margins(g, x, core.n_columns, core.forest, core.bias, core.dtype))

    if plan is None:
        return _in_blocks(g, x, 1, tree_scores) if widens_rows(core.forest) else tree_scores(g, x)
    few_rows, many_rows = g.nested(), g.nested()
    small = tree_scores(few_rows, x)
    large = _in_blocks(
        many_rows, x, WORD_ROWS, lambda g, x: apply_link(g, x, plan.form.margins(g, x, core.n_columns, core.bias))
    )
    return g.If(
        g.Less(g.Shape(x, end=1), ints(plan.from_rows)),
        then_branch=few_rows.to_proto([], [value_info(small, np.float32, None)]),
        else_branch=many_rows.to_proto([], [value_info(large, np.float32, None)]),
    )


def _in_blocks(g: Graph, x: str, multiple: int, score: Callable[[Graph, str], str]) -> str:
    """Score equal blocks of under twice BLOCK_ROWS, to bound memory. Copies of the last row pad the last block."""
    one = np.int64(1)
    n_rows = g.Squeeze(g.Shape(x, end=1))
    n_blocks = g.Max(g.Div(n_rows, np.int64(BLOCK_ROWS)), one)
    unit = g.Mul(n_blocks, np.int64(multiple))
    last_row = g.Sub(n_rows, one)
    block_rows = g.Mul(g.Div(g.Add(last_row, unit), unit), np.int64(multiple))
    first_rows = g.Range(np.int64(0), block_rows, one)

    body = g.nested()
    index, condition = body.new_name(), body.new_name()
    scores = score(body, body.Gather(x, body.Min(body.Add(first_rows, body.Mul(index, block_rows)), last_row)))
    inputs = [value_info(index, np.int64, []), value_info(condition, np.bool_, [])]
    outputs = [value_info(body.Identity(condition), np.bool_, []), value_info(scores, np.float32, None)]
    stacked = g.Loop(n_blocks, np.bool_(True), body=body.to_proto(inputs, outputs))
    return g.Slice(g.Flatten(stacked, axis=2), ints(0), g.Shape(x, end=1))
