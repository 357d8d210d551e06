"""The block engine's first half: from a block of rows to one mask a test, with one bit a row.

    for each band:
        copy its column, and the others in the same 32 bytes of each row, into vectors
        rank each value by a binary search whose thresholds are held in registers
        transpose the eight vectors of ranks into eight bit planes
        mask[k] = rank > k, in two operations on the planes' upper and lower four bits
        bytes[group] ^= the bits of eight set tests, looked up by rank
    transpose each group's bytes into its eight masks

Row `r` of the block is in word `r // size` of the eight, where `size` is the bytes in a vector. Within a word, byte
`4 * i + q` holds lane `i` of its quarter `q`, and bit `w` of a mask's byte belongs to word `w`. In a block of
one word, so does bit 7.
"""

from collections.abc import Sequence
from functools import reduce
from operator import and_, or_

from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import F32, F64, I8, I32, I64, Builder, Record, Value, Variable, vector
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.stage import TILE_BYTES, Require, Stage, Tables, is_missing


def emit_masks(module: ir.Module, isa: Isa, item: int) -> Stage:
    """The stage for input of `item` bytes a value."""
    b = Stage(module, isa, f"masks{item}")
    size = b.simd.size
    masks = b.area("masks")
    tile_columns = TILE_BYTES // item
    zeros = b.value(0, b.simd.ints)
    (masks + fmt.ZEROS * size).store(zeros)
    (masks + fmt.ONES * size).store(~zeros)
    with b.loop(b.tables.first_set_mask, b.tables.n_masks) as mask:
        (masks + mask * size).store(zeros)

    tile, n_columns = b.variable(-tile_columns), b.tables["n_columns"]
    with b.loop(0, b.tables["n_bands"]) as index:
        band = b.tables.record("bands", index)
        with b.when(band["column"] - tile.value >= tile_columns):
            tile.value = b.minimum(band["column"], b.maximum(n_columns, tile_columns) - tile_columns)
            _load_tile(b, tile.value, item)
        _rank(b, band, b.area("columns") + (band["column"] - tile.value) * (isa.block_rows * item), item)
        with b.when(band["n_tests"] > 0):
            _threshold_masks(b, band)
        _add_set_bytes(b, band)
    with b.loop(b.tables.first_set_mask, b.tables.n_masks, 8) as first:
        addresses = [masks + (first + test) * size for test in range(8)]
        for address, bits in zip(addresses, _planes(b, addresses[0]), strict=True):
            address.store(bits)
    b.ret()
    return b


def _planes(b: Stage, words: Value) -> list[Value]:
    """The bit planes of eight words of bytes."""
    last = b.select(b.n_words > 1, b.value(7), 0)
    return b.simd.transpose_bits([(words + word * b.simd.size).load(b.simd.ints) for word in (*range(7), last)])


def _load_tile(b: Stage, first_column: Value, item: int) -> None:
    """Whole vectors of rows by shuffles where either axis is contiguous, and the rest one value at a time."""
    size = b.simd.size
    lanes = b.simd.size // item
    tile_columns = TILE_BYTES // item
    row_stride = b.job["row_stride"]
    column_stride = b.job["column_stride"]
    n_rows = b.job["n_rows"]
    x, columns = b.job["x"] + first_column * column_stride, b.area("columns")
    n_columns = b.minimum(b.tables["n_columns"], tile_columns)
    n_vector_rows = n_rows // lanes * lanes
    done = b.variable(0)

    def address(column: Value | int, row: Value) -> Value:
        return columns + column * (b.isa.block_rows * item) + row * item

    for by_rows in b.branches(column_stride.equals(item) & n_columns.equals(tile_columns)):
        if by_rows:
            with b.loop(0, n_vector_rows, lanes) as row:
                start = x + row * row_stride
                parts = [(start + row_stride * lane).load(vector(I8, TILE_BYTES)) for lane in range(lanes)]
                transposed = [values for half in (0, 16) for values in _transpose_rows(b, parts, half, item)]
                for index, values in enumerate(transposed):
                    address(index, row).store(values)
            done.value = n_vector_rows
        else:
            with b.when(row_stride.equals(item)):
                with b.loop(0, n_columns) as column, b.loop(0, n_vector_rows, lanes) as row:
                    address(column, row).store((x + column * column_stride + row * item).load(b.simd.bytes))
                done.value = n_vector_rows
    with b.loop(0, n_columns) as column:
        with b.loop(done.value, b.n_words * size, lanes) as row:
            address(column, row).store(b.value(0, b.simd.bytes))
        with b.loop(done.value, n_rows) as row:
            address(column, row).store((x + column * column_stride + row * row_stride).load(I32 if item == 4 else I64))


