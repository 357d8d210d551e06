"""Read a column of Python objects as cells. No Python code runs meanwhile, so nothing can change under it."""

import numpy as np
from llvmlite import ir

from treelr_export.kernel.builder import F64, I64, PTR, Builder, Operand
from treelr_export.kernel.python.binding import BINDING, HEAD, Entry
from treelr_export.kernel.rows.reading import ABSENT_KEY, FLOAT32, FLOAT64, INPUT, INTEGER, NO_VALUE
from treelr_export.kernel.stage import CELL


def emit_read_objects(module: ir.Module) -> Builder:
    """An `INPUT`'s `read`. Its `context` is the binding, and its `data` is a key if the objects are dicts."""
    read_one = _emit_read_object(module)
    b = Builder(module, "read_objects", [PTR, PTR, I64])
    with b.loop(0, b.args[2]) as row:
        b.call(read_one, b.args[0], b.args[1].record(CELL, row).start)
    b.ret()
    return b


def _emit_read_object(module: ir.Module) -> Builder:
    b = Entry(module, "read_object", [PTR, PTR])
    source, cell = b.args[0].record(INPUT), b.args[1].record(CELL)
    b.binding = source["context"].record(BINDING)

    def give(value: Operand, length: Operand) -> None:
        cell["value"], cell["length"] = value, length
        b.ret()

    def give_up(reason: int = 1) -> None:
        source["undecided"] |= reason
        give(0, 0)

    with b.when(cell["value"].equals(NO_VALUE)):
        give(0, 0)
    found = b.variable((source["values"] + cell["value"] * source["stride"]).load(PTR))
    with b.when(source["data"].differs(0)):
        with b.when(~b.is_a(found.value, dict), rarely=True):
            give_up()
        found.value = b.api("PyDict_GetItem", found.value, source["data"])
    item = found.value
    with b.when(item.equals(0)):
        give_up(ABSENT_KEY)

    with b.when(b.is_a(item, str) | b.is_a(item, np.str_)):
        length = b.stack(I64)
        text = b.api("PyUnicode_AsUTF8AndSize", item, length)
        with b.when(text.equals(0), rarely=True):  # it holds a surrogate, which no category does
            b.call(b.binding["PyErr_Clear"])
            give(b.constant([0xFF]).to(I64), 1)
        give(text.to(I64), b.minimum(length.load(I64), 2**31))
    with b.when(b.is_a(item, float) | b.is_a(item, np.float64)):
        give((item + HEAD).get("u8"), FLOAT64)
    with b.when(item.equals(b.binding["none"])):
        give(0, 0)
    with b.when(b.is_a(item, int) | (b.is_a(item, bool) & source["is_text"].equals(0))):
        value, is_too_long = b.integer(item)
        with b.when(~is_too_long):
            give(value, INTEGER)
    with b.when(b.is_a(item, np.float32)):
        give((item + HEAD).get("f4").to(F64).view(I64), FLOAT32)
    for kind, bits in ((np.int64, 64), (np.int32, 32)):
        with b.when(b.is_a(item, kind)):
            give((item + HEAD).load(ir.IntType(bits)).to(I64, signed=True), INTEGER)
    give_up()
    return b
