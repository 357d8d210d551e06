"""The engines for batches too small to fill a block. Each takes one row at a time:

bin the row into bytes: two vector comparisons a band
find the slot that it reaches in each tree, by
    lanes: one tree a byte lane, all running their k-th split at once; or
    the walk: eight trees in lockstep from root to leaf, for trees of any size and any test
add up the slots' values
"""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any

from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import F32, F64, I8, I32, I64, Value, vector
from treelr_export.kernel.emit.state import Stage, cuts_of, is_missing
from treelr_export.kernel.isa import AVX2, AVX512, Isa


def emit_rows(module: Any, isa: Isa) -> Stage:
    bins = {item: _emit_bin(module, isa, item) for item in (4, 8)}
    lanes, walk, add_values = _emit_lanes(module, isa), _emit_walk(module, isa), _emit_add_values(module, isa)
    b = Stage(module, isa, "rows")
    with b.loop(0, b.tables["n_bias"]) as margin, b.loop(0, b.job["n_rows"] * 4, b.simd.size) as at:
        (b.sums(margin) + at).store(b.value(0, b.simd.floats))
    with b.loop(0, b.job["n_rows"]) as row:
        for item in b.cases(b.tables["item_size"], (4, 8)):
            b.run(bins[item], row)
        for use_lanes in b.branches(b.tables.for_isa("use_lanes", isa).differs(0)):
            b.run(lanes if use_lanes else walk)
        b.run(add_values, row)
    b.ret()
    return b


def _emit_bin(module: Any, isa: Isa, item: int) -> Stage:
    b = Stage(module, isa, f"bin{item}", 1)
    x, row = b.job["x"] + b.args[3] * b.job["row_stride"], b.area("row")
    groups = row + b.tables["n_rank_bytes"]
    with b.loop(0, b.tables["n_set_groups"], b.simd.size) as group:
        (groups + group).store(b.value(0, b.simd.bytes))

    def exceeded(value: Value, sixteen: Value) -> Value:
        passed = value > sixteen.load(vector(value.type, 16))
        if isa in (AVX512, AVX2):
            return b.math("ctpop", passed.view(ir.IntType(16)).to(I32)).to(I64)
        return b.call("llvm.vector.reduce.add.v16i8", passed.to(I8), result=I8).to(I64)

    with b.loop(0, b.tables["n_bands"]) as index:
        band = b.tables.record("bands", index)
        value = (x + band["column"] * b.job["column_stride"]).load(F32 if item == 4 else F64)
        _, coarse, fine = cuts_of(b.tables, band, item)
        start = b.minimum(exceeded(value, coarse), band["n_cuts"] // 16) * 16
        rank = start + exceeded(value, fine + start * item)
        missing = 0 - is_missing(band, value).to(I64)
        row.put("u1", band["byte_left"], rank & ~missing)
        row.put("u1", band["byte_right"], rank | missing)
        with b.loop(0, band["n_sets"]) as own:
            entry = b.tables.record("sets", band["first_set"] + own)
            bits = entry.address("bits").get("u1", (rank | missing) & 255)
            groups.put("u1", entry["group"], groups.get("u1", entry["group"]) ^ bits)
    b.ret()
    return b


def _emit_lanes(module: Any, isa: Isa) -> Stage:
    b = Stage(module, isa, "lanes")
    simd, parts = b.simd, range(0, fmt.LANES, b.simd.size)
    for size in b.cases(b.tables["n_rank_bytes"], (32, 64, 128, 256)):
        first = b.variable(0)
        with b.loop(0, b.tables["n_lane_counts"]) as group:
            count = b.tables.section("lane_counts").get("u4", group)
            slots, target = [b.variable(0, simd.bytes) for _ in parts], b.variable(0, simd.bytes)
            with b.loop(first.value, first.value + count) as index:
                step = b.tables.record("lane_steps", index)
                target.value += 1
                for part, slot in zip(parts, slots, strict=True):
                    byte, cut, source = (
                        (step.address(name) + part).load(simd.bytes) for name in ("byte", "cut", "slot")
                    )
                    moves = (simd.lookup_bytes(b.area("row"), size, byte) > cut) & slot.value.equals(source)
                    slot.value = b.select(moves, target.value, slot.value)
            first.value += count
            for part, slot in zip(parts, slots, strict=True):
                at = (group * fmt.LANES + part) * 4
                starts = (b.tables.section("lane_slots") + at).load(vector(I32, simd.size))
                (b.area("reached") + at).store(starts + slot.value.to(I32))
    b.ret()
    return b


def _emit_walk(module: Any, isa: Isa) -> Stage:
    b = Stage(module, isa, "walk")
    row, nodes = b.area("row"), b.tables.section("nodes")
    for has_sets in b.branches(b.tables["n_set_groups"] > 0):
        with b.loop(0, b.tables["n_trees"], fmt.WALKERS) as first:
            walkers, before = [b.variable(first + tree) for tree in range(fmt.WALKERS)], b.variable(-1)
            with b.repeat() as leave_if:
                for walker in walkers:
                    node = nodes.record(fmt.NODE, walker.value)
                    byte = (row + node["byte"]).load(I8)
                    tested = byte & node["bits"].to(I8) if has_sets else byte
                    walker.value = node["next"] + (tested > node["cut"].to(I8)).to(I64)
                total = reduce(add, (walker.value for walker in walkers))  # a step only ever goes to a later node
                leave_if(total.equals(before.value))
                before.value = total
            for tree, walker in enumerate(walkers):
                b.area("reached").put("u4", first + tree, b.tables.section("node_slots").get("u4", walker.value))
    b.ret()
    return b


def _emit_add_values(module: Any, isa: Isa) -> Stage:
    b = Stage(module, isa, "add_values", 1)
    row, width, values, lanes = b.args[3], b.tables["width"], b.tables.section("values"), b.simd.size // 4
    spilled, first = b.stack(b.simd.floats), b.variable(0)
    with b.loop(0, b.tables["n_runs"]) as index:
        run = b.tables.record("runs", index)
        reached, count = b.area("reached") + first.value * 4, run["n_trees"]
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
            total.value += address(slots.get("u4", tree + chain)).load(type_)
    with b.loop(whole, count) as tree:
        totals[0].value += address(slots.get("u4", tree)).load(type_)
    sums = [total.value for total in totals]
    while len(sums) > 1:
        sums = [left + right for left, right in zip(sums[::2], sums[1::2], strict=True)]
    return sums[0]