def _transpose_rows(b: Stage, rows: Sequence[Value], start: int, item: int) -> Sequence[Value]:
    """A vector for each column in the 16 bytes from `start` of these rows."""
    n_columns, vectors = 16 // item, []
    for column in range(n_columns):
        selected = rows[column::n_columns]
        if len(selected) == 1:
            first = second = selected[0]
        else:
            first = b.concat(selected[: len(selected) // 2])
            second = b.concat(selected[len(selected) // 2 :])
        picks = [TILE_BYTES * row + start + byte for row in range(len(selected)) for byte in range(16)]
        vectors.append(b.shuffle(first, second, picks))
    return b.simd.transpose_fours(vectors) if item == 4 else b.simd.unpack(vectors[0], vectors[1], 8)


def _rank(b: Stage, band: Record, column: Value, item: int) -> None:
    """Level k of the search sets bit k, in one masked operation, so a rank comes out with its bits reversed."""
    simd, size = b.simd, b.simd.size
    floats, ints = (simd.of(F32), simd.of(I32)) if item == 4 else (simd.of(F64), simd.of(I64))
    levels = b.tables.section("thresholds") + band["first_threshold"] * item
    n_levels = band["n_levels"]
    one = (b.tables["item_size"] // item).to(ints.element)  # LLVM turns a constant into three operations

    def search(values: Sequence[Value], nodes: Sequence[Variable], level: int) -> None:
        table = levels + 2**level * item
        for x, node in zip(values, nodes, strict=True):
            threshold = simd.lookup(table, 2**level, node.value) if level else table.get(f"f{item}")
            node.value = b.select(x > threshold, node.value | one << level, node.value)
        if level < 7:
            with b.when(n_levels > level + 1):
                search(values, nodes, level + 1)

    def rank_words(first: Value, n_words: int) -> None:
        values = [(column + (first * item + part) * size).load(floats) for part in range(n_words * item)]
        missing = b.splat(one * fmt.MISSING_RANK, ints.count)
        nodes = [b.variable(b.select(is_missing(band, x), missing, 0)) for x in values]
        search(values, nodes, 0)
        ranks = [node.value for node in nodes]
        quarters = ranks if item == 4 else [b.concat(ranks[at : at + 2]).to(I32) for at in range(0, len(ranks), 2)]
        for word in range(n_words):
            parts = (part << 8 * quarter for quarter, part in enumerate(quarters[4 * word : 4 * word + 4]))
            (b.area("ranks") + (first + word) * size).store(reduce(or_, parts))

    # Each level waits for the last, so eight vectors are searched side by side.
    for first, n_words in b.words(8 // item):
        rank_words(first, n_words)


def _at_least(b: Stage, planes: Sequence[Value]) -> list[Value]:
    """For k from 0 to 2 ** len(planes), the rows whose number in these bit planes is at least k."""
    zeros = b.value(0, b.simd.ints)
    ladder = [~zeros]
    for plane in planes:
        ladder = [plane | rung for rung in ladder] + [plane & rung for rung in ladder]
    return [*ladder, zeros]


def _threshold_masks(b: Stage, band: Record) -> None:
    size = b.simd.size
    ints = b.simd.ints
    ladder = b.area("ladder")
    planes = _planes(b, b.area("ranks"))
    missing = reduce(and_, planes)
    for bit, plane in enumerate(planes):  # put the bits back in order, with zeros above them
        (ladder + bit * size).store(b.value(0, ints))
        (ladder + (8 + bit) * size).store(plane)
    planes = [(ladder + (7 + band["n_levels"] - bit) * size).load(ints) for bit in range(8)]
    for step, rung in enumerate(_at_least(b, planes[4:])):
        (ladder + step * size).store(rung)
    above_low = _at_least(b, planes[:4])[1:]
    masks = b.area("masks") + band["first_mask"] * size
    missing_left = b.tables.section("missing_left") + band["first_mask"] * 4
    with b.loop(0, (band["n_tests"] + 15) // 16) as high:
        same = (ladder + high * size).load(ints)
        above = (ladder + (high + 1) * size).load(ints)
        for low in range(16):
            test = high * 16 + low
            excluded = missing & (missing_left + test * 4).load(I32)
            (masks + test * size).store((above | (same & above_low[low])) & ~excluded)


def _add_set_bytes(b: Stage, band: Record) -> None:
    """Until the last band, a group's eight masks hold its eight words of bytes."""
    simd = b.simd
    masks = b.area("masks") + b.tables.first_set_mask * b.simd.size
    for n_levels in b.cases(band["n_levels"], (5, 6, 8)):
        with b.loop(0, band["n_sets"]) as index, b.loop(0, b.n_words) as word:
            entry = band["first_set"] + index
            table = b.tables.record("sets", entry).start
            ranks = (b.area("ranks") + word * simd.size).load(simd.bytes)
            bits = simd.lookup_bytes(table, 2**n_levels, ranks)
            if n_levels < 8:
                bits = b.select(ranks < fmt.MISSING_RANK, bits, (table + fmt.MISSING_RANK).load(I8))
            address = masks + (b.tables.section("set_groups").get("u4", entry) * 8 + word) * simd.size
            address.store(address.load(simd.bytes) ^ bits)


def check_bands(b: Builder, tables: Tables, require: Require) -> None:
    n_sets = b.variable(0)
    with b.loop(0, tables["n_bands"]) as index:
        band = tables.record("bands", index)
        require("bands", band["n_levels"] - 1 < 8)
        n_stored = b.maximum(1 << band["n_levels"], 16)
        n_sets.value += band["n_sets"]
        require(
            "bands",
            band["column"] < tables["n_columns"],
            (band["first_threshold"] + n_stored) * tables["item_size"] <= tables["n_thresholds"] * 4,
            band["n_tests"] <= fmt.BAND_THRESHOLDS,
            band["first_mask"] + band["n_tests"] <= tables["n_missing_left"],
            band["first_set"] + band["n_sets"] <= tables["n_sets"],
            n_sets.value <= tables["n_sets"],
        )
    require("sets", tables["n_sets"].equals(tables["n_set_groups"]))
    with b.loop(0, tables["n_sets"]) as index:
        require("sets", tables.section("set_groups").get("u4", index) < tables["n_mask_groups"])
