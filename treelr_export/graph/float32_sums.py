"""A scorer with `float32_sums` as ONNX nodes: XGBoost's arithmetic, operation for operation.

The engines add trees in their own orders. So each tree gets an output of its own, and CumSum adds those in order.
"""

import numpy as np

from treelr_export.graph.nodes import Graph, ints
from treelr_export.model.float32_links import EXP_CUBIC, EXP_STEP, MAX_EXPONENT
from treelr_export.model.forest import Forest
from treelr_export.model.scorer import Scorer


def with_output_per_tree(forest: Forest) -> tuple[Forest, int]:
    """The forest with no two trees adding to one output, and its number of outputs."""
    return forest.with_values(forest.values, np.arange(forest.n_trees) * forest.width), forest.n_trees * forest.width


def ordered_margins(g: Graph, leaf_values: str, scorer: Scorer) -> str:
    """float64, (n_rows, n_margins), from the float32 outputs of `with_output_per_tree`."""
    forest = scorer.forest
    margin_of = (forest.first_output[:, None] + np.arange(forest.width)).ravel()
    shape = scorer.n_margins, 1 + np.bincount(margin_of).max()
    index, is_tree, start = np.zeros(shape, np.int64), np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    start[:, 0] = scorer.bias
    for margin in range(scorer.n_margins):
        outputs = np.flatnonzero(margin_of == margin)
        index[margin, 1 : 1 + len(outputs)], is_tree[margin, 1 : 1 + len(outputs)] = outputs, 1
    addends = g.Add(g.Mul(g.Gather(leaf_values, index, axis=1), is_tree), start)
    return g.cast(g.Gather(g.CumSum(addends, np.int64(2)), np.int64(-1), axis=2), np.float64)


def float32_link(g: Graph, margins: str, step: str) -> str:
    """As `model.float32_links`."""
    x, one = g.cast(margins, np.float32), np.float32(1)
    if step == "float32_sigmoid":
        return g.cast(g.Div(one, g.Add(_expf(g, g.Min(g.Neg(x), MAX_EXPONENT)), one)), np.float64)
    # Abs keeps onnxruntime from merging two casts, which would skip the rounding between them.
    weights = g.Abs(_expf(g, g.Sub(x, g.ReduceMax(x, ints(1)))))
    total = g.cast(g.ReduceSum(g.cast(weights, np.float64), ints(1)), np.float32)
    return g.cast(g.Div(weights, total), np.float64)


def _expf(g: Graph, x: str) -> str:
    steps = g.Div(g.cast(x, np.float64), np.float64(EXP_STEP))
    whole = g.Round(steps)
    rest = g.Sub(steps, whole)
    cubic = g.name_of(np.array(EXP_CUBIC[0]))
    for coefficient in EXP_CUBIC[1:]:
        cubic = g.Add(g.Mul(cubic, rest), np.float64(coefficient))
    return g.cast(g.Mul(g.Exp(g.Mul(whole, np.float64(EXP_STEP))), cubic), np.float32)
