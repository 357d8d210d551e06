"""Read a block of one column in place, from wherever the caller keeps it, as numbers or as cells.

An `INPUT` describes the column: an array of numbers with any stride, text as Arrow or onnxruntime lays it out, or
objects that a function of the caller's reads. It may have Arrow's validity bits, and may be dictionary-encoded.
Whatever the kernel cannot be sure to read as Python would, it marks as `undecided`. The scores are then not to be used.
"""

import numpy as np
from llvmlite import ir

from treelr_export.kernel.builder import F64, I32, I64, POINTER, PTR, Builder, Record, Value, scalar_type, vector
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.rows.passes import FLOAT32, FLOAT64, INTEGER, CellStage
from treelr_export.kernel.stage import CACHE_LINE, Stage
from treelr_export.model.row_plan import MISSING_ID

NUMBER_KINDS = ("f8", "f4", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")
# `ids` is X_int. Text has offsets of 32 or 64 bits, or is in Arrow's string views.
KINDS = (*NUMBER_KINDS, "ids", "text32", "text64", "views", "objects")
_TEXT_STRIDES = {"text32": 4, "text64": 8, "views": 16}
STRIDES = {kind: np.dtype(kind).itemsize for kind in NUMBER_KINDS} | _TEXT_STRIDES  # of an Arrow array
_VECTOR_KINDS = ("f8", "f4", "i8", "i4")
INPUT = np.dtype(
    [
        ("kind", "u8"),
        ("values", POINTER),
        ("stride", "i8"),
        ("data", POINTER),  # the bytes of text, the addresses of the views' buffers, or anything for `read`
        ("validity", POINTER),  # a bit for each value, from `first_bit` on; or null
        ("first_bit", "u8"),
        ("n_values", "u8"),
        ("codes", POINTER),  # the INPUT of each row's index into the values; or null
        ("read", POINTER),  # for objects: `read(input, values, lengths, n)` turns indices into cells
        ("context", POINTER),
        ("spellings", POINTER),  # see `spellings`; or null, if text that is no category is unseen
        ("n_spelling_slots", "u8"),
        ("is_text", "u8"),  # whether the model reads it as categories
        ("all_numbers", "u8"),  # whether the categories are
        ("nan_is_undecided", "u8"),
        ("undecided", "u8"),
    ]
)
NO_VALUE = 2**64 - 1
ABSENT_KEY = 2  # in `undecided`: only a row's dict lacked the column, and the value was read as missing


def emit_read_cells(module: ir.Module, isa: Isa) -> Stage:
    """`read_cells(input)` fills the block's cells."""
    b = CellStage(module, isa, "read_cells", 1)
    source = b.args[3].to(PTR).record(INPUT)
    has_codes, is_objects = source["codes"].differs(0), source["kind"].equals(KINDS.index("objects"))
    with b.when(has_codes):
        b.run(b, source["codes"].to(I64))
    for by_index in b.branches(has_codes | is_objects):
        if by_index:
            _write_indices(b, source)
        for kind in (KINDS[index] for index in b.cases(source["kind"], range(len(KINDS) - (not by_index)))):
            if kind == "objects":
                b.call(source["read"], source.start, b.values.start, b.lengths.start, b.n_rows)
            else:
                _read_items(b, source, kind, by_index)
        if not by_index:
            with b.when(source["validity"].differs(0)):
                _copy_validity(b, source)
                with b.vectors() as row:
                    b.lengths.store(row, b.select(b.bits("valid", row), b.lengths.load(row), 0))
    b.lengths.store(b.n_rows, 0)
    with b.when(source["kind"].equals(KINDS.index("views"))):
        with b.vectors() as row:
            b.mark(row, b.lengths.load(row) > 12)
        with b.marked() as row:  # longer text is not in the view itself
            view = b.values[row].to(PTR)
            b.values[row] = (source["data"].get(POINTER, view.get("u4", 1)) + view.get("u4", 2)).to(I64)
    b.ret()
    return b


def prefetch_block(b: Stage, source: Record) -> None:
    """Start to fetch a column's block. The CPU does not foresee reads that move among so many columns."""
    stride, n_rows, kind = source["stride"], b.job["n_rows"], source["kind"]
    first = source["values"] + b.job["first_row"] * stride

    def prefetch(start: Value, n_bytes: Value) -> None:
        with b.loop(0, b.minimum(n_bytes, 16 * n_rows), CACHE_LINE) as at:
            (start + at).prefetch()

    with b.when(source["codes"].equals(0) & (stride <= 16)):
        prefetch(first, n_rows * stride)
        for name, offset in (("text32", "u4"), ("text64", "u8")):
            with b.when(kind.equals(KINDS.index(name))):
                prefetch(source["data"] + first.get(offset), first.get(offset, n_rows) - first.get(offset))


def _write_indices(b: CellStage, source: Record) -> None:
    """Put each row's index among the values in its cell's `value`, or NO_VALUE. The cells hold any codes."""
    validity, first_bit, n_values = source["validity"], source["first_bit"], source["n_values"]
    first_row = b.job["first_row"]
    for is_coded in b.branches(source["codes"].differs(0)):
        with b.loop(0, b.n_rows) as row:
            index, is_valid = first_row + row, b.value(1).equals(1)
            if is_coded:
                is_valid = b.lengths[row].equals(INTEGER) & (b.values[row] < n_values)
                index = b.values[row] & 0 - is_valid.to(I64)
            bit = b.variable(is_valid)
            with b.when(validity.differs(0) & (n_values > 0)):
                bit.value &= _bit(validity, first_bit + index)
            b.values[row] = index | bit.value.to(I64) - 1


def _read_items(b: CellStage, source: Record, kind: str, by_index: bool) -> None:
    items, stride, data, done = source["values"], source["stride"], source["data"], b.value(0)
    first = items + b.job["first_row"] * stride
    if kind in _TEXT_STRIDES and not by_index:
        done = b.select(stride.equals(_TEXT_STRIDES[kind]), b.n_rows // b.lanes * b.lanes, 0)
        with b.loop(0, done, b.lanes) as row:
            _read_text_vector(b, kind, row, first + row * _TEXT_STRIDES[kind], data)
    with b.loop(done, b.n_rows) as row:
        address, kept = first + row * stride, b.value(-1)
        if by_index:
            is_null = b.values[row].equals(NO_VALUE)
            address, kept = b.select(is_null, b.constant([0, 0]), items + b.values[row] * stride), is_null.to(I64) - 1
        value, length = _cell(b, kind, address, data)
        if kind == "u8":
            with b.when(value >= 2**63):
                source["undecided"] = 1
        b.values[row], b.lengths[row] = value, length & kept


def _read_text_vector(b: CellStage, kind: str, row: Value, address: Value, data: Value) -> None:
    if kind == "views":
        offsets = Value(b, vector(I64, b.lanes)([16 * lane + 4 for lane in range(b.lanes)]))
        b.values.store(row, offsets + address.to(I64))
        b.lengths.store(row, b.fields(address, I32, 4)[0])
        return
    size = _TEXT_STRIDES[kind]
    start, end = ((address + at).load(vector(ir.IntType(8 * size), b.lanes)) for at in (0, size))
    b.values.store(row, start.to(I64) + data.to(I64))
    b.lengths.store(row, b.minimum(end - start, 2**31))


def _copy_validity(b: Stage, source: Record) -> None:
    """Fill the area `valid` with the block's bits."""
    validity, first = source["validity"], source["first_bit"] + b.job["first_row"]
    last_byte = (first + b.job["n_rows"] - 1) // 8
    with b.loop(first // 8, last_byte + 1) as at:
        two_bytes = validity.get("u1", at) | validity.get("u1", b.minimum(at + 1, last_byte)) << 8
        b.area("valid").put("u1", at - first // 8, two_bytes >> first % 8)


def _bit(bits: Value, index: Value) -> Value:
    return (bits.get("u1", index >> 3) >> (index & 7) & 1).differs(0)


def _cell(b: Builder, kind: str, address: Value, data: Value) -> tuple[Value, Value]:
    """The `value` and `length` of the item at an address."""
    if kind in ("text32", "text64"):
        start, end = (address.get("u4" if kind == "text32" else "u8", index) for index in (0, 1))
        return (data + start).to(I64), b.minimum(end - start, 2**31)
    if kind == "views":
        return address.to(I64) + 4, address.get("u4")
    if kind == "ids":
        return address.get("i8"), b.select(address.get("i8").differs(MISSING_ID), b.value(INTEGER), 0)
    value = address.load(scalar_type(np.dtype(kind)))
    if value.is_float:
        return value.to(F64).view(I64), b.value(FLOAT64 if kind == "f8" else FLOAT32)
    return value.to(I64, signed=kind[0] == "i"), b.value(INTEGER)


def emit_read_numbers(module: ir.Module, isa: Isa, read_cells: Stage) -> Stage:
    """`read_numbers(input)` fills the area `numbers` with float64, and NaN for a missing value."""
    b = CellStage(module, isa, "read_numbers", 1)
    source, numbers, n_rows = b.args[3].to(PTR).record(INPUT), b.area("numbers"), b.job["n_rows"]
    lanes, stride = b.simd.size // 8, source["stride"]
    (numbers + (n_rows - 1) // lanes * b.simd.size).store(b.value(0, b.simd.of(F64)))

    def put(row: Value, number: Value) -> None:
        for is_alone in b.branches(n_rows.equals(1)):  # see `PerRow.fill_from`
            (numbers + row * 8).store(b.splat(number, lanes) if is_alone else number)

    with b.when(source["codes"].differs(0) | (source["kind"] >= len(NUMBER_KINDS))):
        b.run(read_cells, b.args[3])
        with b.loop(0, n_rows) as row:
            value, length = b.values[row], b.lengths[row]
            with b.when(length - 1 < 2**31, rarely=True):
                source["undecided"] = 1
            number = b.select(length.equals(INTEGER), value.to(F64, signed=True), value.view(F64))
            put(row, b.select(length.differs(0), number, np.nan))
        b.ret()

    values = source["values"] + b.job["first_row"] * stride
    for kind in (KINDS[index] for index in b.cases(source["kind"], range(len(NUMBER_KINDS)))):
        element, size, signed = scalar_type(np.dtype(kind)), np.dtype(kind).itemsize, kind[0] == "i"
        n_vector_rows = b.value(0)
        if kind in _VECTOR_KINDS:
            n_vector_rows = b.select(stride.equals(size), n_rows // lanes * lanes, 0)
            with b.loop(0, n_vector_rows, lanes) as row:
                (numbers + row * 8).store((values + row * size).load(vector(element, lanes)).to(F64, signed=signed))
        with b.loop(n_vector_rows, n_rows) as row:
            put(row, (values + row * stride).load(element).to(F64, signed=signed))
    with b.when(source["validity"].differs(0)):
        _copy_validity(b, source)
        with b.vectors() as row:
            (numbers + row * 8).store(
                b.select(b.bits("valid", row), (numbers + row * 8).load(vector(F64, b.lanes)), np.nan)
            )
    b.ret()
    return b
