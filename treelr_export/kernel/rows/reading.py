"""Read a block of one column in place, from wherever the caller keeps it, as numbers or as cells.

An `INPUT` describes the column: an array of numbers with any stride, text as Arrow or onnxruntime lays it out, or
objects that a function of the caller's reads. It may have Arrow's validity bits, and may be dictionary-encoded.
Whatever the kernel cannot be sure to read as Python would, it marks as `undecided`. The scores are then not to be used.
"""

import numpy as np
from llvmlite import ir

from treelr_export.kernel.builder import F64, I64, POINTER, PTR, Builder, Value, scalar_type, vector
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.stage import CELL, Stage
from treelr_export.model.row_plan import MISSING_ID

NUMBER_KINDS = ("f8", "f4", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")
# `ids` is X_int. Text has offsets of 32 or 64 bits, or is in Arrow's string views.
KINDS = (*NUMBER_KINDS, "ids", "text32", "text64", "views", "objects")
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
        ("read", POINTER),  # for objects: `read(input, cells, n_cells)` replaces each index in `value` with its cell
        ("context", POINTER),
        ("spellings", POINTER),  # see `spellings`; or null, if text that is no category is unseen
        ("n_spelling_slots", "u8"),
        ("is_text", "u8"),  # whether the model reads it as categories
        ("all_numbers", "u8"),  # whether the categories are
        ("nan_is_undecided", "u8"),
        ("undecided", "u8"),
    ]
)
# A cell is text if its `length` is below these, and then `value` is its address. A missing value is empty text.
INTEGER, FLOAT64, FLOAT32 = range(2**31 + 1, 2**31 + 4)
NO_VALUE = 2**64 - 1
ABSENT_KEY = 2  # in `undecided`: only a row's dict lacked the column, and the value was read as missing


def emit_read_cells(module: ir.Module, isa: Isa) -> Stage:
    """`read_cells(input)` fills the area `cells`."""
    b = Stage(module, isa, "read_cells", 1)
    source, cells, n_rows = b.args[3].to(PTR).record(INPUT), b.area("cells"), b.job["n_rows"]
    has_codes, first_row = source["codes"].differs(0), b.job["first_row"]
    with b.when(has_codes):
        b.run(b, source["codes"].to(I64))
    validity, first_bit, n_values = source["validity"], source["first_bit"], source["n_values"]
    is_plain = ~has_codes & validity.equals(0) & source["kind"].differs(KINDS.index("objects"))
    with b.when(~is_plain):  # put each row's index in its cell, or NO_VALUE
        for is_coded in b.branches(has_codes):
            with b.loop(0, n_rows) as row:
                cell = cells.record(CELL, row)
                index, is_valid = first_row + row, b.value(1).equals(1)
                if is_coded:
                    is_valid = cell["length"].equals(INTEGER) & (cell["value"] < n_values)
                    index = b.select(is_valid, cell["value"], 0)
                bit = b.variable(is_valid)
                with b.when(validity.differs(0) & (n_values > 0)):
                    bit.value &= _bit(validity, first_bit + index)
                cell["value"] = index | bit.value.to(I64) - 1

    values, stride, data = source["values"], source["stride"], source["data"]
    nothing = b.constant([0, 0])
    for kind in (KINDS[index] for index in b.cases(source["kind"], range(len(KINDS)))):
        if kind == "objects":
            b.call(source["read"], source.start, cells, n_rows)
            continue
        with b.loop(0, n_rows) as row:
            cell = cells.record(CELL, row)
            index = b.select(is_plain, first_row + row, cell["value"])
            is_null = index.equals(NO_VALUE)
            value, length = _cell(b, kind, b.select(is_null, nothing, values + index * stride), data)
            if kind == "u8":
                with b.when(value >= 2**63):
                    source["undecided"] = 1
            cell["value"], cell["length"] = value, length & is_null.to(I64) - 1
    b.ret()
    return b


def _bit(bits: Value, index: Value) -> Value:
    return (bits.get("u1", index >> 3) >> (index & 7) & 1).differs(0)


def _cell(b: Builder, kind: str, address: Value, data: Value) -> tuple[Value, Value]:
    """The `value` and `length` of the item at an address."""
    if kind in ("text32", "text64"):
        start, end = (address.get("u4" if kind == "text32" else "u8", index) for index in (0, 1))
        return (data + start).to(I64), b.minimum(end - start, 2**31)
    if kind == "views":  # up to 12 bytes are in the view itself
        length, text = address.get("u4"), b.variable(address + 4)
        with b.when(length > 12):
            text.value = data.get(POINTER, address.get("u4", 2)) + address.get("u4", 3)
        return text.value.to(I64), length
    if kind == "ids":
        return address.get("i8"), b.select(address.get("i8").differs(MISSING_ID), b.value(INTEGER), 0)
    value = address.load(scalar_type(np.dtype(kind)))
    if value.is_float:
        return value.to(F64).view(I64), b.value(FLOAT64 if kind == "f8" else FLOAT32)
    return value.to(I64, signed=kind[0] == "i"), b.value(INTEGER)


def emit_read_numbers(module: ir.Module, isa: Isa, read_cells: Stage) -> Stage:
    """`read_numbers(input)` fills the area `numbers` with float64, and NaN for a missing value."""
    b = Stage(module, isa, "read_numbers", 1)
    source, numbers, n_rows = b.args[3].to(PTR).record(INPUT), b.area("numbers"), b.job["n_rows"]
    lanes, stride = b.simd.size // 8, source["stride"]
    (numbers + (n_rows - 1) // lanes * b.simd.size).store(b.value(0, b.simd.of(F64)))
    with b.when(source["codes"].differs(0) | (source["kind"] >= len(NUMBER_KINDS))):
        b.run(read_cells, b.args[3])
        with b.loop(0, n_rows) as row:
            cell = b.area("cells").record(CELL, row)
            value, length = cell["value"], cell["length"]
            with b.when(length - 1 < 2**31, rarely=True):
                source["undecided"] = 1
            number = b.select(length.equals(INTEGER), value.to(F64, signed=True), value.view(F64))
            numbers.put("f8", row, b.select(length.differs(0), number, np.nan))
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
            numbers.put("f8", row, (values + row * stride).load(element).to(F64, signed=signed))
    validity, first_bit = source["validity"], source["first_bit"] + b.job["first_row"]
    with b.when(validity.differs(0)), b.loop(0, n_rows) as row:  # all ones is a NaN
        numbers.put("u8", row, numbers.get("u8", row) | _bit(validity, first_bit + row).to(I64) - 1)
    b.ret()
    return b
