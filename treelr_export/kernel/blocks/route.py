"""The block engine's second half: from the tests' masks to the sums of the leaves' weights.

    for each group of up to 16 pieces of trees:
        for each piece:
            candidate[leaf] = candidate[parent] & mask[test], one AND a leaf for the whole block
            bit planes of the rightmost candidate's number, by a priority encoder in registers
            transpose the planes into one byte a row
        for each output:
            sums += weights[piece][byte], looked up in registers

Nothing branches on the rows, and only the look-ups cost more for a full block than for one row. Two cases take less:

    symmetric trees:  the bit planes are the masks of the levels' tests
    one word of rows: a byte a row holds its rightmost candidate so far. The parent is a candidate if that is no lower
                      than the parent, so `byte = leaf where mask[test] and byte >= parent`
"""

from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.blocks.symmetric import MARK
from treelr_export.kernel.builder import I8, I32, Builder, Record, Value
from treelr_export.kernel.isa import AVX512, PORTABLE, Isa
from treelr_export.kernel.simd import blend
from treelr_export.kernel.stage import Require, Stage, Tables

SIZES = (8, 16, 32, 64, 128, 256)
_UNROLLED = 32  # steps that are encoded without a loop
_SIDE_BY_SIDE = 8  # pieces that route one word together, since each step waits for the last


def emit_trees(module: ir.Module, isa: Isa) -> Stage:
    route, route_word, route_symmetric = (emit(module, isa) for emit in (_emit_route, _emit_word, _emit_symmetric))
    add_weights = _emit_add_weights(module, isa)
    b = Stage(module, isa, "trees")
    size, zeros = b.simd.size, b.value(0, b.simd.ints)
    b.area("candidates").store(~zeros)
    with b.loop(0, b.tables["n_bias"]) as margin, b.loop(0, b.n_words * 4) as quarter:
        (b.sums(margin) + quarter * size).store(zeros)
    step, weight = b.variable(0), b.variable(0)
    with b.loop(0, b.tables["n_groups"]) as index:
        group = b.tables.record("groups", index)
        is_symmetric = b.tables.section("steps").get(fmt.STEP, step.value).equals(MARK)
        for way in b.cases(b.select(is_symmetric, b.value(0), b.n_words), range(3)):
            b.run((route_symmetric, route_word, route)[way], index, step.value)
        b.run(add_weights, index, weight.value)
        step.value += group["n_pieces"] * group["n_steps"]
        weight.value += group["n_pieces"] * group["size"] * b.tables["width"]
    b.ret()
    return b


def _emit_route(module: ir.Module, isa: Isa) -> Stage:
    b = Stage(module, isa, "route", 2)
    group, ints = b.tables.record("groups", b.args[3]), b.simd.ints
    n_steps = group["n_steps"]
    first = b.tables.record("steps", b.args[4]).start
    for size in b.cases(group["size"], (8, 16, _UNROLLED, fmt.PIECE_LEAVES)):
        with b.loop(0, group["n_pieces"]) as piece:
            steps = first + piece * n_steps * fmt.STEP.itemsize
            if size <= _UNROLLED:
                planes = _encode(b, steps, b.area("candidates"), n_steps, 0, size, True)[1:]
            else:
                leaf_planes = [b.variable(0, ints) for _ in range(8)]
                with b.loop(0, n_steps, _UNROLLED) as start:
                    chunk = steps + start * fmt.STEP.itemsize
                    candidates = b.area("candidates") + start * b.simd.size
                    present, *low = _encode(b, chunk, candidates, n_steps - start, 0, _UNROLLED, False)
                    high = [0 - (start >> bit & 1).to(I32) for bit in range(len(low), 8)]
                    for plane, new in zip(leaf_planes, low + high, strict=True):
                        plane.value = blend(present, new, plane.value)
                planes = [plane.value for plane in leaf_planes]
            _store_leaves(b, piece, planes)
    b.ret()
    return b


def _store_leaves(b: Stage, piece: Value, planes: list[Value]) -> None:
    for word, leaves in enumerate(b.simd.transpose_bits(planes)):
        (b.area("indices") + (piece * 8 + word) * b.simd.size).store(leaves)


