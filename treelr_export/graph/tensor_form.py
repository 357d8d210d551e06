"""A forest as tensor operators that never branch, for large batches on stock onnxruntime. A row is one bit.

    masks = the rows that pass each distinct test
    for each group of trees:
        for each depth: right = reached & masks[tests]; left = reached - right
        add up the leaves' masks into the bit planes of each row's leaf number
        transpose the planes into numbers, and gather the leaves' values

Masks that share no row are added and subtracted, since onnxruntime vectorises that and not its bitwise operators.
"""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from treelr_export.graph.bit_masks import WORD_ROWS, Masks, numbers_of
from treelr_export.graph.nodes import Graph, ints
from treelr_export.model.arrays import Dtype, Floats, Ints, ranges
from treelr_export.model.forest import Forest
from treelr_export.model.splits import distinct_tests

BLOCK_ROWS = 1024
MAX_LEAVES = 256
_MAX_MASKS = 200_000  # each takes up to 256 bytes, several times over, while a block is scored
_MAX_NODES = 20_000  # of the graph; more take seconds to load
_PART_BITS = 3
GROUP_BYTES = 2**22  # of a group's widest tensors, for a block of rows
ROW_GATHER_FROM = 7  # outputs; from here one Gather of whole rows beats a GatherElements for each


@dataclass(frozen=True, eq=False)
class _TreeGroup:
    """Trees that are scored together. They add to the same margins, and their leaf numbers have `n_planes` bits."""

    trees: Ints
    n_planes: int
    first_output: int


