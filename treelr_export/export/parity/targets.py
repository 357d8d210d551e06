"""What generated rows must show, and how to pack many such things into one row.

A target is a node and a value for the column that the branch to it tests: a row hits it by reaching the node with
that value. Each cut gives two, the values on either side; each split one for NaN, and one for its missing value.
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
    """In random order, so that any run of them is a fair sample."""

    node: Ints
    position: Ints
    kind: Array
    grade: Array  # of the rows that can hit it


def find_targets(forest: Forest, grid: Grid, reach: Reach, rng: np.random.Generator) -> Targets:
    splits = np.flatnonzero(~forest.is_leaf)
    split_of_cut = np.repeat(splits, forest.n_thresholds[splits])
    interval = grid.missing[forest.feature[splits]]
    has_interval = interval[:, 0] < interval[:, 1]
    wanted = [
        (THRESHOLD_SIDE, split_of_cut, grid.above_cut - 1),
        (THRESHOLD_SIDE, split_of_cut, grid.above_cut),
        (MISSING_VALUE, splits, grid.start[reach.column[splits + 1]]),
        (MISSING_VALUE, splits[has_interval], (interval[has_interval].sum(axis=1) - 1) // 2),
    ]
    found = []
    for kind, parents, positions in wanted:
        for nodes in (parents + 1, forest.right[parents]):
            possible = reach.admits(nodes, positions)
            found.append((kind, nodes[possible], positions[possible]))

    needs_own = forest.is_leaf & reach.reachable & (reach.parent >= 0)
    for _, nodes, positions in found:
        needs_own[nodes[grid.grade[positions] <= reach.grade[nodes]]] = False
    found.append((LEAF_ONLY, np.flatnonzero(needs_own), grid.by_grade[reach.home[0, needs_own]]))

    kinds = np.concatenate([np.full(len(nodes), kind, np.int8) for kind, nodes, _ in found])
    order = rng.permutation(len(kinds))
    node, position = (np.concatenate([part[field] for part in found])[order] for field in (1, 2))
    return Targets(node, position, kinds[order], np.maximum(reach.grade[node], grid.grade[position]))


def pack(
    grid: Grid, reach: Reach, node: Ints, position: Ints, n_rows: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Give each row a first target, then any more that still fit.

    Returns each target's row, or -1, and the rows' boxes: (2, n_rows, n_columns) ranks [first, stop), where a stop
    past the last rank leaves the cell free.
    """
    n_columns = len(grid.start) - 1
    start, column, first, stop = _paths(grid, reach, node, position)
    boxes = np.zeros((2, n_rows * n_columns), np.int64)
    boxes[1] = reach.span
    row_of, queue = np.full(len(node), -1), np.arange(len(node))
    for _ in range(PACKING_ROUNDS):
        tried, queue = queue[:n_rows], queue[n_rows:]
        if not len(tried):
            break
        rows, counts = rng.permutation(n_rows)[: len(tried)], start[tried + 1] - start[tried]
        tests = ranges(start[tried], counts)
        cells = np.repeat(rows * n_columns, counts) + column[tests]
        low, high = np.maximum(boxes[0][cells], first[tests]), np.minimum(boxes[1][cells], stop[tests])
        fits = np.logical_and.reduceat(low < high, offsets(counts)[:-1])
        kept = np.repeat(fits, counts)
        boxes[0][cells[kept]], boxes[1][cells[kept]] = low[kept], high[kept]
        row_of[tried[fits]] = rows[fits]
        queue = np.concatenate([queue, tried[~fits]])
    return row_of, boxes.reshape(2, n_rows, n_columns)


def _paths(grid: Grid, reach: Reach, node: Ints, position: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """What each target asks of a row: where its tests start, and each test's column and ranks [first, stop)."""
    n_columns, steps = len(grid.start) - 1, []
    owner, branch = np.arange(len(node)), node
    while len(owner):
        steps.append((owner * n_columns + reach.column[branch], branch))
        branch = reach.parent[branch]
        below_root = reach.parent[branch] >= 0
        owner, branch = owner[below_root], branch[below_root]
    keys, lowest = np.unique(np.concatenate([key for key, _ in steps]), return_index=True)
    first, stop = reach.home[:, np.concatenate([branch for _, branch in steps])[lowest]]
    own = lowest < len(node)
    first[own] = grid.ranks[grid.grade[position], position]
    stop[own] = first[own] + 1
    return offsets(np.bincount(keys // n_columns)), keys % n_columns, first, stop


@dataclass(frozen=True, eq=False)
class Block:
    """Rows as positions, with the leaves that they reach."""

    forest: Forest
    reach: Reach
    cells: Ints  # (n_rows, n_columns)
    leaves: Ints  # (n_rows, n_trees)

    def hits(self, rows: Ints, node: Ints, position: Ints) -> Bools:
        """Whether each row hits the target beside it."""
        leaf = self.leaves[rows, self.forest.tree_of_node[node]]
        under = (self.forest.first_leaf[node] <= leaf) & (leaf < self.reach.leaf_stop[node])
        hit: Bools = under & (self.cells[rows, self.reach.column[node]] == position)
        return hit

    def hits_by_chance(self, node: Ints, position: Ints) -> Bools:
        """Whether a row hits each target, among a few of the rows with its leaf or its value, whichever is rarer."""
        by_leaf, leaf_start = _index(self.leaves, self.forest.n_leaves)
        by_value, value_start = _index(self.cells, self.reach.span)
        first = leaf_start[self.forest.first_leaf[node]]
        with_leaf, with_value = leaf_start[self.reach.leaf_stop[node]] - first, np.diff(value_start)[position]
        first = np.where(with_leaf <= with_value, first, len(by_leaf) + value_start[position])
        counts, rows = np.minimum(with_leaf, with_value), np.concatenate([by_leaf, by_value])
        hit, searching = np.zeros(len(node), np.bool_), np.arange(len(node))
        for attempt in range(ROWS_TRIED):
            searching = searching[(counts[searching] > attempt) & ~hit[searching]]
            hit[searching] = self.hits(rows[first[searching] + attempt], node[searching], position[searching])
        return hit


def _index(matrix: Ints, n_values: int) -> tuple[Ints, Ints]:
    """The rows that hold each value, value after value, and where each value's rows start."""
    shift = len(matrix).bit_length()
    keys = np.sort((matrix << shift | np.arange(len(matrix))[:, None]).ravel())
    return keys & (1 << shift) - 1, offsets(np.bincount(matrix.ravel(), minlength=n_values))
