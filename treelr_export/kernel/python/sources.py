"""Fill in an `INPUT` from a column's *source*, which is one of:

    a 1-D ndarray or a list
    a pair of capsules, from `__arrow_c_array__`
    a pair (codes, values) of those: an ndarray of indices, negative for missing, and the values that they point at
    an int: that child of `rows`, which is such a pair of capsules for a record batch
    a str: that key of `rows`, which is a dict or a list of dicts

Anything else, and any type of value that the kernel does not read, counts as a column of no rows.
"""

import numpy as np
from llvmlite import ir

from treelr_export.kernel.builder import I64, POINTER, PTR, Builder, Record, Value
from treelr_export.kernel.python.binding import ARRAY, BINDING, DTYPE, LIST, Entry
from treelr_export.kernel.python.objects import emit_read_objects
from treelr_export.kernel.rows.reading import INPUT, KINDS, NUMBER_KINDS, STRIDES

# The Arrow C data interface.
ARROW_SCHEMA = np.dtype(
    [
        *((name, POINTER) for name in ("format", "name", "metadata")),
        *((name, "u8") for name in ("flags", "n_children")),
        *((name, POINTER) for name in ("children", "dictionary", "release", "private")),
    ]
)
ARROW_ARRAY = np.dtype(
    [
        *((name, "u8") for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
        *((name, POINTER) for name in ("buffers", "children", "dictionary", "release", "private")),
    ]
)
_ARROW_FORMATS = dict(zip("gflisc" + "LISC", NUMBER_KINDS, strict=True)) | {"u": "text32", "U": "text64", "vu": "views"}
_NUMPY_KINDS = {dtype.num: dtype.str[1:] for dtype in map(np.dtype, "bhilqBHILQfd")}
_NUMPY_KINDS |= {np.dtype(bool).num: "u1", np.dtype(object).num: "objects"}
_UNKNOWN = len(KINDS)
_FAILED = 2**63  # added to a number of values, which is otherwise lower


def emit_describe(module: ir.Module) -> Builder:
    """`describe(binding, input, source, rows, room for the codes' input)` gives the number of rows."""
    describe_values = _emit_describe_values(module)
    b = Builder(module, "describe", [PTR] * 5, I64)
    n_rows = b.call(describe_values, *b.args)
    b.ret(b.select(n_rows < _FAILED, n_rows, 0))
    return b


def _emit_describe_values(module: ir.Module) -> Builder:
    read_objects, arrow = emit_read_objects(module), _emit_describe_arrow(module)
    b = Entry(module, "describe_values", [PTR] * 5, I64)
    b.binding, column, (source, rows, codes) = b.args[0].record(BINDING), b.args[1].record(INPUT), b.args[2:]
    column["read"], column["context"] = b.address_of(read_objects), b.binding.start

    def objects(items: Value, n_values: Value | int) -> None:
        column["kind"], column["values"], column["stride"] = KINDS.index("objects"), items, 8
        _return_length(b, column, n_values)

    with b.when(b.is_a(source, str)):
        with b.when(b.is_a(rows, list)):
            column["data"] = source
            objects(rows.record(LIST)["items"], rows.record(LIST)["length"])
        value = b.item(rows, source)  # now, so that all the row's values are fetched side by side
        for offset in (0, 56):
            (value + offset).prefetch()
        codes.store(value)
        objects(codes, 1)
    with b.when(b.is_a(source, list)):
        objects(source.record(LIST)["items"], source.record(LIST)["length"])
    with b.when(b.is_a(source, np.ndarray)):
        _describe_ndarray(b, column, source.record(ARRAY))
    with b.when(b.is_a(source, int)):
        index, (schema, array) = b.integer(source)[0], _in_capsules(b, rows)
        with b.when(index < array["n_children"]):
            children = (parent["children"].get(POINTER, index) for parent in (schema, array))
            b.ret(b.call(arrow, column.start, *children, array["offset"], codes))
    with b.when(b.is_a(source, tuple)):
        first, second = _pair(source)
        with b.when(~b.is_a(first, np.ndarray)):
            schema, array = _in_capsules(b, source)
            b.ret(b.call(arrow, column.start, schema.start, array.start, 0, codes))
        with b.when(codes.differs(0)):
            null = b.value(0, PTR)
            n_values = b.call(b, b.binding.start, column.start, second, rows, null)
            _start_codes(b, column, codes)
            b.ret(b.call(b, b.binding.start, codes, first, rows, null) | n_values & _FAILED)
    b.ret(_FAILED)
    return b


def _pair(items: Value) -> list[Value]:
    return [(items + tuple.__basicsize__).get(POINTER, index) for index in (0, 1)]


def _in_capsules(b: Entry, capsules: Value) -> tuple[Record, Record]:
    schema, array = _pair(capsules)
    return (
        b.api("PyCapsule_GetPointer", schema, b.constant("arrow_schema")).record(ARROW_SCHEMA),
        b.api("PyCapsule_GetPointer", array, b.constant("arrow_array")).record(ARROW_ARRAY),
    )


def _return_length(b: Builder, column: Record, n_values: Value | int) -> None:
    column["n_values"] = n_values
    b.ret(n_values)


def _start_codes(b: Builder, column: Record, codes: Value) -> None:
    column["codes"] = codes
    for at in range(0, INPUT.itemsize, 8):
        (codes + at).store(b.value(0))


def _describe_ndarray(b: Builder, column: Record, array: Record) -> None:
    dtype, n_numbers = array["dtype"].record(DTYPE), max(_NUMPY_KINDS) + 2
    kinds = [KINDS.index(_NUMPY_KINDS[number]) if number in _NUMPY_KINDS else _UNKNOWN for number in range(n_numbers)]
    kind = b.constant(kinds).get("u8", b.minimum(dtype["number"], n_numbers - 1))
    is_boolean_text = dtype["number"].equals(np.dtype(bool).num) & column["is_text"].differs(0)
    with b.when(
        array["ndim"].equals(1) & kind.differs(_UNKNOWN) & dtype["byte_order"].differs(ord(">")) & ~is_boolean_text
    ):
        stays_ids = column["kind"].equals(KINDS.index("ids")) & kind.equals(KINDS.index("i8"))
        column["kind"] = b.select(stays_ids, column["kind"], kind)
        column["values"], column["stride"] = array["data"], array["strides"].get("i8")
        _return_length(b, column, array["shape"].get("i8"))


def _emit_describe_arrow(module: ir.Module) -> Builder:
    """`describe_arrow(input, schema, array, rows to skip, room for the codes' input)`."""
    buffers = _emit_describe_buffers(module)
    b = Builder(module, "describe_arrow", [PTR, PTR, PTR, I64, PTR], I64)
    column, schema, array = b.args[0].record(INPUT), b.args[1].record(ARROW_SCHEMA), b.args[2].record(ARROW_ARRAY)
    skipped, codes = b.args[3:]
    with b.when(schema["dictionary"].equals(0)):
        b.ret(b.call(buffers, *b.args[:4]))
    with b.when(codes.equals(0)):
        b.ret(_FAILED)
    n_values = b.call(b, column.start, schema["dictionary"], array["dictionary"], 0, b.value(0, PTR))
    _start_codes(b, column, codes)
    b.ret(b.call(buffers, codes, schema.start, array.start, skipped) | n_values & _FAILED)
    return b


def _emit_describe_buffers(module: ir.Module) -> Builder:
    b = Builder(module, "describe_buffers", [PTR, PTR, PTR, I64], I64)
    column, schema, array = b.args[0].record(INPUT), b.args[1].record(ARROW_SCHEMA), b.args[2].record(ARROW_ARRAY)
    skipped = b.args[3]
    text = schema["format"]
    letters = b.variable(text.get("u2"))
    with b.when(text.get("u1", 1).differs(0)):
        letters.value |= text.get("u1", 2) << 16
    column["kind"] = _UNKNOWN
    for name, kind in _ARROW_FORMATS.items():
        with b.when(letters.value.equals(int.from_bytes(name.encode(), "little"))):
            column["kind"], column["stride"] = KINDS.index(kind), STRIDES[kind]
    with b.when(column["kind"].equals(_UNKNOWN)):
        b.ret(_FAILED)
    buffers, offset = array["buffers"], array["offset"] + skipped
    column["validity"] = b.select(array["null_count"].differs(0), buffers.get(POINTER, 0), 0)
    column["values"], column["first_bit"] = buffers.get(POINTER, 1) + offset * column["stride"], offset
    with b.when(column["kind"] >= len(NUMBER_KINDS)):
        column["data"] = b.select(column["kind"].equals(KINDS.index("views")), buffers + 16, buffers.get(POINTER, 2))
    _return_length(b, column, array["length"] - skipped)
    return b
