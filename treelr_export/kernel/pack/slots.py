"""Trees as the row engines read them.

A tree's leaves are numbered by *slot*: 0 for its first, and k for the leftmost under the right side of its k-th split
in pre-order. A row starts in slot 0, and split k moves it from the split's own slot to slot k if it passes the test.
"""

import numpy as np

from treelr_export.kernel import format as fmt
from treelr_export.kernel.pack.bands import Binning
from treelr_export.model.arrays import Array, Ints, offsets
from treelr_export.model.forest import Forest


def pack_slots(forest: Forest, binning: Binning) -> dict[str, Array]:
    """The sections of the walk, and those of the lanes if every tree and the row's ranks fit in a byte."""
    n_leaves = np.diff(forest.leaf_start)
    order = np.lexsort((n_leaves, forest.first_output))
    place = np.argsort(order)
    first_row = offsets(n_leaves[order])[:-1]

    splits = np.flatnonzero(~forest.is_leaf)
    tree = forest.tree_of_node[splits]
    step = np.arange(len(splits)) - offsets(n_leaves - 1)[tree] + 1
    slot = np.zeros(forest.n_leaves, np.int64)
    slot[forest.first_leaf[forest.right[splits]]] = step
    row = first_row[place][forest.tree_of_leaf] + slot
    values = np.zeros((forest.n_leaves, forest.width), np.float32)
    values[row] = forest.values

    first_output, counts = np.unique(forest.first_output, return_counts=True)
    runs = np.zeros(len(counts), fmt.RUN)
    runs["n_trees"], runs["first_output"] = counts, first_output
    sections = {"runs": runs, "values": values} | _walk(forest, binning, splits, place, row)
    if binning.n_set_groups or binning.n_rank_bytes > 256 or n_leaves.max() > 256:
        return sections

    padding = -forest.n_trees % fmt.LANES
    counts = np.pad(n_leaves[order] - 1, (0, padding)).reshape(-1, fmt.LANES).max(axis=1)
    steps = np.zeros(counts.sum(), fmt.LANE_STEP)
    steps["cut"] = 255
    at = offsets(counts)[place[tree] // fmt.LANES] + step - 1, place[tree] % fmt.LANES
    steps["byte"][at], steps["cut"][at] = binning.byte[splits], binning.cut[splits]
    steps["slot"][at] = slot[forest.first_leaf[splits]]
    return sections | {"lane_counts": counts, "lane_steps": steps, "lane_slots": np.pad(first_row, (0, padding))}


def _walk(forest: Forest, binning: Binning, splits: Ints, place: Ints, row: Ints) -> dict[str, Array]:
    """The roots, padded with leaves to fill the walkers, then the two children of each split side by side."""
    n_roots = forest.n_trees + -forest.n_trees % fmt.WALKERS
    children = n_roots + 2 * np.arange(len(splits))
    at = np.zeros(forest.n_nodes, np.int64)
    at[forest.tree_start[:-1]], at[splits + 1], at[forest.right[splits]] = place, children, children + 1
    nodes = np.zeros(n_roots + 2 * len(splits), fmt.NODE)
    nodes["next"], nodes["cut"] = np.arange(len(nodes)), 255
    nodes["next"][at[splits]] = children
    for name in ("byte", "bits", "cut"):
        nodes[name][at] = getattr(binning, name)
    slots = np.zeros(len(nodes), np.uint32)
    slots[at[forest.is_leaf]] = row
    return {"nodes": nodes, "node_slots": slots}