class TensorForm:
    def __init__(self, forest: Forest, dtype: Dtype) -> None:
        self.forest = forest
        self.masks = Masks.of(forest, distinct_tests(forest, dtype), dtype)
        self.n_leaves = np.diff(forest.leaf_start)
        n_planes = np.frexp(self.n_leaves - 1)[1]
        depth = np.maximum.reduceat(forest.depth, forest.tree_start[:-1])
        order = np.lexsort((self.n_leaves, depth, n_planes, forest.first_output))
        order = order[n_planes[order] > 0]
        self.groups = []
        run_starts = np.flatnonzero(np.diff(n_planes[order]) | np.diff(forest.first_output[order])) + 1
        for run in np.split(order, run_starts):
            planes, first = int(n_planes[run[0]]), int(forest.first_output[run[0]])
            gathered_bytes = 4096 * forest.width if forest.width >= ROW_GATHER_FROM else 0
            tree_bytes = max(256 << planes, 8192, gathered_bytes)
            parts = np.array_split(run, min(len(run), -(-len(run) * tree_bytes // GROUP_BYTES)))
            self.groups += [_TreeGroup(trees, planes, first) for trees in parts]

    def margins(self, g: Graph, x: str, n_columns: int, bias: Floats) -> str:
        """float32, (n_rows, n_margins), for a whole number of words of rows."""
        forest, masks = self.forest, self.masks.add_to(g, x, n_columns)
        sums: dict[int, str] = {}  # by first output
        for group in self.groups:
            planes = _planes(g, self._leaf_masks(g, masks, group), group.n_planes)
            part = self._sum(g, numbers_of(g, planes, len(group.trees), 4 if group.n_planes <= 4 else 8), group)
            sums[group.first_output] = g.Add(sums[group.first_output], part) if group.first_output in sums else part
        total = (
            g.join(list(sums.values()))
            if forest.width >= ROW_GATHER_FROM
            else g.Transpose(g.join(list(sums.values()), axis=0))
        )

        outputs, constant = np.arange(forest.width), bias.copy()
        single_leaf = np.flatnonzero(self.n_leaves == 1)
        np.add.at(
            constant, forest.first_output[single_leaf, None] + outputs, forest.values[forest.leaf_start[single_leaf]]
        )
        targets = (np.array(list(sums))[:, None] + outputs).ravel()
        if not np.array_equal(targets, np.arange(len(bias))):
            total = g.MatMul(total, (targets[:, None] == np.arange(len(bias))).astype(np.float32))
        return g.Add(total, constant.astype(np.float32)) if constant.any() else total

    def _leaves(self, group: _TreeGroup) -> tuple[Ints, Ints, Ints]:
        """The group's leaves in the forest, each one's tree in the group, and its number in that tree."""
        counts = self.n_leaves[group.trees]
        tree = np.repeat(np.arange(len(counts)), counts)
        return ranges(self.forest.leaf_start[group.trees], counts), tree, ranges(0 * counts, counts)

    def _leaf_masks(self, g: Graph, masks: str, group: _TreeGroup) -> list[str]:
        """int64, (n_leaves, 1, n_trees, n_words): the rows that reach each leaf, in equal parts up to the last leaf."""
        forest = self.forest
        levels = []  # the masks of the nodes at each depth, which become the rows of one table
        n_rows = 0  # of that table
        reached = ""  # the masks of `splits`; none for the roots, which every row reaches
        row_of_leaf = np.zeros(forest.n_leaves, np.int32)
        splits = forest.tree_start[group.trees]
        while len(splits):
            right = g.Gather(masks, self.masks.tests.of_node[splits].astype(np.int32))
            right = g.BitwiseAnd(reached, right) if reached else right
            levels.append(g.join([g.Sub(reached or np.int64(-1), right), right], axis=0))
            children = np.concatenate([splits + 1, forest.right[splits]])
            is_leaf = forest.is_leaf[children]
            row_of_leaf[forest.first_leaf[children[is_leaf]]] = n_rows + np.flatnonzero(is_leaf)
            splits, n_rows = children[~is_leaf], n_rows + len(children)
            if len(splits):
                reached = (
                    g.Gather(levels[-1], np.flatnonzero(~is_leaf).astype(np.int32)) if is_leaf.any() else levels[-1]
                )
        leaves, tree, number = self._leaves(group)
        rows = np.full((2**group.n_planes, 1, len(group.trees)), n_rows, np.int32)
        rows[number, 0, tree] = row_of_leaf[leaves]
        empty_mask = g.Mul(g.Gather(masks, ints(0)), np.int64(0))
        table = g.join([*levels, empty_mask], axis=0)
        size = max(len(rows) >> _PART_BITS, 1)
        return [g.Gather(table, rows[start : start + size]) for start in range(0, number.max() + 1, size)]

    def _sum(self, g: Graph, numbers: str, group: _TreeGroup) -> str:
        """float32 (width, n_rows), or (n_rows, width) from ROW_GATHER_FROM outputs up."""
        leaves, tree, number = self._leaves(group)
        size = 2**group.n_planes
        values = np.zeros((len(group.trees), size, self.forest.width), np.float32)
        values[tree, number] = self.forest.values[leaves]
        if self.forest.width >= ROW_GATHER_FROM:
            rows = g.Add(numbers, size * np.arange(len(values), dtype=np.int32)[:, None])
            return g.ReduceSum(g.Gather(values.reshape(-1, self.forest.width), rows), ints(0), keepdims=0)
        return g.join(
            [g.ReduceSum(g.GatherElements(table, numbers, axis=1), ints(0)) for table in values.transpose(2, 0, 1)],
            axis=0,
        )


def _planes(g: Graph, parts: list[str], n_planes: int) -> str:
    """uint64, (1, 4 or 8, n_trees, n_words). Each step folds the upper half of the leaves onto the lower.

    The upper half's sum is the next plane. Halves are whole parts at first, which saves copying them.
    """
    low_bits = max(n_planes - _PART_BITS, 0)
    upper_planes: list[str] = []
    for bit in reversed(range(n_planes - low_bits)):
        lower, upper = parts[: 2**bit], parts[2**bit :]
        upper_planes.insert(0, reduce(g.Add, upper))
        parts = (
            [g.Add(*pair) for pair in zip(lower, upper, strict=False)] + lower[len(upper) :] if bit or low_bits else []
        )
    planes = g.join(upper_planes)
    for bit in reversed(range(low_bits)):
        halves = g.split(parts[0], [2**bit] * 2, axis=0)
        planes = g.join([halves[1], g.Add(*g.split(planes, [2**bit] * 2, axis=0))])
        parts = [g.Add(*halves)] if bit else []
    return g.cast(g.Pad(planes, ints(0, 0, 0, 0, 0, -n_planes % 4, 0, 0)) if n_planes % 4 else planes, np.uint64)


@dataclass(frozen=True, eq=False)
class TensorPlan:
    form: TensorForm
    from_rows: int  # the smallest batch that it scores


def plan_tensor_form(forest: Forest, n_columns: int, n_margins: int, dtype: Dtype) -> TensorPlan | None:
    """The batch size from which the tensor form beats the tree operator, or None if it does not by BLOCK_ROWS.

    The costs are nanoseconds on onnxruntime 1.32, fitted to 33 models on an AMD Zen 5. They are for *two* threads: the
    tree operator gains from the second and the tensor form does not, and one file must serve both.
    """
    if not 1 < np.diff(forest.leaf_start).max() <= MAX_LEAVES:
        return None
    form = TensorForm(forest, dtype)
    tests, n_trees, width = form.masks.tests, forest.n_trees, forest.width
    if tests.n_tests > _MAX_MASKS or len(form.groups) > _MAX_NODES // 20:
        return None
    tensor_row_ns = (
        1.4 * form.masks.n_levels.sum() * (1.3 if dtype == "float64" else 1)
        + 0.04 * tests.n_tests
        + 0.55 * len(tests.set_thresholds)
        + 0.038 * sum(len(group.trees) << group.n_planes for group in form.groups)
        + n_trees * (0.7 + 0.62 * min(width, 7 + 0.15 * width))
        + 2.6 * (n_columns + n_margins)
    )
    tree_row_ns = 1.8 * forest.even_steps + 1.5 * min(n_trees, 100) + 0.3 * len(tests.set_thresholds)
    if n_margins > 1:
        tree_row_ns += n_trees * (4 + 0.3 * width)
    if tensor_row_ns >= tree_row_ns:
        return None
    trial = Graph()  # built only to count its nodes
    form.margins(trial, "x", n_columns, np.zeros(n_margins))
    call_ns = 465 * len(trial.nodes) + 9 * forest.n_leaves
    if len(trial.nodes) > _MAX_NODES or call_ns + tensor_row_ns * BLOCK_ROWS > tree_row_ns * BLOCK_ROWS:
        return None
    # Rows are padded to whole words, and the estimate may be a quarter off.
    crossover = 1.25 * (call_ns + tensor_row_ns * WORD_ROWS) / (tree_row_ns - tensor_row_ns)
    return TensorPlan(form, min(math.ceil(crossover / WORD_ROWS) * WORD_ROWS, BLOCK_ROWS))
