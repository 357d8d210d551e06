"""The distinct tests of a forest. Trees repeat their splits, so an engine that works on many rows runs each once."""

from dataclasses import dataclass

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Bools, Dtype, Ints, round_down
from treelr_export.model.forest import Forest

_MAX_SET_BITS = 2**29


@dataclass(frozen=True, eq=False)
class Tests:
    """Threshold tests in order of feature and threshold, then set tests in order of feature.

    A row passes a test where it goes right. Thresholds have the input's type.
    """

    of_node: Ints  # (n_nodes,); -1 at a leaf
    feature: Ints  # (n_tests,)
    missing_right: Bools  # (n_tests,)
    threshold: Array  # (n_threshold_tests,)
    set_thresholds: tuple[Array, ...]  # for each set test

    @property
    def n_tests(self) -> int:
        return len(self.feature)

    @property
    def n_threshold_tests(self) -> int:
        return len(self.threshold)

    def bands_of(self, feature: int, size: int) -> list[Ints]:
        """A feature's threshold tests in order, in runs of at most `size`."""
        first, stop = np.searchsorted(self.feature[: self.n_threshold_tests], [feature, feature + 1]).tolist()
        return [np.arange(start, min(start + size, stop)) for start in range(first, stop, size)]

    def sets_of(self, feature: int) -> Ints:
        ends = np.searchsorted(self.feature[self.n_threshold_tests :], [feature, feature + 1])
        return np.arange(*ends) + self.n_threshold_tests

    def set_table(self, feature: int) -> tuple[Array, Array]:
        """The sorted thresholds of a feature's set tests, and which tests pass as bits of uint8, lowest bit first.

        The table has a row for each number of thresholds exceeded, and a last one for missing values.
        """
        sets = self.sets_of(feature)
        per_test = [self.set_thresholds[test - self.n_threshold_tests] for test in sets]
        thresholds, rank = np.unique(np.concatenate(per_test), return_inverse=True)
        if len(thresholds) * len(sets) > _MAX_SET_BITS:
            raise TreeLRError(
                f"One column has {len(sets):,} different category sets over {len(thresholds):,} boundaries, which "
                "is too large a table for an ONNX file. Pool its rare categories, or give it to the head instead of "
                "the trees."
            )
        test = np.repeat(np.arange(len(sets)), [len(part) for part in per_test])
        flips = np.zeros((len(thresholds) + 2, -(-len(sets) // 8)), np.uint8)
        np.bitwise_xor.at(flips, (rank + 1, test // 8), (1 << test % 8).astype(np.uint8))
        passed = np.bitwise_xor.accumulate(flips, axis=0)
        passed[-1] = np.packbits(self.missing_right[sets], bitorder="little")
        return thresholds, passed


def distinct_tests(forest: Forest, dtype: Dtype) -> Tests:
    thresholds = round_down(forest.thresholds, dtype) + np.zeros(1, dtype)
    of_node = np.full(forest.n_nodes, -1, np.int64)

    nodes = np.flatnonzero(forest.n_thresholds == 1)
    keys = forest.missing_right[nodes], thresholds[forest.threshold_start[nodes]], forest.feature[nodes]
    order = np.lexsort(keys)
    is_new = np.ones(len(nodes), np.bool_)
    is_new[1:] = np.any([key[order][1:] != key[order][:-1] for key in keys], axis=0)
    of_node[nodes[order]] = np.cumsum(is_new) - 1
    examples = nodes[order[is_new]]

    nodes = np.flatnonzero(forest.n_thresholds > 1)
    seen: dict[tuple[int, bool, bytes], int] = {}
    set_examples, set_thresholds = [], []
    for node in nodes[np.argsort(forest.feature[nodes], kind="stable")]:
        node_thresholds = thresholds[forest.threshold_start[node] : forest.threshold_start[node + 1]]
        key = forest.feature[node], forest.missing_right[node], node_thresholds.tobytes()
        if key not in seen:
            seen[key] = len(examples) + len(seen)
            set_examples.append(node)
            set_thresholds.append(node_thresholds)
        of_node[node] = seen[key]

    representatives = np.concatenate([examples, np.array(set_examples, np.int64)])
    threshold = thresholds[forest.threshold_start[examples]]
    return Tests(
        of_node,
        forest.feature[representatives],
        forest.missing_right[representatives],
        threshold,
        tuple(set_thresholds),
    )
