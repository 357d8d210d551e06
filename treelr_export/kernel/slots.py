"""What the lanes and the walk share: each finds one row's leaf in every tree, and then the leaf values are added up.

A tree's leaves are numbered by *slot*: 0 for its first, and k for the leftmost under the right side of its k-th split
in pre-order. A row starts in slot 0, and if it is in split k's leftmost leaf and passes the test, it moves to slot k.
"""

from collections.abc import Callable, Mapping

import numpy as np
from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import F32, Type, Value
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.stage import Stage
from treelr_export.model.arrays import offsets
from treelr_export.model.forest import Forest


class Slots:
    """The order of a forest's trees and leaves in the `values` section."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        n_leaves = np.diff(forest.leaf_start)
        order = np.lexsort((n_leaves, forest.first_output))  # so that trees of similar size share a vector
        self.tree_position = np.argsort(order)  # (n_trees,)
        self.n_leaves = n_leaves[order]  # by tree position
        self.first_value_row = offsets(self.n_leaves)[:-1]  # by tree position

        self.splits = np.flatnonzero(~forest.is_leaf)
        self.tree_of_split = forest.tree_of_node[self.splits]
        self.step_of_split = np.arange(len(self.splits)) - offsets(n_leaves - 1)[self.tree_of_split]

        self.slot_of_leaf = np.zeros(forest.n_leaves, np.int64)
        self.slot_of_leaf[forest.first_leaf[forest.right[self.splits]]] = self.step_of_split + 1
        self.value_row = self.first_value_row[self.tree_position][forest.tree_of_leaf] + self.slot_of_leaf


def pack_values(slots: Slots) -> fmt.Packed:
    forest = slots.forest
    values = np.zeros((forest.n_leaves, forest.width), np.float32)
    values[slots.value_row] = forest.values
    first_output, counts = np.unique(forest.first_output, return_counts=True)
    runs = np.zeros(len(counts), fmt.RUN)
    runs["n_trees"] = counts
    runs["first_output"] = first_output
    return fmt.Packed({}, {"runs": runs, "values": values})


def add_values_ns(header: Mapping[str, int]) -> float:
    """The estimated time to add up one row's leaf values."""
    return 0.24 * header["n_trees"] * (1 + header["width"] // 2 / 4)


def emit_add_values(module: ir.Module, isa: Isa) -> Stage:
    b = Stage(module, isa, "add_values", 2)
    row = b.args[3]
    width = b.tables["width"]
    values = b.tables.section("values")
    lanes = b.simd.size // 4
    spilled, first = b.stack(b.simd.floats), b.variable(0)
    with b.loop(0, b.tables["n_runs"]) as index:
        run = b.tables.record("runs", index)
        reached = b.area("reached") + b.args[4] * b.tables.reached_stride + first.value * 4
        count = run["n_trees"]
        for single in b.branches(width.equals(1)):
            if single:
                total = _total(b, reached, count, F32, lambda slot: values + slot * 4)
                b.sums(run["first_output"]).put("f4", row, total)
                continue
            with b.loop(0, width, lanes) as start:
                spilled.store(
                    _total(b, reached, count, b.simd.floats, lambda slot: values + (slot * width + start) * 4)
                )
                with b.loop(0, b.minimum(width - start, lanes)) as lane:
                    sums = b.sums(run["first_output"] + start + lane)
                    sums.put("f4", row, sums.get("f4", row) + spilled.get("f4", lane))
        first.value += count
    b.ret()
    return b


def _total(b: Stage, slots: Value, count: Value, type_: Type, address: Callable[[Value], Value]) -> Value:
    """The sum of what lies at each slot's address, in eight chains so that no addition waits for the last."""
    totals, whole = [b.variable(0, type_) for _ in range(8)], count // 8 * 8
    with b.loop(0, whole, 8) as tree:
        for chain, total in enumerate(totals):
            total.value += address((slots + tree * 4).get("u8", chain // 2) >> 32 * (chain % 2) & 2**32 - 1).load(type_)
    with b.loop(whole, count) as tree:
        totals[0].value += address(slots.get("u4", tree)).load(type_)
    sums = [total.value for total in totals]
    while len(sums) > 1:
        sums = [left + right for left, right in zip(sums[::2], sums[1::2], strict=True)]
    return sums[0]
