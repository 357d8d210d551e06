"""Whether the tensor form beats the tree operator on a model, and from how many rows. It reads only the model.

The costs are nanoseconds on onnxruntime 1.32, fitted to 33 models on an AMD Zen 5. They are for *two* threads: the
tree operator gains from the second and the tensor form does not, and one file must serve both.
"""

import math
from dataclasses import dataclass

import numpy as np

from treelr_export.graph.bit_masks import WORD_ROWS
from treelr_export.graph.nodes import Graph
from treelr_export.graph.tensor_form import MAX_LEAVES, TensorForm
from treelr_export.model.arrays import Dtype
from treelr_export.model.forest import Forest

BLOCK_ROWS = 1024
_MOST_MASKS = 200_000  # each takes up to 256 bytes, several times over, while a block is scored
_MOST_NODES = 20_000  # of the graph; more take seconds to load


@dataclass(frozen=True, eq=False)
class TensorPlan:
    form: TensorForm
    from_rows: int


def plan_tensor_form(forest: Forest, n_columns: int, n_margins: int, dtype: Dtype) -> TensorPlan | None:
    """None unless it is ahead by one block of rows."""
    if not 1 < np.diff(forest.leaf_start).max() <= MAX_LEAVES:
        return None
    form = TensorForm(forest, dtype)
    tests, n_trees, width = form.masks.tests, forest.n_trees, forest.width
    if tests.n_tests > _MOST_MASKS or len(form.groups) > _MOST_NODES // 20:
        return None
    trial = Graph()
    form.margins(trial, "x", n_columns, np.zeros(n_margins))
    fixed = 465 * len(trial.nodes) + 9 * forest.n_leaves
    tensor = (
        1.4 * form.masks.n_levels.sum() * (1.3 if dtype == "float64" else 1)
        + 0.04 * tests.n_tests
        + 0.55 * len(tests.set_thresholds)
        + 0.038 * sum(len(group.trees) << group.n_planes for group in form.groups)
        + n_trees * (0.7 + 0.62 * min(width, 7 + 0.15 * width))
        + 2.6 * (n_columns + n_margins)
    )
    operator = 1.8 * forest.even_steps + 1.5 * min(n_trees, 100) + 0.3 * len(tests.set_thresholds)
    operator += n_trees * (4 + 0.3 * width) * (n_margins > 1)
    if len(trial.nodes) > _MOST_NODES or fixed + tensor * BLOCK_ROWS > operator * BLOCK_ROWS:
        return None
    # Rows are padded to whole words, and the estimate may be a quarter off.
    crossover = 1.25 * (fixed + tensor * WORD_ROWS) / (operator - tensor)
    return TensorPlan(form, min(math.ceil(crossover / WORD_ROWS) * WORD_ROWS, BLOCK_ROWS))
