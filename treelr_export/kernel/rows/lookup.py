"""Find each cell's category, by a hash table for each column that is built when the model is opened.

A *key* is a cell's length and first eight bytes, or its number. The table is an array of 32-bit slots with linear
probing, at most a quarter full. A slot is 0, or holds some bits of a key's hash and the index of its entry. A block of
cells takes three passes, so that the cache misses of one row overlap with those of the next:

    hash the key, and prefetch its slots
    of four slots, take one with the same bits, and prefetch its entry
    compare the entry's length and bytes with the cell's; where four slots cannot decide, probe one at a time

Only the comparison finds a category, so one never matches another.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import I32, I64, POINTER, PTR, Builder, Record, Value, vector
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.rows.reading import INTEGER
from treelr_export.kernel.stage import CACHE_LINE, CELL, KEY, RowTables, Stage

WINDOW = vector(I32, 4)
SLOTS_PER_KEY = 4
# The entries are a column's categories as text, the missing value, its categories as numbers, and one that never fits.
_ENTRY = np.dtype([("word", "u8"), ("length", "u4"), ("start", "u4")])
_INDEX = np.dtype(
    [("slots", POINTER), ("entries", POINTER), ("n_slots", "u8"), ("no_entry", "u8"), ("entry_bits", "u8")]
)
_PAGE = 4096


def first_word(b: Builder, text: Value, length: Value) -> Value:
    """Up to eight bytes, with zeros above them. It reads past a short text only within that text's page of memory."""
    n_bytes = b.minimum(length, 8)
    address = b.select(length.equals(0), b.constant([0, 0]), text)
    word = b.variable(0)
    for is_at_page_end in b.branches(address.to(I64) % _PAGE > _PAGE - 8):
        if is_at_page_end:
            word.value = (address + (n_bytes - 8) * length.differs(0).to(I64)).get("u8") >> (64 - 8 * n_bytes) % 64
        else:
            word.value = address.get("u8")
    masks = b.constant([(1 << 8 * count) - 1 for count in range(8)] + [-1])
    return word.value & masks.get("u8", n_bytes)


def later_words(b: Builder, length: Value, visit: Callable[[Value], None]) -> None:
    """Call `visit` with the offset of each further word of a text. The last overlaps the one before it."""
    with b.loop(8, length, 8) as at:
        visit(b.minimum(at, length - 8))


def mixed(word: Value) -> Value:
    product = (word ^ 0x2D358DCCAA6C78A5).to(ir.IntType(128)) * 0x9E3779B97F4A7C15
    return product.to(I64) ^ (product >> 64).to(I64)


def first_slot(hashed: Value, n_slots: Value) -> Value:
    return (hashed >> 32) * n_slots >> 32


def _key(b: Builder, value: Value, length: Value) -> tuple[Value, Value]:
    """A cell's word and hash."""
    word, hashed = b.variable(value), b.variable(0)
    for is_text in b.branches(length < INTEGER):
        if is_text:
            text = value.to(PTR)
            word.value = first_word(b, text, length)
        hashed.value = mixed(word.value)
        if is_text:

            def add(at: Value, text: Value = text) -> None:
                hashed.value = mixed(hashed.value ^ (text + at).get("u8"))

            later_words(b, length, add)
    return word.value, hashed.value


def _tag(hashed: Value, entry_bits: Value) -> Value:
    return (hashed | 2**31) & (entry_bits ^ 2**32 - 1)


def _is_equal(b: Builder, entry: Record, stored: Value, word: Value, value: Value, length: Value) -> Value:
    """Whether an entry holds a cell. `stored` is the section `text`."""
    equal = b.variable(entry["word"].equals(word) & entry["length"].equals(length))
    with b.when(length - 9 < INTEGER - 9):
        text = value.to(PTR)
        other, differences = b.select(equal.value, stored + entry["start"], text), b.variable(0)

        def compare(at: Value) -> None:
            differences.value |= (text + at).get("u8") ^ (other + at).get("u8")

        later_words(b, length, compare)
        equal.value &= differences.value.equals(0)
    return equal.value


def emit_probe(module: ir.Module) -> Builder:
    """`probe(index, text, value, length)` gives the address of the cell's slot, or of the empty one for it."""
    b = Builder(module, "probe", [PTR, PTR, I64, I64], PTR)
    b.function.attributes.add("noinline")
    index, (stored, value, length) = b.args[0].record(_INDEX), b.args[1:]
    word, hashed = _key(b, value, length)
    slot = b.variable(index["slots"] + first_slot(hashed, index["n_slots"]) * 4)
    with b.repeat() as leave_if:
        leave_if(slot.value.get("u4").equals(0))
        entry = slot.value.get("u4") ^ _tag(hashed, index["entry_bits"])
        with b.when(entry <= index["entry_bits"]):
            leave_if(_is_equal(b, index["entries"].record(_ENTRY, entry), stored, word, value, length))
        slot.value += 4
    b.ret(slot.value)
    return b


