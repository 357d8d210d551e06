"""Which values can arrive at each node of a forest, as positions in a grid.

A node other than a root stands for the branch that leads to it. The branch tests one column, and lets through a set
of that column's positions: its own side of the split, less what the branches above it on that column have turned away.
A set is stored as the sorted keys `node * span + position` at which it opens and closes.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from treelr_export.export.parity.grid import GRADES, Grid
from treelr_export.model.arrays import Array, Bools, Ints, ranges
from treelr_export.model.forest import Forest

# A position is in a set where these add up to more than IN_PARENT.
ON_SIDE, MISSING, IN_PARENT = 1, 2, 8


@dataclass(frozen=True, eq=False)
class Reach:
    parent: Ints  # (n_nodes,); -1 at a root
    column: Ints  # (n_nodes,); what the branch to each node tests; -1 at a root
    keys: Ints
    span: int
    reachable: Bools  # (n_nodes,)
    home: Ints  # (2, n_nodes); ranks [first, stop) of one grade that lie in the node's set, the lowest grade it has
    grade: Array  # (n_nodes,); the highest grade of home on the path to the node
    leaf_stop: Ints  # (n_nodes,); the leaves under a node run from `forest.first_leaf` to here

    def admits(self, nodes: Ints, positions: Ints) -> Bools:
        inside: Bools = np.searchsorted(self.keys, nodes * self.span + positions, "right") % 2 == 1
        return inside & self.reachable[nodes]


def find_reach(forest: Forest, grid: Grid, rng: np.random.Generator) -> Reach:
    splits = np.flatnonzero(~forest.is_leaf)
    parent, column = np.full((2, forest.n_nodes), -1)
    parent[splits + 1] = parent[forest.right[splits]] = splits
    tested = np.array([feature.column for feature in forest.features], np.int64)[forest.feature[splits]]
    column[splits + 1] = column[forest.right[splits]] = tested
    span = len(grid.values) + 1
    keys = _sets(forest, grid, parent, column, span)

    home, grade = np.zeros((2, forest.n_nodes), np.int64), np.zeros(forest.n_nodes, np.int8)
    intervals = keys.reshape(-1, 2)[rng.permutation(len(keys) // 2)].T
    owner = intervals[0] // span
    for candidate in reversed(GRADES):
        ranks = grid.ranks[candidate, intervals % span]
        found = ranks[0] < ranks[1]
        home[:, owner[found]], grade[owner[found]] = ranks[:, found], candidate

    reachable, leaf_stop = (home[0] < home[1]) | (parent < 0), np.zeros(forest.n_nodes, np.int64)
    leaf_stop[forest.tree_start[:-1]] = forest.leaf_start[1:]
    for level in forest.levels:
        right = forest.right[level]
        leaf_stop[level + 1], leaf_stop[right] = forest.first_leaf[right], leaf_stop[level]
        for child in (level + 1, right):
            reachable[child] &= reachable[level]
            grade[child] = np.maximum(grade[child], grade[level])
    return Reach(parent, column, keys, span, reachable, home, grade, leaf_stop)


def _sets(forest: Forest, grid: Grid, parent: Ints, column: Ints, span: int) -> Ints:
    """The keys of every branch, found a generation at a time: first the branches with none above on their column."""
    previous = _previous(parent, column)
    generation = np.where(parent < 0, -1, 0)
    for level in forest.levels:
        children = np.concatenate([level + 1, forest.right[level]])
        generation[children] = np.where(previous[children] < 0, 0, generation[previous[children]] + 1)
    found: list[Ints] = [np.zeros(0, np.int64)]
    order = np.argsort(generation, kind="stable")
    for begin, end in pairwise(np.cumsum(np.bincount(generation + 1))):
        nodes = order[begin:end]
        if len(found) == 1:
            owners = np.repeat(nodes, 2)
            inherited = grid.start[(column[nodes, None] + np.arange(2)).ravel()]
        else:
            first, stop = np.searchsorted(found[-1], (previous[nodes] + np.arange(2)[:, None]) * span)
            owners, inherited = np.repeat(nodes, stop - first), found[-1][ranges(first, stop - first)] % span
        found.append(_narrow(forest, grid, nodes, parent[nodes], column[nodes], owners * span + inherited, span))
    return np.sort(np.concatenate(found))


def _previous(parent: Ints, column: Ints) -> Ints:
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


def _narrow(forest: Forest, grid: Grid, nodes: Ints, splits: Ints, columns: Ints, inherited: Ints, span: int) -> Ints:
    """Cut each inherited set down to its side of the split, by a sweep over the positions where either changes."""
    is_left, n_thresholds, base = nodes == splits + 1, forest.n_thresholds[splits], nodes * span
    thresholds = ranges(forest.threshold_start[splits], n_thresholds)
    opens = (thresholds - np.repeat(forest.threshold_start[splits], n_thresholds)) % 2 == np.repeat(
        is_left, n_thresholds
    )
    missing = np.where(forest.missing_right[splits] != is_left, MISSING, -MISSING)
    interval, nan = grid.missing[forest.feature[splits]], grid.start[columns]
    changes = [
        (inherited, np.tile([IN_PARENT, -IN_PARENT], len(inherited) // 2)),
        (base + nan, is_left * ON_SIDE + missing),
        (base + nan + 1, -missing),
        (base + interval[:, 0], missing),
        (base + interval[:, 1], -missing),
        (np.repeat(base, n_thresholds) + grid.above_cut[thresholds], np.where(opens, ON_SIDE, -ON_SIDE)),
        (base + grid.start[columns + 1], (is_left != n_thresholds % 2) * -ON_SIDE),
    ]
    keys = np.concatenate([where for where, _ in changes])
    order = np.argsort(keys, kind="stable")
    keys, level = keys[order], np.concatenate([by.astype(np.int8) for _, by in changes])[order].cumsum(dtype=np.int8)
    settled = np.append(keys[1:] != keys[:-1], True)
    narrowed: Ints = keys[settled][np.diff(level[settled] > IN_PARENT, prepend=False)]
    return narrowed
