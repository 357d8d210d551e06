"""A forest as tensor operators that never branch, for large batches on stock onnxruntime. A row is one bit.

    masks = the rows that pass each distinct test
    for each group of trees:
        for each depth: right = reached & masks[tests]; left = reached - right
        add up the leaves' masks into the bit planes of each row's leaf number
        transpose the planes into numbers, and gather the leaves' values

Masks that share no row are added and subtracted, since onnxruntime vectorises that and not its bitwise operators.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from treelr_export.graph.bit_masks import Masks, numbers_of
from treelr_export.graph.nodes import Graph, ints
from treelr_export.model.arrays import Dtype, Floats, Ints, ranges
from treelr_export.model.forest import Forest
from treelr_export.model.splits import distinct_tests

MAX_LEAVES = 256
_PART_BITS = 3
GROUP_BYTES = 2**22  # of a group's widest tensors, for a block of rows
ROW_GATHER_FROM = 7  # outputs; from here one Gather of whole rows beats a GatherElements for each


@dataclass(frozen=True, eq=False)
class Group:
    trees: Ints
    n_planes: int
    first_output: int


class TensorForm:
    def __init__(self, forest: Forest, dtype: Dtype) -> None:
        self.forest, self.masks = forest, Masks.of(forest, distinct_tests(forest, dtype), dtype)
        self.n_leaves = np.diff(forest.leaf_start)
        n_planes, depth = np.frexp(self.n_leaves - 1)[1], np.maximum.reduceat(forest.depth, forest.tree_start[:-1])
        order = np.lexsort((self.n_leaves, depth, n_planes, forest.first_output))
        order = order[n_planes[order] > 0]
        self.groups = []
        for alike in np.split(
            order, np.flatnonzero(np.diff(n_planes[order]) | np.diff(forest.first_output[order])) + 1
        ):
            planes, first = int(n_planes[alike[0]]), int(forest.first_output[alike[0]])
            tree_bytes = max(256 << planes, 8192, 4096 * forest.width * (forest.width >= ROW_GATHER_FROM))
            parts = np.array_split(alike, min(len(alike), -(-len(alike) * tree_bytes // GROUP_BYTES)))
            self.groups += [Group(trees, planes, first) for trees in parts]

    def margins(self, g: Graph, x: str, n_columns: int, bias: Floats) -> str:
        """float32, (n_rows, n_margins), for a whole number of words of rows."""
        forest, masks, sums = self.forest, self.masks.add_to(g, x, n_columns), dict[int, str]()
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
        lone = np.flatnonzero(self.n_leaves == 1)
        np.add.at(constant, forest.first_output[lone, None] + outputs, forest.values[forest.leaf_start[lone]])
        places = (np.array(list(sums))[:, None] + outputs).ravel()
        if not np.array_equal(places, np.arange(len(bias))):
            total = g.MatMul(total, (places[:, None] == np.arange(len(bias))).astype(np.float32))
        return g.Add(total, constant.astype(np.float32)) if constant.any() else total

    def _leaves(self, group: Group) -> tuple[Ints, Ints, Ints]:
        """The group's leaves in the forest, each one's tree in the group, and its number in that tree."""
        counts = self.n_leaves[group.trees]
        tree = np.repeat(np.arange(len(counts)), counts)
        return ranges(self.forest.leaf_start[group.trees], counts), tree, ranges(0 * counts, counts)

    def _leaf_masks(self, g: Graph, masks: str, group: Group) -> list[str]:
        """int64, (n_leaves, 1, n_trees, n_words): the rows that reach each leaf, in equal parts up to the last leaf."""
        forest, levels, n_rows, reached = self.forest, [], 0, ""
        row_of_leaf, splits = np.zeros(forest.n_leaves, np.int32), forest.tree_start[group.trees]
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
        nobody = g.Mul(g.Gather(masks, ints(0)), np.int64(0))
        table, size = g.join([*levels, nobody], axis=0), max(len(rows) >> _PART_BITS, 1)
        return [g.Gather(table, rows[start : start + size]) for start in range(0, number.max() + 1, size)]

    def _sum(self, g: Graph, numbers: str, group: Group) -> str:
        """float32 (width, n_rows), or (n_rows, width) from ROW_GATHER_FROM outputs up."""
        (leaves, tree, number), size = self._leaves(group), 2**group.n_planes
        values = np.zeros((len(group.trees), size, self.forest.width), np.float32)
        values[tree, number] = self.forest.values[leaves]
        if self.forest.width >= ROW_GATHER_FROM:
            rows = g.Add(numbers, size * np.arange(len(values), dtype=np.int32)[:, None])
            return g.ReduceSum(g.Gather(values.reshape(-1, self.forest.width), rows), ints(0), keepdims=0)
        return g.join(
            [g.ReduceSum(g.GatherElements(own, numbers, axis=1), ints(0)) for own in values.transpose(2, 0, 1)], axis=0
        )


def _planes(g: Graph, parts: list[str], n_planes: int) -> str:
    """uint64, (1, 4 or 8, n_trees, n_words). Each step folds the upper half of the leaves onto the lower.

    The upper half's sum is the next plane. Halves are whole parts at first, which saves copying them.
    """
    low_bits, found = max(n_planes - _PART_BITS, 0), list[str]()
    for bit in reversed(range(n_planes - low_bits)):
        lower, upper = parts[: 2**bit], parts[2**bit :]
        found.insert(0, reduce(g.Add, upper))
        parts = (
            [g.Add(*pair) for pair in zip(lower, upper, strict=False)] + lower[len(upper) :] if bit or low_bits else []
        )
    planes = g.join(found)
    for bit in reversed(range(low_bits)):
        halves = g.split(parts[0], [2**bit] * 2, axis=0)
        planes = g.join([halves[1], g.Add(*g.split(planes, [2**bit] * 2, axis=0))])
        parts = [g.Add(*halves)] if bit else []
    return g.cast(g.Pad(planes, ints(0, 0, 0, 0, 0, -n_planes % 4, 0, 0)) if n_planes % 4 else planes, np.uint64)
