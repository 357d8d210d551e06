"""A forest as tensor operators that never branch, for large batches on stock onnxruntime.

Rows lie along the last axis, one bool a row. A *path* is a run of tests from a root, each passed or failed.

    literals = every distinct test, and its negation
    for each group of trees whose paths fit in the cache:
        for each depth:
            on_path = Gather(on_path one level up, parents) & Gather(literals, last tests)
        sums += MatMulInteger(digits, every on_path)

A tree is a constant plus, for each split, a weight on the path to one of its children: the change in value from
the other child. Weights are fixed-point numbers of four bytes, so the integer sums are exact in any order.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from treelr_export.graph.nodes import Graph
from treelr_export.graph.tree_operator import set_results, with_missing_as_nan
from treelr_export.model.arrays import Array, Dtype, Floats, Ints, offsets
from treelr_export.model.forest import Forest
from treelr_export.model.splits import Tests, distinct_tests

GROUP_SPLITS = 600
_DIGITS = 4
_OWN_COMPARISON = 12  # a feature with this many thresholds is compared with them all without copying its column


@dataclass(frozen=True, eq=False)
class _Group:
    first_output: int
    levels: list[tuple[Ints, Ints]]  # for each depth's paths: the parent's place one level up, and the last literal
    weights: Ints  # (n_paths, width)


class TensorForm:
    def __init__(self, forest: Forest, n_margins: int, dtype: Dtype) -> None:
        self.forest, self.dtype, self.tests = forest, dtype, distinct_tests(forest, dtype)
        self._comparisons, self._row_of_test = _order_tests(self.tests)
        # The row of `literals` that is true where a row passes each node's test, and the one where it fails.
        negated = self.tests.missing_right & (np.arange(self.tests.n_tests) < self.tests.n_thresholds)
        self._passes = (self._row_of_test + negated * self.tests.n_tests)[self.tests.of_node]
        self._fails = (self._row_of_test + ~negated * self.tests.n_tests)[self.tests.of_node]

        output = forest.first_output[forest.tree_of_leaf, None] + np.arange(forest.width)
        self._constant = np.zeros(n_margins)
        firsts = forest.values[forest.leaf_start[:-1]]
        np.add.at(self._constant, output[forest.leaf_start[:-1]], firsts)
        changes, largest = forest.values - firsts[forest.tree_of_leaf], np.zeros(n_margins)
        np.maximum.at(largest, output, np.abs(changes))
        self._unit = 2.0 ** (np.frexp(largest)[1] - (8 * _DIGITS - 3))

        self._base = np.zeros((forest.n_nodes, forest.width), np.int64)  # a node's value with every weight below it off
        self._base[forest.is_leaf] = np.round(changes / self._unit[output])
        self._weighted = np.zeros(forest.n_nodes, np.int64)  # the child that carries each split's weight
        for splits in reversed(forest.levels):
            self._weighted[splits] = np.where(forest.is_leaf[splits + 1], forest.right[splits], splits + 1)
            self._base[splits] = self._base[self._other_child(splits)]
        roots = output[forest.leaf_start[:-1]]
        np.add.at(self._constant, roots, self._base[forest.tree_start[:-1]] * self._unit[roots])
        self.groups = [self._group(trees) for trees in _tree_groups(forest)]

    def _other_child(self, splits: Ints) -> Ints:
        other: Ints = splits + 1 + self.forest.right[splits] - self._weighted[splits]
        return other

    def _group(self, trees: Ints) -> _Group:
        forest, n_literals, levels, weights = self.forest, 2 * self.tests.n_tests, [], []
        splits = forest.tree_start[trees]
        path = np.zeros(len(splits), np.int64)
        while len(splits):
            weighted, other = self._weighted[splits], self._other_child(splits)
            also = ~forest.is_leaf[other]
            parents, children = np.r_[splits, splits[also]], np.r_[weighted, other[also]]
            literal = np.where(children == parents + 1, self._fails[parents], self._passes[parents])
            keys, path = np.unique(np.r_[path, path[also]] * n_literals + literal, return_inverse=True)
            levels.append((keys // n_literals, keys % n_literals))
            weights.append(np.zeros((len(keys), forest.width), np.int64))
            np.add.at(weights[-1], path[: len(splits)], self._base[weighted] - self._base[other])
            splits, path = children[~forest.is_leaf[children]], path[~forest.is_leaf[children]]
        return _Group(int(forest.first_output[trees[0]]), levels, np.concatenate(weights))

    def margins(self, g: Graph, x: str, n_columns: int, bias: Floats) -> str:
        """float32, (n_rows, n_margins)."""
        literals, width = self._literals(g, x, n_columns), self.forest.width
        n_digits = max(_DIGITS, *((int(np.abs(group.weights).max()).bit_length() + 9) // 8 for group in self.groups))
        sums: dict[int, str] = {}
        for group in self.groups:
            on_path: list[str] = []
            for parents, last in group.levels:
                passed = g.Gather(literals, last.astype(np.int32))
                on_path.append(g.And(g.Gather(on_path[-1], parents.astype(np.int32)), passed) if on_path else passed)
            paths = g.cast(g.join(on_path, axis=0), np.int8)
            part = g.MatMulInteger(_digits(group.weights, n_digits), paths, np.uint8(128))
            sums[group.first_output] = g.Add(sums[group.first_output], part) if group.first_output in sums else part
        output = (np.array(list(sums))[:, None] + np.arange(width)).ravel()
        worth = np.zeros((len(output), n_digits, len(bias)))
        worth[np.arange(len(output)), :, output] = self._unit[output, None] * 256.0 ** np.arange(n_digits)
        digits = g.cast(g.join(list(sums.values()), axis=0), np.float64)
        return g.cast(g.Gemm(digits, worth.reshape(-1, len(bias)), bias + self._constant, transA=1), np.float32)

    def _literals(self, g: Graph, x: str, n_columns: int) -> str:
        """bool, (2 * n_tests, n_rows). Comparisons are false for NaN, which fails `x > t` and passes `not x <= t`."""
        tests, parts = self.tests, []
        if self._comparisons:
            used = np.unique(tests.feature[: tests.n_thresholds])
            features = [self.forest.features[feature] for feature in used]
            columns = g.Transpose(with_missing_as_nan(g, x, n_columns, features, self.dtype))
        for own in self._comparisons:
            rows = np.searchsorted(used, tests.feature[own]).astype(np.int32)
            compare = g.LessOrEqual if tests.missing_right[own[0]] else g.Greater
            parts.append(
                compare(g.Gather(columns, rows[:1] if rows[0] == rows[-1] else rows), tests.threshold[own, None])
            )
        if tests.set_cuts:
            parts.append(g.Transpose(set_results(g, x, n_columns, self.forest, tests, self.dtype)))
        results = g.join(parts, axis=0)
        return g.join([results, g.Not(results)], axis=0)


def _order_tests(tests: Tests) -> tuple[list[Ints], Ints]:
    """The threshold tests that each comparison node runs; and each test's row once they and the sets are stacked."""
    keys = (tests.feature * 2 + tests.missing_right)[: tests.n_thresholds]
    order = np.argsort(keys, kind="stable")
    kinds, counts = np.unique(keys, return_counts=True)
    runs = np.split(order, offsets(counts)[1:-1])
    comparisons = [run for run in runs if len(run) >= _OWN_COMPARISON]
    for direction in (0, 1):
        few = [
            run for run, kind in zip(runs, kinds, strict=False) if len(run) < _OWN_COMPARISON and kind % 2 == direction
        ]
        comparisons += [reduce(np.append, few)] if few else []
    return comparisons, np.argsort(np.concatenate([*comparisons, np.arange(tests.n_thresholds, tests.n_tests)]))


def _tree_groups(forest: Forest) -> list[Ints]:
    """Trees with splits, in groups that add to the same margins. Trees of like depth keep each level wide."""
    n_splits = np.diff(forest.leaf_start) - 1
    order = np.lexsort((np.maximum.reduceat(forest.depth, forest.tree_start[:-1]), forest.first_output))
    order = order[n_splits[order] > 0]
    starts = np.diff(np.cumsum(n_splits[order]) // GROUP_SPLITS) | np.diff(forest.first_output[order])
    return np.split(order, np.flatnonzero(starts) + 1)


def _digits(weights: Ints, n_digits: int) -> Array:
    """uint8, (width * n_digits, n_paths): each weight in base 256, with digits from -128 to 127, plus 128."""
    shifted = weights + 128 * sum(256**digit for digit in range(n_digits))
    return (shifted.T[:, None] >> 8 * np.arange(n_digits)[:, None]).astype(np.uint8).reshape(-1, len(weights))
