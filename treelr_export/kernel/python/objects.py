"""Read a column of Python objects as cells. No Python code runs meanwhile, so nothing can change under it."""

import numpy as np
from llvmlite import ir

from treelr_export.kernel.builder import F64, I64, PTR, Builder, Operand
from treelr_export.kernel.python.binding import BINDING, HEAD, Entry
from treelr_export.kernel.rows.passes import FLOAT32, FLOAT64, INTEGER
from treelr_export.kernel.rows.reading import ABSENT_KEY, INPUT, NO_VALUE


def emit_read_objects(module: ir.Module) -> Builder:
    """An `INPUT`'s `read`. Its `context` is the binding, and its `data` is a key if the objects are dicts."""
    read_one = _emit_read_object(module)
    b = Builder(module, "read_objects", [PTR, PTR, PTR, I64])
    with b.loop(0, b.args[3]) as row:
        b.call(read_one, b.args[0], b.args[1] + row * 8, b.args[2] + row * 4)
    b.ret()
    return b


def _emit_read_object(module: ir.Module) -> Builder:
    b = Entry(module, "read_object", [PTR, PTR, PTR])
    source, index = b.args[0].record(INPUT), b.args[1].get("u8")
    b.binding = source["context"].record(BINDING)

    def give(value: Operand, length: Operand) -> None:
        b.args[1].put("u8", 0, value)
        b.args[2].put("u4", 0, length)
        b.ret()

    def give_up(reason: int = 1) -> None:
        source["undecided"] |= reason
        give(0, 0)

    with b.when(index.equals(NO_VALUE)):
        give(0, 0)
    found = b.variable((source["values"] + index * source["stride"]).load(PTR))
    with b.when(source["data"].differs(0)):
        with b.when(~b.is_a(found.value, dict), rarely=True):
            give_up()
        found.value = b.item(found.value, source["data"])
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
