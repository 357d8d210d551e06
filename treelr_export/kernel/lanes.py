"""The lanes engine, for a few rows. Each tree takes one byte lane, and all trees run their k-th split at once.

    for each band: bytes[band] = the row's rank, from two vector comparisons
    for each 128 trees, and each k:
        slot = k + 1 in the lanes where slot == step.slot and bytes[step.byte] > step.threshold_index

It takes trees of up to 256 leaves with no category sets, and a row whose ranks fit in 256 bytes.
"""

from collections.abc import Mapping
from itertools import product

import numpy as np
from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import F32, F64, I8, I32, I64, Builder, Value, vector
from treelr_export.kernel.isa import AVX2, AVX512, NEON, PORTABLE, Isa
from treelr_export.kernel.slots import Slots, add_values_ns
from treelr_export.kernel.stage import Require, Stage, Tables, is_missing
from treelr_export.model.arrays import Dtype, offsets
from treelr_export.model.splits import Tests

# Nanoseconds for each row: per band, per step, and per step and 16 bytes of ranks.
_COSTS_NS = {AVX512: (1.8, 0.8, 0.08), AVX2: (2.6, 1.0, 1.1), NEON: (2.6, 1.0, 1.1), PORTABLE: (6, 40, 0.5)}


def pack_lanes(slots: Slots, tests: Tests, dtype: Dtype) -> fmt.Packed:
    """The engine's tables, with no sections if the model is past its limits."""
    forest = slots.forest
    unsupported = fmt.Packed({"n_lane_bytes": 0}, {})
    if tests.set_thresholds or slots.n_leaves.max() > 256:
        return unsupported
    byte, threshold_index = np.zeros((2, tests.n_tests), np.int64)
    bands = [np.zeros(0, fmt.LANE_BAND)]
    thresholds = [np.zeros(0, dtype)]
    n_thresholds, n_bytes = 0, 1
    for index, feature in enumerate(forest.features):
        for band in tests.bands_of(index, fmt.BAND_THRESHOLDS):
            missing_right = tests.missing_right[band]
            byte[band] = n_bytes + (missing_right & ~missing_right.all())
            threshold_index[band] = np.arange(len(band))
            last = len(band) // 16 * 16
            fields = {
                "first_threshold": n_thresholds,
                "last": last,
                "byte_left": int(byte[band][~missing_right].max(initial=0)),
                "byte_right": int(byte[band][missing_right].max(initial=0)),
            }
            bands.append(fmt.column_record(fmt.LANE_BAND, feature, dtype, **fields))
            padded = np.concatenate([tests.threshold[band], np.full(256 - len(band), np.inf, dtype)])
            thresholds += [padded[15::16], padded[: last + 16]]
            n_thresholds += 16 + len(thresholds[-1])
            n_bytes = int(byte[band].max()) + 1
            if n_bytes > 256:
                return unsupported

    padding = -forest.n_trees % fmt.LANES
    counts = np.pad(slots.n_leaves - 1, (0, padding)).reshape(-1, fmt.LANES).max(axis=1)
    steps = np.zeros(counts.sum(), fmt.LANE_STEP)
    steps["threshold_index"] = 255  # no rank exceeds it, so an unused step moves no row
    group, lane = np.divmod(slots.tree_position[slots.tree_of_split], fmt.LANES)
    step = offsets(counts)[group] + slots.step_of_split
    test = tests.of_node[slots.splits]
    steps["byte"][step, lane] = byte[test]
    steps["threshold_index"][step, lane] = threshold_index[test]
    steps["slot"][step, lane] = slots.slot_of_leaf[forest.first_leaf[slots.splits]]
    sections = {
        "lane_bands": np.concatenate(bands),
        "lane_thresholds": np.concatenate(thresholds).view(np.uint32),
        "lane_counts": counts,
        "lane_steps": steps,
        "lane_slots": np.pad(slots.first_value_row, (0, padding)),
    }
    return fmt.Packed({"n_lane_bytes": n_bytes}, sections)


def lanes_ns(header: Mapping[str, int], isa: Isa) -> float:
    """The estimated time for one row."""
    band_ns, step_ns, lookup_ns = _COSTS_NS[isa]
    n_lookups = 1 << max((header["n_lane_bytes"] - 1) >> 4, 0).bit_length()
    fixed_ns = header["n_lane_bands"] * band_ns + add_values_ns(header)
    return fixed_ns + header["n_lane_steps"] * (step_ns + n_lookups * lookup_ns)