def _sizes(b: Builder, column: Record) -> tuple[Value, Value, Value]:
    """The number of entries, the slots that a hash may choose, and all slots: probing runs on past those."""
    has_text, has_keys = (column[name].differs(fmt.NEVER).to(I64) for name in ("first_end", "first_key"))
    n_keys = column["n_categories"] * (has_text + has_keys) + 1
    n_entries = (column["n_categories"] * (has_keys + 1) + 2) * (has_text | has_keys)
    return n_entries, n_keys * SLOTS_PER_KEY, (n_keys * (SLOTS_PER_KEY + 1) + 7) // 4 * 4 * (has_text | has_keys)


def index_bytes(b: Builder, rows: RowTables) -> Value:
    """The memory that `build_indexes` fills."""
    total = b.variable(_records_bytes(rows))
    with b.loop(0, rows["n_columns"]) as position:
        n_entries, _, n_all_slots = _sizes(b, rows.record("columns", position))
        total.value += n_entries * _ENTRY.itemsize + n_all_slots * 4
    return total.value


def _records_bytes(rows: RowTables) -> Value:
    return (rows["n_columns"] * _INDEX.itemsize // CACHE_LINE + 1) * CACHE_LINE


def build_indexes(b: Builder, rows: RowTables, memory: Value, probe: Builder) -> None:
    free, stored = b.variable(memory + _records_bytes(rows)), rows.section("text")
    with b.loop(0, rows["n_columns"]) as position:
        column, index = rows.record("columns", position), memory.record(_INDEX, position)
        n_entries, index["n_slots"], n_all_slots = _sizes(b, column)
        index["entries"], index["slots"] = free.value, free.value + n_entries * _ENTRY.itemsize
        free.value = index["slots"] + n_all_slots * 4
        with b.loop(0, n_all_slots * 4, 16) as at:
            (index["slots"] + at).store(b.value(0, WINDOW))
        index["no_entry"], index["entry_bits"] = n_entries - 1, 1
        with b.repeat() as leave_if:
            leave_if(index["entry_bits"] >= n_entries)
            index["entry_bits"] = index["entry_bits"] * 2 + 1

        n_categories = column["n_categories"]
        with b.loop(0, n_entries) as number:
            entry = index["entries"].record(_ENTRY, number)
            entry["word"], entry["length"], entry["start"] = 0, fmt.NEVER, 0
            value = b.variable(0)
            with b.when((number < n_categories) & column["first_end"].differs(fmt.NEVER)):
                ends = rows.record("text_ends", column["first_end"] + number).start
                entry["start"], entry["length"] = ends.get("u4"), ends.get("u4", 1) - ends.get("u4")
                value.value = (stored + entry["start"]).to(I64)
            with b.when(number.equals(n_categories)):
                entry["length"] = 0
            with b.when((number > n_categories) & (number < index["no_entry"])):
                value.value = rows.section("keys").get("u8", column["first_key"] + number - n_categories - 1)
                entry["length"] = INTEGER
            with b.when(entry["length"].differs(fmt.NEVER)):
                entry["word"], hashed = _key(b, value.value, entry["length"])
                slot = b.call(probe, index.start, stored, value.value, entry["length"])
                slot.put("u4", 0, _tag(hashed, index["entry_bits"]) | number)


def emit_look_up(module: ir.Module, isa: Isa, probe: Builder) -> Stage:
    """`look_up(column's index)` fills the area `found` from `cells`, which hold text, or numbers marked `INTEGER`."""
    b = Stage(module, isa, "look_up", 1)
    index, n_rows = b.state["indexes"].record(_INDEX, b.args[3]), b.job["n_rows"]
    slots, entries, n_slots, no_entry, entry_bits = (index[name] for name in _INDEX.names or ())
    cells, keys, found = b.area("cells"), b.area("keys"), b.area("found")
    n_categories, stored = b.rows.record("columns", b.args[3])["n_categories"], b.rows.section("text")

    with b.loop(0, n_rows) as row:
        cell, key = cells.record(CELL, row), keys.record(KEY, row)
        key["word"], hashed = _key(b, cell["value"], cell["length"])
        key["slot"], key["tag"] = (slot := first_slot(hashed, n_slots)), _tag(hashed, entry_bits)
        (slots + slot * 4).prefetch()

    with b.loop(0, n_rows) as row:
        key = keys.record(KEY, row)
        window = (slots + key["slot"] * 4).load(WINDOW)
        lowest = b.call("llvm.vector.reduce.umin.v4i32", window ^ key["tag"].to(I32), result=I32).to(I64)
        key["slot"] = candidate = b.minimum(lowest, no_entry)
        key["tag"] = (b.any(window.equals(0)) & (lowest > entry_bits)).to(I64)  # now: whether it is surely unseen
        entries.record(_ENTRY, candidate).start.prefetch()

    with b.loop(0, n_rows) as row:
        cell, key = cells.record(CELL, row), keys.record(KEY, row)
        value, length, entry = cell["value"], cell["length"], b.variable(key["slot"])
        equal = _is_equal(b, entries.record(_ENTRY, entry.value), stored, key["word"], value, length)
        with b.when((equal.to(I64) | key["tag"]).equals(0), rarely=True):
            slot = b.call(probe, index.start, stored, value, length).get("u4")
            entry.value = b.select(slot.equals(0), no_entry, slot & entry_bits)
        category = b.minimum(entry.value, entry.value - (n_categories + 1))  # the smaller one has not wrapped around
        found.put("u4", row, b.select(entry.value.equals(no_entry), n_categories + 1, category))
    b.ret()
    return b
