"""Which values can arrive at each node of a forest, as positions in a grid.

A node other than a root stands for the branch that leads to it. The branch tests one column and admits a set of that
column's positions: its side of the split, intersected with the sets of the branches above it that test the same column.
A set is a union of intervals, stored as the sorted keys `node * span + position` at which they start and stop.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from treelr_export.export.parity.grid import RARITIES, Grid
from treelr_export.model.arrays import Array, Bools, Ints, ranges
from treelr_export.model.forest import Forest

# Weights for the sweep in `_intersect`: a position is in the set where they add up to more than IN_PARENT.
ON_SIDE, MISSING, IN_PARENT = 1, 2, 8


@dataclass(frozen=True, eq=False)
class Reach:
    parent: Ints  # (n_nodes,); -1 at a root
    column: Ints  # (n_nodes,); the column that the branch to each node tests; -1 at a root
    keys: Ints  # the sets of all branches
    span: int  # one more than the number of positions
    reachable: Bools  # (n_nodes,)
    usable_ranks: Ints  # (2, n_nodes); ranks [first, stop) of one interval of the least rare values in the node's set
    rarity: Array  # (n_nodes,); the rarest class of value (ordinary, NaN, infinite) needed to reach the node
    leaf_stop: Ints  # (n_nodes,); the leaves under a node run from `forest.first_leaf` to here

    def admits(self, nodes: Ints, positions: Ints) -> Bools:
        """Whether a row can reach each node with the value at the corresponding position."""
        inside: Bools = np.searchsorted(self.keys, nodes * self.span + positions, "right") % 2 == 1
        return inside & self.reachable[nodes]


def find_reach(forest: Forest, grid: Grid, rng: np.random.Generator) -> Reach:
    splits = np.flatnonzero(~forest.is_leaf)
    parent, column = np.full((2, forest.n_nodes), -1)
    parent[splits + 1] = parent[forest.right[splits]] = splits
    tested = np.array([feature.column for feature in forest.features], np.int64)[forest.feature[splits]]
    column[splits + 1] = column[forest.right[splits]] = tested
    span = len(grid.values) + 1
    keys = _branch_keys(forest, grid, parent, column, span)

    usable_ranks = np.zeros((2, forest.n_nodes), np.int64)
    rarity = np.zeros(forest.n_nodes, np.int8)
    intervals = keys.reshape(-1, 2)[rng.permutation(len(keys) // 2)].T
    owner = intervals[0] // span
    for candidate in reversed(RARITIES):  # less rare values overwrite rarer ones
        ranks = grid.ranks[candidate, intervals % span]
        nonempty = ranks[0] < ranks[1]
        usable_ranks[:, owner[nonempty]] = ranks[:, nonempty]
        rarity[owner[nonempty]] = candidate

    reachable = (usable_ranks[0] < usable_ranks[1]) | (parent < 0)
    leaf_stop = np.zeros(forest.n_nodes, np.int64)
    leaf_stop[forest.tree_start[:-1]] = forest.leaf_start[1:]
    for level in forest.levels:
        right = forest.right[level]
        leaf_stop[level + 1] = forest.first_leaf[right]
        leaf_stop[right] = leaf_stop[level]
        for child in (level + 1, right):
            reachable[child] &= reachable[level]
            rarity[child] = np.maximum(rarity[child], rarity[level])
    return Reach(parent, column, keys, span, reachable, usable_ranks, rarity, leaf_stop)


def _branch_keys(forest: Forest, grid: Grid, parent: Ints, column: Ints, span: int) -> Ints:
    """The keys of every branch. Generation g holds the branches that have g ancestors testing the same column."""
    previous = _previous_on_column(parent, column)
    generation = np.where(parent < 0, -1, 0)
    for level in forest.levels:
        children = np.concatenate([level + 1, forest.right[level]])
        generation[children] = np.where(previous[children] < 0, 0, generation[previous[children]] + 1)
    keys: list[Ints] = [np.zeros(0, np.int64)]
    order = np.argsort(generation, kind="stable")
    for begin, end in pairwise(np.cumsum(np.bincount(generation + 1))):
        nodes = order[begin:end]
        if len(keys) == 1:
            owners = np.repeat(nodes, 2)
            inherited = grid.start[(column[nodes, None] + np.arange(2)).ravel()]
        else:
            first, stop = np.searchsorted(keys[-1], (previous[nodes] + np.arange(2)[:, None]) * span)
            owners = np.repeat(nodes, stop - first)
            inherited = keys[-1][ranges(first, stop - first)] % span
        keys.append(_intersect(forest, grid, nodes, parent[nodes], column[nodes], owners * span + inherited, span))
    return np.sort(np.concatenate(keys))


def _previous_on_column(parent: Ints, column: Ints) -> Ints:
    """(n_nodes,): the nearest branch above each that tests the same column, or -1."""
    previous = np.full(len(parent), -1)
    nodes = np.flatnonzero(parent >= 0)
    above = parent[nodes]
    while len(nodes):
        same = column[above] == column[nodes]
        previous[nodes[same]] = above[same]
        climbing = ~same & (parent[above] >= 0)
        nodes, above = nodes[climbing], parent[above[climbing]]
    return previous


def _intersect(
    forest: Forest, grid: Grid, nodes: Ints, splits: Ints, columns: Ints, inherited: Ints, span: int
) -> Ints:
    """Intersect each inherited set with its side of the split, by sweeping over the positions where either changes."""
    is_left = nodes == splits + 1
    n_thresholds = forest.n_thresholds[splits]
    base = nodes * span
    thresholds = ranges(forest.threshold_start[splits], n_thresholds)
    index_in_split = thresholds - np.repeat(forest.threshold_start[splits], n_thresholds)
    opens = index_in_split % 2 == np.repeat(is_left, n_thresholds)
    missing = np.where(forest.missing_right[splits] != is_left, MISSING, -MISSING)
    interval = grid.missing[forest.feature[splits]]
    nan = grid.start[columns]
    changes = [
        (inherited, np.tile([IN_PARENT, -IN_PARENT], len(inherited) // 2)),
        (base + nan, np.where(is_left, ON_SIDE, 0) + missing),
        (base + nan + 1, -missing),
        (base + interval[:, 0], missing),
        (base + interval[:, 1], -missing),
        (np.repeat(base, n_thresholds) + grid.above_threshold[thresholds], np.where(opens, ON_SIDE, -ON_SIDE)),
        (base + grid.start[columns + 1], np.where(is_left != n_thresholds % 2, -ON_SIDE, 0)),
    ]
    keys = np.concatenate([key for key, _ in changes])
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    total = np.concatenate([change.astype(np.int8) for _, change in changes])[order].cumsum(dtype=np.int8)
    last_of_key = np.append(keys[1:] != keys[:-1], True)
    intersection: Ints = keys[last_of_key][np.diff(total[last_of_key] > IN_PARENT, prepend=False)]
    return intersection
