"""The cases that generated rows must cover, and how to pack many of them into one row.

A target is a node and a value for the column that the branch to it tests: a row hits it by reaching the node with
that value. Each threshold gives two targets, the values on either side. Each split gives one for NaN, and one for the
model's other missing value if it has one.
"""

from dataclasses import dataclass

import numpy as np

from treelr_export.export.parity.grid import Grid
from treelr_export.export.parity.reach import Reach
from treelr_export.model.arrays import Array, Bools, Ints, offsets, ranges
from treelr_export.model.forest import Forest

THRESHOLD_SIDE, MISSING_VALUE, LEAF_ONLY = range(3)
PACKING_ROUNDS = 40
ROWS_TRIED = 24  # for a target that a row may have hit by chance


@dataclass(frozen=True, eq=False)
class Targets:
    """In random order, so that any slice of them is a uniform sample."""

    node: Ints
    position: Ints
    kind: Array  # THRESHOLD_SIDE, MISSING_VALUE or LEAF_ONLY
    rarity: Array  # the rarest class of value that a row needs to hit it


def find_targets(forest: Forest, grid: Grid, reach: Reach, rng: np.random.Generator) -> Targets:
    splits = np.flatnonzero(~forest.is_leaf)
    split_of_threshold = np.repeat(splits, forest.n_thresholds[splits])
    interval = grid.missing[forest.feature[splits]]
    has_interval = interval[:, 0] < interval[:, 1]
    wanted = [
        (THRESHOLD_SIDE, split_of_threshold, grid.above_threshold - 1),
        (THRESHOLD_SIDE, split_of_threshold, grid.above_threshold),
        (MISSING_VALUE, splits, grid.start[reach.column[splits + 1]]),
        (MISSING_VALUE, splits[has_interval], (interval[has_interval].sum(axis=1) - 1) // 2),
    ]
    groups = []
    for kind, parents, positions in wanted:
        for nodes in (parents + 1, forest.right[parents]):
            possible = reach.admits(nodes, positions)
            groups.append((kind, nodes[possible], positions[possible]))

    # A leaf gets a separate target unless another target reaches it without rarer values.
    needs_target = forest.is_leaf & reach.reachable & (reach.parent >= 0)
    for _, nodes, positions in groups:
        needs_target[nodes[grid.rarity[positions] <= reach.rarity[nodes]]] = False
    groups.append((LEAF_ONLY, np.flatnonzero(needs_target), grid.by_rarity[reach.usable_ranks[0, needs_target]]))

    kinds = np.concatenate([np.full(len(nodes), kind, np.int8) for kind, nodes, _ in groups])
    order = rng.permutation(len(kinds))
    node = np.concatenate([nodes for _, nodes, _ in groups])[order]
    position = np.concatenate([positions for _, _, positions in groups])[order]
    return Targets(node, position, kinds[order], np.maximum(reach.rarity[node], grid.rarity[position]))


def pack(
    grid: Grid, reach: Reach, node: Ints, position: Ints, n_rows: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Assign each row one target, then any further targets whose conditions are compatible with it.

    Returns each target's row, or -1, and the rows' boxes: (2, n_rows, n_columns) ranks [first, stop) that each value
    must lie in. A stop past the last rank means that the value is unconstrained.
    """
    n_columns = len(grid.start) - 1
    start, column, first, stop = _paths(grid, reach, node, position)
    boxes = np.zeros((2, n_rows * n_columns), np.int64)
    boxes[1] = reach.span
    row_of = np.full(len(node), -1)
    queue = np.arange(len(node))
    for _ in range(PACKING_ROUNDS):
        tried, queue = queue[:n_rows], queue[n_rows:]
        if not len(tried):
            break
        rows = rng.permutation(n_rows)[: len(tried)]
        counts = start[tried + 1] - start[tried]
        tests = ranges(start[tried], counts)
        entries = np.repeat(rows * n_columns, counts) + column[tests]
        low = np.maximum(boxes[0][entries], first[tests])
        high = np.minimum(boxes[1][entries], stop[tests])
        fits = np.logical_and.reduceat(low < high, offsets(counts)[:-1])
        kept = np.repeat(fits, counts)
        boxes[0][entries[kept]] = low[kept]
        boxes[1][entries[kept]] = high[kept]
        row_of[tried[fits]] = rows[fits]
        queue = np.concatenate([queue, tried[~fits]])
    return row_of, boxes.reshape(2, n_rows, n_columns)


def _paths(grid: Grid, reach: Reach, node: Ints, position: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """The conditions on each target's path: where they start, and each one's column and ranks [first, stop)."""
    n_columns = len(grid.start) - 1
    steps = []
    owner, branch = np.arange(len(node)), node
    while len(owner):
        steps.append((owner * n_columns + reach.column[branch], branch))
        branch = reach.parent[branch]
        below_root = reach.parent[branch] >= 0
        owner, branch = owner[below_root], branch[below_root]
    keys, lowest = np.unique(np.concatenate([key for key, _ in steps]), return_index=True)
    first, stop = reach.usable_ranks[:, np.concatenate([branch for _, branch in steps])[lowest]]
    is_target_column = lowest < len(node)
    first[is_target_column] = grid.ranks[grid.rarity[position], position]
    stop[is_target_column] = first[is_target_column] + 1
    return offsets(np.bincount(keys // n_columns)), keys % n_columns, first, stop


@dataclass(frozen=True, eq=False)
class RoutedRows:
    """Rows as grid positions, with the leaves that they reach."""

    forest: Forest
    reach: Reach
    positions: Ints  # (n_rows, n_columns)
    leaves: Ints  # (n_rows, n_trees)

    def hits(self, rows: Ints, node: Ints, position: Ints) -> Bools:
        """Whether each row hits the corresponding target."""
        leaf = self.leaves[rows, self.forest.tree_of_node[node]]
        under = (self.forest.first_leaf[node] <= leaf) & (leaf < self.reach.leaf_stop[node])
        hit: Bools = under & (self.positions[rows, self.reach.column[node]] == position)
        return hit

    def hits_by_chance(self, node: Ints, position: Ints) -> Bools:
        """Whether a row hits each target, among a few of the rows with its leaf or its value, whichever are fewer."""
        by_leaf, leaf_start = _index(self.leaves, self.forest.n_leaves)
        by_value, value_start = _index(self.positions, self.reach.span)
        first = leaf_start[self.forest.first_leaf[node]]
        with_leaf = leaf_start[self.reach.leaf_stop[node]] - first
        with_value = np.diff(value_start)[position]
        first = np.where(with_leaf <= with_value, first, len(by_leaf) + value_start[position])
        counts = np.minimum(with_leaf, with_value)
        rows = np.concatenate([by_leaf, by_value])
        hit = np.zeros(len(node), np.bool_)
        searching = np.arange(len(node))
        for attempt in range(ROWS_TRIED):
            searching = searching[(counts[searching] > attempt) & ~hit[searching]]
            hit[searching] = self.hits(rows[first[searching] + attempt], node[searching], position[searching])
        return hit


def _index(matrix: Ints, n_values: int) -> tuple[Ints, Ints]:
    """An inverted index: the rows that hold each value, sorted by value, and where each value's rows start."""
    shift = len(matrix).bit_length()
    keys = np.sort((matrix << shift | np.arange(len(matrix))[:, None]).ravel())
    return keys & ((1 << shift) - 1), offsets(np.bincount(matrix.ravel(), minlength=n_values))