def _emit_symmetric(module: ir.Module, isa: Isa) -> Stage:
    b = Stage(module, isa, "route_symmetric", 2)
    group, first = b.tables.record("groups", b.args[3]), b.tables.record("steps", b.args[4]).start
    for size in b.cases(group["size"], SIZES):
        with b.loop(0, group["n_pieces"]) as piece:
            steps = (first.get(fmt.STEP, piece * size + 2**bit) for bit in range(size.bit_length() - 1))
            _store_leaves(b, piece, [(b.area("masks") + (step >> 8) * b.simd.size).load(b.simd.ints) for step in steps])
    b.ret()
    return b


def _emit_word(module: ir.Module, isa: Isa) -> Stage:
    """For a block of one word, whose masks also have it in each byte's top bit."""
    b = Stage(module, isa, "route_word", 2)
    group, first = b.tables.record("groups", b.args[3]), b.tables.record("steps", b.args[4]).start
    n_steps, masks, simd = group["n_steps"], b.area("masks"), b.simd
    for size in b.cases(group["size"], (128, 256)):
        with b.loop(0, group["n_pieces"], _SIDE_BY_SIDE) as start:
            pieces = [b.minimum(start + index, group["n_pieces"] - 1) for index in range(_SIDE_BY_SIDE)]
            reached, leaf = [b.variable(0, simd.bytes) for _ in pieces], b.variable(0, simd.bytes)
            starts = [first + piece * n_steps * fmt.STEP.itemsize for piece in pieces]
            with b.loop(1, n_steps) as index:
                leaf.value += 1
                for steps, so_far in zip(starts, reached, strict=True):
                    step = steps + index * fmt.STEP.itemsize
                    parent, mask = step.load(I8), (masks + (step.get(fmt.STEP) >> 8) * simd.size).load(simd.bytes)
                    if size == 128 and isa is not AVX512:  # one operation fewer, where the difference has a sign
                        moves = mask & ~(so_far.value - parent) >= 128
                    else:
                        moves = (mask >= 128) & (so_far.value >= parent)
                    so_far.value = b.select(moves, leaf.value, so_far.value)
            for piece, so_far in zip(pieces, reached, strict=True):
                (b.area("indices") + piece * 8 * simd.size).store(so_far.value)
    b.ret()
    return b


