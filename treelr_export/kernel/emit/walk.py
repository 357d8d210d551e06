"""The walk: one row through trees of any size, with any test, and with no work for a column beyond copying it.

    keys = the row's values as integers in the same order, twice: missing as the lowest, and as the highest
    words = for each feature with set tests, their bits for its value, found by binary search
    while any tree has moved:
        for each such tree, three times: node = node.next + (row[node.where] << node.shift > node.key)

Taking all trees in turn lets their cache misses overlap, and nothing branches on the row.
"""

from typing import Any

import numpy as np

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import F32, F64, I64, Record, Value, vector
from treelr_export.kernel.emit.state import Stage, is_missing
from treelr_export.kernel.isa import Isa


def emit_keys(module: Any, isa: Isa, item: int) -> Stage:
    b = Stage(module, isa, f"keys{item}", 1)
    element, lanes, stride = F32 if item == 4 else F64, b.simd.size // 8, b.job["column_stride"]
    x, row, n_copied = b.job["x"] + b.args[3] * b.job["row_stride"], b.area("row"), b.tables["n_copied"]

    def value_of(column: Value) -> Value:
        return (x + column * stride).load(element).to(F64)

    def store_keys(at: Value, values: Value) -> None:
        bits, present = values.view(b.simd.of(I64)), values.equals(values)
        keys = bits ^ (0 - (bits >> 63) | 1 << 63)
        (row + at * 8).store(b.select(present, keys, 0))
        (row + at * 8 + b.tables.key_bytes).store(b.select(present, keys, fmt.MISSING_KEY))

    whole = b.select(stride.equals(item), n_copied // lanes * lanes, 0)
    with b.loop(0, whole, lanes) as column:
        store_keys(column, (x + column * item).load(vector(element, lanes)).to(F64))
    with b.loop(whole, n_copied) as column:
        row.put("f8", column, value_of(column))
    with b.loop(0, b.tables["n_picks"]) as index:
        pick = b.tables.record("picks", index)
        value = value_of(pick["column"])
        row.put("f8", n_copied + index, b.select(~is_missing(pick, value), value, np.nan))
    with b.loop(whole * 8, b.tables.key_bytes, b.simd.size) as at:
        store_keys(at // 8, (row + at).load(b.simd.of(F64)))

    words = b.variable(row + b.tables.key_bytes * 2)
    with b.loop(0, b.tables["n_lookups"]) as index:
        lookup = b.tables.record("lookups", index)
        value, n_words = value_of(lookup["column"]), lookup["n_words"]
        rank = b.select(is_missing(lookup, value), lookup["n_cuts"] + 1, _n_exceeded(b, lookup, value))
        found = b.tables.record("lookup_words", lookup["first_word"] + rank * n_words).start
        with b.loop(0, n_words) as word:
            words.value.put("u8", word, found.get("u8", word))
        words.value += n_words * 8
    b.ret()
    return b


def _n_exceeded(b: Stage, lookup: Record, value: Value) -> Value:
    thresholds = b.tables.record("lookup_cuts", lookup["first_cut"]).start
    low, count = b.variable(0), b.variable(lookup["n_cuts"])
    with b.repeat() as leave_if:
        leave_if(count.value <= 1)
        half = count.value // 2
        low.value += half & 0 - (value > thresholds.get("f8", low.value + half - 1)).to(I64)
        count.value -= half
    return low.value + (value > thresholds.get("f8", low.value)).to(I64)


def emit_walk(module: Any, isa: Isa) -> Stage:
    b = Stage(module, isa, "walk")
    row, reached, moving = b.area("row"), b.area("reached"), b.area("moving")
    n_trees, nodes = b.tables["n_trees"], b.tables.section("nodes")

    def step(at: Value) -> Value:
        node = nodes.record(fmt.NODE, at)
        return node["next"] + ((row + (node["where"] >> 6)).get("u8") << (node["where"] & 63) > node["key"]).to(I64)

    with b.loop(0, n_trees) as tree:
        reached.put("u4", tree, step(step(step(tree))))
        moving.put("u4", tree, tree)
    n_moving = b.variable(n_trees)
    with b.repeat() as leave_if:
        kept = b.variable(0)
        with b.loop(0, n_moving.value) as index:
            tree = moving.get("u4", index)
            after = step(step(step(reached.get("u4", tree))))
            reached.put("u4", tree, after)
            moving.put("u4", kept.value, tree)
            kept.value += nodes.record(fmt.NODE, after)["next"].differs(after).to(I64)
        n_moving.value = kept.value
        leave_if(kept.value.equals(0))
    with b.loop(0, n_trees) as tree:
        reached.put("u4", tree, nodes.record(fmt.NODE, reached.get("u4", tree))["key"])
    b.ret()
    return b
