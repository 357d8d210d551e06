"""Batches too small to fill a block, one row at a time.

For each row, the lanes or the walk find the slot that it reaches in each tree, and the slots' values are added up.
The lanes bin the row into bytes, with two vector comparisons a band. Then each tree takes a byte lane, and all run
their k-th split at once.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import F32, F64, I8, I32, I64, Value, vector
from treelr_export.kernel.emit.state import LANE_ROWS, Stage, is_missing
from treelr_export.kernel.emit.walk import emit_keys, emit_walk
from treelr_export.kernel.isa import AVX2, AVX512, Isa


def emit_rows(module: Any, isa: Isa) -> Stage:
    counts = (LANE_ROWS, 1) if isa is AVX512 else (1,)  # narrower vectors have enough to do side by side in one row
    bins = {(count, item): _emit_bin(module, isa, item, count) for count in counts for item in (4, 8)}
    keys = {item: emit_keys(module, isa, item) for item in (4, 8)}
    walk, add_values = emit_walk(module, isa), _emit_add_values(module, isa)
    lanes = {count: _emit_lanes(module, isa, count) for count in counts}
    b = Stage(module, isa, "rows")
    n_rows = b.job["n_rows"]
    with b.loop(0, b.tables["n_bias"]) as margin, b.loop(0, n_rows * 4, b.simd.size) as at:
        (b.sums(margin) + at).store(b.value(0, b.simd.floats))
    with b.when(b.tables.for_isa("use_lanes", isa).equals(0)):
        with b.loop(0, n_rows) as row:
            for item in b.cases(b.tables["item_size"], (4, 8)):
                b.run(keys[item], row)
            b.run(walk)
            b.run(add_values, row, b.value(0))
        b.ret()
    done = b.value(0)
    for count, stage in lanes.items():
        with b.loop(done, n_rows // count * count, count) as first:
            for item in b.cases(b.tables["item_size"], (4, 8)):
                b.run(bins[count, item], first)
            b.run(stage)
            with b.loop(0, count) as place:
                b.run(add_values, first + place, place)
        done = n_rows // count * count
    b.ret()
    return b


def _emit_bin(module: Any, isa: Isa, item: int, n_rows: int) -> Stage:
    b = Stage(module, isa, f"bin{item}x{n_rows}", 1)
    x = b.job["x"] + b.args[3] * b.job["row_stride"]

    def exceeded(value: Value, sixteen: Value) -> Value:
        passed = value > sixteen.load(vector(value.type, 16))
        if isa in (AVX512, AVX2):
            return b.math("ctpop", passed.view(ir.IntType(16)).to(I32)).to(I64)
        return b.call("llvm.vector.reduce.add.v16i8", passed.to(I8), result=I8).to(I64)

    with b.loop(0, b.tables["n_lane_bands"]) as index:
        band = b.tables.record("lane_bands", index)
        coarse = b.tables.section("lane_cuts") + band["first_cut"] * item
        for few, place in ((few, place) for few in b.branches(band["last"].equals(0)) for place in range(n_rows)):
            cell = x + place * b.job["row_stride"] + band["column"] * b.job["column_stride"]
            value, row = cell.load(F32 if item == 4 else F64), b.area("row") + 256 * place
            start = b.value(0) if few else b.minimum(exceeded(value, coarse) * 16, band["last"])
            rank = start + exceeded(value, coarse + (start + 16) * item)
            missing = 0 - is_missing(band, value).to(I64)
            row.put("u1", band["byte_left"], rank & ~missing)
            row.put("u1", band["byte_right"], rank | missing)
    b.ret()
    return b


def _emit_lanes(module: Any, isa: Isa, n_rows: int) -> Stage:
    b = Stage(module, isa, f"lanes{n_rows}")
    simd, parts = b.simd, list(product(range(0, fmt.LANES, b.simd.size), range(n_rows)))
    for size in b.cases(b.tables["n_lane_bytes"], (16, 32, 64, 128, 256)):
        first = b.variable(0)
        with b.loop(0, b.tables["n_lane_counts"]) as group:
            count = b.tables.section("lane_counts").get("u4", group)
            slots, target = [b.variable(0, simd.bytes) for _ in parts], b.variable(0, simd.bytes)
            with b.loop(first.value, first.value + count) as index:
                step = b.tables.record("lane_steps", index)
                target.value += 1
                for (lane, row), slot in zip(parts, slots, strict=True):
                    byte, cut, source = (
                        (step.address(name) + lane).load(simd.bytes) for name in ("byte", "cut", "slot")
                    )
                    passed = simd.lookup_bytes(b.area("row") + 256 * row, size, byte) > cut
                    slot.value = b.select(passed & slot.value.equals(source), target.value, slot.value)
            first.value += count
            for (lane, row), slot in zip(parts, slots, strict=True):
                at = (group * fmt.LANES + lane) * 4
                starts = (b.tables.section("lane_slots") + at).load(vector(I32, simd.size))
                (b.area("reached") + row * b.tables.reached_stride + at).store(starts + slot.value.to(I32))
    b.ret()
    return b


def _emit_add_values(module: Any, isa: Isa) -> Stage:
    b = Stage(module, isa, "add_values", 2)
    row, width, values, lanes = b.args[3], b.tables["width"], b.tables.section("values"), b.simd.size // 4
    spilled, first = b.stack(b.simd.floats), b.variable(0)
    with b.loop(0, b.tables["n_runs"]) as index:
        run = b.tables.record("runs", index)
        reached, count = b.area("reached") + b.args[4] * b.tables.reached_stride + first.value * 4, run["n_trees"]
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


def _total(b: Stage, slots: Value, count: Value, type_: Any, address: Callable[[Value], Value]) -> Value:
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