def _encode(
    b: Stage, steps: Value, candidates: Value, n_steps: Value, start: int, count: int, is_first: bool
) -> list[Value]:
    """Run up to `count` steps from `start`: the rows with a candidate among them, then the last one's bit planes."""
    if count == 1:
        if start == 0 and is_first:
            return [b.value(-1, b.simd.ints)]
        step = steps.get("u8", start // 2) >> 32 * (start % 2)  # loads are the bottleneck, so two steps share one
        parent = b.area("candidates") + (step & 255) * b.simd.size
        mask = b.area("masks") + (step >> 8 & fmt.MAX_MASKS - 1) * b.simd.size
        candidate = parent.load(b.simd.ints) & mask.load(b.simd.ints)
        (candidates + start * b.simd.size).store(candidate)
        return [candidate]
    half = count // 2
    earlier = _encode(b, steps, candidates, n_steps, start, half, is_first)

    def with_later() -> list[Value]:
        present, *planes = _encode(b, steps, candidates, n_steps, start + half, half, is_first)
        merged = [new | (old & ~present) for new, old in zip(planes, earlier[1:], strict=True)]
        return [earlier[0] | present, *merged, present]

    if count <= 4:  # steps come in fours
        return with_later()
    results = [*map(b.variable, earlier), b.variable(0, b.simd.ints)]
    with b.when(n_steps > start + half):
        for result, value in zip(results, with_later(), strict=True):
            result.value = value
    return [result.value for result in results]


def _emit_add_weights(module: ir.Module, isa: Isa) -> Stage:
    b = Stage(module, isa, "add_weights", 2)
    group = b.tables.record("groups", b.args[3])
    first = b.tables.record("weights", b.args[4]).start
    for size in b.cases(group["size"], SIZES):
        with b.loop(0, b.tables["width"]) as output:
            weights = first + output * group["n_pieces"] * (4 * size)
            sums = b.sums(group["first_output"] + output)
            for word, n_words in b.words(4 if isa is AVX512 else 1):  # as many as have room for their sums in registers
                _add_words(b, group, weights, size, sums, word, n_words)
    b.ret()
    return b


def _add_words(b: Stage, group: Record, weights: Value, size: int, sums: Value, first: Value, n_words: int) -> None:
    simd = b.simd
    totals = [[b.variable(0, simd.floats) for _ in range(4)] for _ in range(n_words)]
    with b.loop(0, group["n_pieces"]) as piece:
        for word, quarters in enumerate(totals):
            leaves = b.area("indices") + (piece * 8 + first + word) * simd.size
            for total, part in zip(quarters, _weights_of(b, weights + piece * (4 * size), size, leaves), strict=True):
                total.value += part
    for word, quarters in enumerate(totals):
        parts = [total.value for total in quarters]
        if size in b.isa.byte_lookup_sizes:  # unpacking left each 4 x 4 of rows transposed
            parts = [part.view(simd.floats) for part in simd.transpose_fours([part.view(simd.bytes) for part in parts])]
        for quarter, part in enumerate(parts):
            address = sums + ((first + word) * 4 + quarter) * simd.size
            address.store(address.load(simd.floats) + part)


def _weights_of(b: Stage, table: Value, size: int, leaves: Value) -> list[Value]:
    """The weights of one word of rows, in four vectors."""
    simd = b.simd
    if size in b.isa.byte_lookup_sizes:
        parts = [simd.lookup_bytes(table + byte * size, size, leaves.load(simd.bytes)) for byte in range(4)]
        low = simd.unpack(parts[0], parts[1], 1)
        high = simd.unpack(parts[2], parts[3], 1)
        return [part.view(simd.floats) for pair in zip(low, high, strict=True) for part in simd.unpack(*pair, 2)]
    if b.isa is PORTABLE or size > 32:
        rows = [range(quarter, simd.size, 4) for quarter in range(4)]
        return [b.pack([table.get("f4", leaves.get("u1", row)) for row in quarter]) for quarter in rows]
    return [simd.lookup(table, size, leaves.load(simd.ints) >> 8 * quarter) for quarter in range(4)]


def arrange_weights(b: Builder, tables: Tables, isa: Isa) -> None:
    """In an opened model's tables, split the weights that this CPU looks up by byte into four planes of bytes."""
    saved = b.stack(I32, max(SIZES))
    table = b.variable(tables.section("weights"))
    with b.loop(0, tables["n_groups"]) as index:
        group = tables.record("groups", index)
        size, by_byte = group["size"], sum(isa.byte_lookup_sizes)
        with b.loop(0, group["n_pieces"] * tables["width"]):
            with b.when((size & by_byte).differs(0)):
                with b.loop(0, size) as leaf:
                    saved.put("u4", leaf, table.value.get("u4", leaf))
                with b.loop(0, size) as leaf:
                    for byte in range(4):
                        table.value.put("u1", size * byte + leaf, saved.get("u1", leaf * 4 + byte))
            table.value += size * 4


def check_groups(b: Builder, tables: Tables, require: Require) -> None:
    n_steps, n_weights = b.variable(0), b.variable(0)
    with b.loop(0, tables["n_groups"]) as index:
        group = tables.record("groups", index)
        size, first = group["size"], n_steps.value
        require(
            "groups",
            group["n_pieces"] - 1 < fmt.GROUP_PIECES,
            (size >= 8) & (size <= fmt.PIECE_LEAVES) & (size & size - 1).equals(0),
            (group["n_steps"] - 1 < size) & (group["n_steps"] % 4).equals(0),
            group["first_output"] + tables["width"] <= tables["n_bias"],
        )
        n_steps.value += group["n_pieces"] * group["n_steps"]
        n_weights.value += group["n_pieces"] * size * tables["width"]
        require("groups", n_steps.value <= tables["n_steps"], n_weights.value <= tables["n_weights"])
        with b.loop(0, group["n_pieces"]) as piece, b.loop(0, group["n_steps"]) as leaf:
            step = tables.section("steps").get(fmt.STEP, first + piece * group["n_steps"] + leaf)
            require("steps", step & 255 < b.maximum(leaf, 1), step >> 8 < tables.n_masks)
