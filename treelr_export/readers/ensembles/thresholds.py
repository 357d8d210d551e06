"""Each library's comparisons as float64 thresholds, which route every float64 value as the library does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from treelr_export.model.arrays import Array, Bools, Floats, round_down
from treelr_export.model.forest import Forest, Tree

_OVERFLOW = 2.0**128  # where infinity stands when float32 rounds to the nearest


def to_float32(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32)


def just_below(values: Array) -> Array:
    """The next value down, in the same float type."""
    with np.errstate(over="ignore"):
        return np.asarray(np.nextafter(values, np.array(-np.inf, values.dtype)))


def float32_at_most(thresholds: Array) -> Floats:
    """The largest float64 x with `float32(x) <= threshold`."""
    low = round_down(thresholds, "float32")
    ends = np.clip(np.array([low, -just_below(-low)], np.float64), -_OVERFLOW, _OVERFLOW)
    middle = ends.mean(axis=0)  # a tie, which rounds to the even one of the two
    return np.where(low == np.inf, np.inf, np.where(to_float32(middle) <= low, middle, just_below(middle)))


def float32_below(thresholds: Array) -> Floats:
    """The largest float64 x with `float32(x) < float32(threshold)`."""
    return float32_at_most(just_below(to_float32(thresholds)))


def run_edges(codes: Array) -> Floats:
    """The first code, and one past the last, of each run of consecutive codes. Sorted."""
    members = np.unique(codes).astype(np.float64)
    return np.setxor1d(members, members + 1, assume_unique=True)


def bitset_members(words: Array) -> Bools:
    """Bit k of 32-bit words, lowest first."""
    return np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little").astype(np.bool_)


@dataclass(frozen=True, eq=False)
class SetSplit:
    """A split whose side changes at each threshold. Left and right are the library's."""

    thresholds: Floats
    lowest_right: bool  # the side of the values up to the first threshold
    missing_right: bool


def with_sets(tree: Tree, splits: Mapping[int, SetSplit]) -> Tree:
    """The tree with these set splits, by node. The lowest values must go left, so children swap where they do not."""
    if not splits:
        return tree
    nodes = list(splits)
    swap = np.zeros(len(tree.left), np.bool_)
    missing_right = tree.missing_right.copy()
    threshold = tree.threshold.copy()
    swap[nodes] = [split.lowest_right for split in splits.values()]
    missing_right[nodes] = [split.missing_right for split in splits.values()]
    threshold[nodes] = 0
    return replace(
        tree,
        left=np.where(swap, tree.right, tree.left),
        right=np.where(swap, tree.left, tree.right),
        threshold=threshold,
        missing_right=missing_right ^ swap,
        sets={node: split.thresholds for node, split in splits.items()},
    )


def lost_categories(forest: Forest) -> list[int]:
    """The columns with a numeric category that no float32 equals, which float32 input would always treat as unseen."""
    node = np.repeat(np.arange(forest.n_nodes), forest.n_thresholds)
    is_category = (node[:-1] == node[1:]) & (forest.thresholds[:-1] == just_below(forest.thresholds[1:]))
    lost = is_category & (to_float32(forest.thresholds[1:]) != forest.thresholds[1:])
    return sorted({forest.features[feature].column for feature in np.unique(forest.feature[node[1:][lost]])})
