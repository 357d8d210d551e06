"""The block engine's first half: from a block of rows to one mask a test, with one bit a row.

    for each band:
        copy its column, and the others in the same 32 bytes of each row, into vectors
        rank each value by a binary search whose cuts are held in registers
        transpose the eight vectors of ranks into eight bit planes
        mask[k] = rank > k, in two operations on the planes' upper and lower four bits
        bytes[group] ^= the bits of eight set tests, looked up by rank
    transpose each group's bytes into its eight masks

Row `r` of the block is in word `r // size` of the eight, where `size` is the bytes in a vector. Within a word, byte
`4 * i + q` holds lane `i` of its quarter `q`, and bit `w` of a mask's byte belongs to word `w`.
"""

from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import Any

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import F32, F64, I8, I32, I64, Record, Value, Variable, vector
from treelr_export.kernel.emit.state import TILE_BYTES, Stage, is_missing
from treelr_export.kernel.isa import Isa


def emit_masks(module: Any, isa: Isa, item: int) -> Stage:
    """The stage for input of `item` bytes a value."""
    b = Stage(module, isa, f"masks{item}")
    size, masks, tile_columns = b.simd.size, b.area("masks"), TILE_BYTES // item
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
        places = [masks + (first + test) * size for test in range(8)]
        for place, bits in zip(places, b.simd.transpose_bits([own.load(b.simd.ints) for own in places]), strict=True):
            place.store(bits)
    b.ret()
    return b


def _load_tile(b: Stage, first_column: Value, item: int) -> None:
    """Whole vectors of rows by shuffles where either axis is contiguous, and the rest one value at a time."""
    size, lanes, tile_columns = b.simd.size, b.simd.size // item, TILE_BYTES // item
    row_stride, column_stride, n_rows = b.job["row_stride"], b.job["column_stride"], b.job["n_rows"]
    x, columns = b.job["x"] + first_column * column_stride, b.area("columns")
    n_columns, whole = b.minimum(b.tables["n_columns"], tile_columns), n_rows // lanes * lanes
    done = b.variable(0)

    def place(column: Value | int, row: Value) -> Value:
        return columns + column * (b.isa.block_rows * item) + row * item

    for by_rows in b.branches(column_stride.equals(item) & n_columns.equals(tile_columns)):
        if by_rows:
            with b.loop(0, whole, lanes) as row:
                start = x + row * row_stride
                parts = [(start + row_stride * lane).load(vector(I8, TILE_BYTES)) for lane in range(lanes)]
                turned = [values for half in (0, 16) for values in _turn(b, parts, half, item)]
                for column, values in enumerate(turned):
                    place(column, row).store(values)
            done.value = whole
        else:
            with b.when(row_stride.equals(item)):
                with b.loop(0, n_columns) as own, b.loop(0, whole, lanes) as row:
                    place(own, row).store((x + own * column_stride + row * item).load(b.simd.bytes))
                done.value = whole
    with b.loop(0, n_columns) as own:
        with b.loop(done.value, b.n_words * size, lanes) as row:
            place(own, row).store(b.value(0, b.simd.bytes))
        with b.loop(done.value, n_rows) as row:
            place(own, row).store((x + own * column_stride + row * row_stride).load(I32 if item == 4 else I64))


def _turn(b: Stage, rows: Sequence[Value], start: int, item: int) -> Sequence[Value]:
    """A vector for each column in the 16 bytes from `start` of these rows."""
    n_columns, vectors = 16 // item, []
    for column in range(n_columns):
        own = rows[column::n_columns]
        first, second = (
            (own[0], own[0]) if len(own) == 1 else (b.concat(own[: len(own) // 2]), b.concat(own[len(own) // 2 :]))
        )
        vectors.append(
            b.shuffle(first, second, [TILE_BYTES * row + start + byte for row in range(len(own)) for byte in range(16)])
        )
    return b.simd.transpose_fours(vectors) if item == 4 else b.simd.unpack(vectors[0], vectors[1], 8)


def _rank(b: Stage, band: Record, column: Value, item: int) -> None:
    """Level k of the search sets bit k, in one masked operation, so a rank comes out with its bits reversed."""
    simd, size = b.simd, b.simd.size
    floats, ints = (simd.of(F32), simd.of(I32)) if item == 4 else (simd.of(F64), simd.of(I64))
    levels, n_levels = b.tables.section("cuts") + band["first_cut"] * item, band["n_levels"]
    one = (b.tables["item_size"] // item).to(ints.element)  # LLVM turns a constant into three operations

    def search(values: Sequence[Value], nodes: Sequence[Variable], level: int) -> None:
        table = levels + 2**level * item
        for x, node in zip(values, nodes, strict=True):
            cut = simd.lookup(table, 2**level, node.value) if level else table.get(f"f{item}")
            node.value = b.select(x > cut, node.value | one << level, node.value)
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
            parts = (part << 8 * q for q, part in enumerate(quarters[4 * word : 4 * word + 4]))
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
    size, ints, ladder = b.simd.size, b.simd.ints, b.area("ladder")
    planes = b.simd.transpose_bits([(b.area("ranks") + word * size).load(ints) for word in range(8)])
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
        same, above = (ladder + high * size).load(ints), (ladder + (high + 1) * size).load(ints)
        for low in range(16):
            test = high * 16 + low
            excluded = missing & (missing_left + test * 4).load(I32)
            (masks + test * size).store((above | (same & above_low[low])) & ~excluded)


def _add_set_bytes(b: Stage, band: Record) -> None:
    """Until the last band, a group's eight masks hold its eight words of bytes."""
    simd, masks = b.simd, b.area("masks") + b.tables.first_set_mask * b.simd.size
    for n_levels in b.cases(band["n_levels"], (5, 6, 8)):
        with b.loop(0, band["n_sets"]) as own, b.loop(0, b.n_words) as word:
            entry = band["first_set"] + own
            table, ranks = b.tables.record("sets", entry).start, (b.area("ranks") + word * simd.size).load(simd.bytes)
            found = simd.lookup_bytes(table, 2**n_levels, ranks)
            if n_levels < 8:
                found = b.select(ranks < fmt.MISSING_RANK, found, (table + fmt.MISSING_RANK).load(I8))
            place = masks + (b.tables.section("set_groups").get("u4", entry) * 8 + word) * simd.size
            place.store(place.load(simd.bytes) ^ found)