def emit_bin(module: ir.Module, isa: Isa, item: int, n_rows: int) -> Stage:
    b = Stage(module, isa, f"bin{item}x{n_rows}", 1)
    x = b.job["x"] + b.args[3] * b.job["row_stride"]

    def exceeded(value: Value, sixteen: Value) -> Value:
        passed = value > sixteen.load(vector(value.type, 16))
        if isa in (AVX512, AVX2):
            return b.math("ctpop", passed.view(ir.IntType(16)).to(I32)).to(I64)
        return b.call("llvm.vector.reduce.add.v16i8", passed.to(I8), result=I8).to(I64)

    with b.loop(0, b.tables["n_lane_bands"]) as index:
        band = b.tables.record("lane_bands", index)
        coarse = b.tables.section("lane_thresholds") + band["first_threshold"] * item
        for is_short in b.branches(band["last"].equals(0)):
            for row_index in range(n_rows):
                address = x + row_index * b.job["row_stride"] + band["column"] * b.job["column_stride"]
                value = address.load(F32 if item == 4 else F64)
                row = b.area("row") + 256 * row_index
                start = b.value(0) if is_short else b.minimum(exceeded(value, coarse) * 16, band["last"])
                rank = start + exceeded(value, coarse + (start + 16) * item)
                missing = 0 - is_missing(band, value).to(I64)
                row.put("u1", band["byte_left"], rank & ~missing)
                row.put("u1", band["byte_right"], rank | missing)
    b.ret()
    return b


def emit_lanes(module: ir.Module, isa: Isa, n_rows: int) -> Stage:
    """Several rows share each step's loads. They take as many vectors of trees at a time as there are registers for."""
    b = Stage(module, isa, f"lanes{n_rows}")
    n_trees = fmt.LANES if n_rows == 1 or isa is AVX512 else b.simd.size
    for size in b.cases(
        b.tables["n_lane_bytes"], (16, 32, 48, 64, 128, 256) if isa is AVX2 else (16, 32, 64, 128, 256)
    ):
        first = b.variable(0)
        with b.loop(0, b.tables["n_lane_counts"]) as group:
            stop = first.value + b.tables.section("lane_counts").get("u4", group)
            n_used = n_trees if n_trees == fmt.LANES else b.minimum(b.tables["n_trees"] - group * fmt.LANES, fmt.LANES)
            with b.loop(0, n_used, n_trees) as first_lane:
                lanes = [first_lane + lane for lane in range(0, n_trees, b.simd.size)]
                _run_steps(b, group, first.value, stop, list(product(lanes, range(n_rows))), size)
            first.value = stop
    b.ret()
    return b


def _run_steps(b: Stage, group: Value, first: Value, stop: Value, parts: list[tuple[Value, int]], size: int) -> None:
    """Each of the `parts` is a vector's first lane, and a row. `size` is at least the bytes of a row's ranks."""
    simd = b.simd
    slots = [b.variable(0, simd.bytes) for _ in parts]
    target = b.variable(0, simd.bytes)
    with b.loop(first, stop) as index:
        step = b.tables.record("lane_steps", index)
        target.value += 1
        for (lane, row), slot in zip(parts, slots, strict=True):
            byte = (step.address("byte") + lane).load(simd.bytes)
            threshold_index = (step.address("threshold_index") + lane).load(simd.bytes)
            source = (step.address("slot") + lane).load(simd.bytes)
            passed = simd.lookup_bytes(b.area("row") + 256 * row, size, byte) > threshold_index
            slot.value = b.select(passed & slot.value.equals(source), target.value, slot.value)
    for (lane, row), slot in zip(parts, slots, strict=True):
        offset = (group * fmt.LANES + lane) * 4
        starts = (b.tables.section("lane_slots") + offset).load(vector(I32, simd.size))
        (b.area("reached") + row * b.tables.reached_stride + offset).store(starts + slot.value.to(I32))


def check_lanes(b: Builder, tables: Tables, require: Require) -> None:
    n_groups, n_steps = tables["n_lane_counts"], b.variable(0)
    with b.when(n_groups > 0):
        filled = n_groups.equals((tables["n_trees"] + (fmt.LANES - 1)) // fmt.LANES)
        require("lanes", filled, tables["n_lane_slots"].equals(n_groups * fmt.LANES))
    with b.loop(0, tables["n_lane_bands"]) as index:
        band = tables.record("lane_bands", index)
        require(
            "lanes",
            band["column"] < tables["n_columns"],
            (band["first_threshold"] + band["last"] + 32) * tables["item_size"] <= tables["n_lane_thresholds"] * 4,
            (band["byte_left"] | band["byte_right"]) < 256,
        )
    with b.loop(0, n_groups) as group:
        count = tables.section("lane_counts").get("u4", group)
        require("lanes", count < 256, n_steps.value + count <= tables["n_lane_steps"])
        with b.loop(0, fmt.LANES) as lane:
            last = b.variable(0)  # the highest slot that a row can reach
            with b.loop(0, count) as step:
                threshold_index = (
                    tables.record("lane_steps", n_steps.value + step).address("threshold_index").get("u1", lane)
                )
                last.value = b.select(threshold_index < 255, step + 1, last.value)
            slot = tables.section("lane_slots").get("u4", group * fmt.LANES + lane) + last.value
            require("lanes", (slot + 1) * tables["width"] <= tables["n_values"])
        n_steps.value += count
