"""Symmetric trees, such as CatBoost's, in which each level has one test. Its mask is a bit plane of the leaf's number.

They need no format of their own. `symmetric_pieces` writes any tree that repeats a few tests as the steps of a full
symmetric tree, which undoes pruning. `mark_symmetric` finds such steps when a model is opened.
"""

from typing import NamedTuple

import numpy as np

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import Builder
from treelr_export.kernel.stage import Tables
from treelr_export.model.arrays import Ints, offsets, ranges
from treelr_export.model.forest import Forest

MARK = 2**32 - 1  # in an opened model, the first step of a group of symmetric pieces; no stored step has this value
_MIN_LEVELS, _MAX_LEVELS = 3, 8
_MAX_GROWTH = 4  # of a tree's leaves. Each costs far more to route than to look up


class Pieces(NamedTuple):
    trees: Ints  # (n_pieces,)
    counts: Ints  # (n_pieces,): the steps in each
    steps: Ints  # (counts.sum(),)
    leaves: Ints  # (counts.sum(),): the forest's leaf whose weights each step has, or -1


def symmetric_pieces(forest: Forest, mask_of_node: Ints) -> Pieces:
    splits = np.flatnonzero(~forest.is_leaf)
    tests, test_of_split = np.unique(
        forest.tree_of_node[splits] * fmt.MAX_MASKS + mask_of_node[splits], return_inverse=True
    )
    n_tests, n_leaves = np.bincount(tests // fmt.MAX_MASKS, minlength=forest.n_trees), np.diff(forest.leaf_start)
    is_small = (n_tests <= _MAX_LEVELS) & (1 << np.minimum(n_tests, _MAX_LEVELS) <= _MAX_GROWTH * n_leaves)
    trees = np.flatnonzero(is_small & (n_tests < n_leaves - 1))
    first_test = offsets(n_tests)
    bit = np.zeros(forest.n_nodes, np.int64)
    bit[splits] = test_of_split - first_test[forest.tree_of_node[splits]]

    counts = 1 << np.maximum(n_tests[trees], _MIN_LEVELS)
    tree, number = np.repeat(trees, counts), ranges(np.zeros_like(counts), counts)
    node = forest.tree_start[tree]
    while (walking := ~forest.is_leaf[node]).any():
        node = np.where(walking, np.where(number >> bit[node] & 1, forest.right[node], node + 1), node)
    level = np.frexp(number & -number)[1] - 1  # of its lowest bit
    has_test = (level >= 0) & (level < n_tests[tree])
    mask = np.where(has_test, tests[first_test[tree] + level * has_test] % fmt.MAX_MASKS, fmt.ZEROS)
    mask[number == 0] = fmt.ONES
    return Pieces(trees, counts, mask << 8 | number & number - 1, forest.first_leaf[node])


def mark_symmetric(b: Builder, tables: Tables) -> None:
    """In an opened model's tables, mark each group whose pieces are all full symmetric trees."""
    first = b.variable(tables.section("steps"))
    with b.loop(0, tables["n_groups"]) as index:
        group = tables.record("groups", index)
        n_steps = group["n_steps"]
        differences = b.variable(n_steps ^ group["size"])
        with b.loop(0, group["n_pieces"] * n_steps) as at:
            number = at % n_steps
            lowest = number & 0 - number
            expected = first.value.get("u4", at - number + lowest) & ~255 | number ^ lowest
            differences.value |= first.value.get("u4", at) ^ expected
            differences.value |= b.select(number.equals(0), expected ^ fmt.ONES << 8, 0)
        with b.when(differences.value.equals(0)):
            first.value.put("u4", 0, MARK)
        first.value += group["n_pieces"] * n_steps * fmt.STEP.itemsize
