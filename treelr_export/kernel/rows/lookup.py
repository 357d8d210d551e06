"""Find each cell's category, by a hash table for each column that is built when the model is opened.

A *key* is a cell's length and first eight bytes, or its number. The table is an array of 32-bit slots with linear
probing, at most a quarter full. A slot is 0, or holds some bits of a key's hash and the index of its entry. A block of
cells takes several passes, in which arithmetic on vectors alternates with copying from each row's address:

    copy the first eight bytes; hash them, with any later ones
    copy the four slots from there; take one with the same bits
    copy its entry; compare the length and bytes with the cell's
    where four slots cannot decide, probe one at a time

Only the comparison finds a category, so one never matches another.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np
from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import I32, I64, POINTER, PTR, Builder, Record, Value, vector
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.rows.passes import INTEGER, MIN_ROWS_FOR_VECTORS, CellStage, PerRow
from treelr_export.kernel.stage import CACHE_LINE, RowTables, Stage

WINDOW = vector(I32, 4)
SLOTS_PER_KEY = 4
# The entries are a column's categories as text, the missing value, its categories as numbers, and one that never fits.
_ENTRY = np.dtype([("word", "u8"), ("length", "u4"), ("start", "u4")])
_INDEX = np.dtype(
    [("slots", POINTER), ("entries", POINTER), ("n_slots", "u8"), ("no_entry", "u8"), ("entry_bits", "u8")]
)
_PAGE = 4096


def _word_address(b: Builder, text: Value, length: Value) -> tuple[Value, Value]:
    """Where to read eight bytes that hold a text's first ones, within its pages of memory, and how many come before."""
    n_before = b.select(text % _PAGE > _PAGE - 8, 8 - b.minimum(length, 8), 0)
    return b.select(length - 1 < INTEGER - 1, text - n_before, b.constant([0]).to(I64)), n_before


def _word_from(b: Builder, read: Value, n_before: Value, length: Value) -> Value:
    """The text's bytes, with zeros above them. An empty text reads zeros."""
    n_after = (8 - b.minimum(length, 8)) % 8
    return read >> n_before % 8 * 8 << n_after * 8 >> n_after * 8


def first_word(b: Builder, text: Value, length: Value) -> Value:
    address, n_before = _word_address(b, text.to(I64), length)
    return _word_from(b, address.to(PTR).get("u8"), n_before, length)


def later_words(b: Builder, length: Value, visit: Callable[[Value], None]) -> None:
    """Call `visit` with the offset of each further word of a text. The last overlaps the one before it."""
    with b.loop(8, length, 8) as at:
        visit(b.minimum(at, length - 8))


def mixed(word: Value) -> Value:
    product = word * 0x9E3779B97F4A7C15
    return (product ^ product >> 32) * 0xD6E8FEB86659FD93


def first_slot(hashed: Value, n_slots: Value) -> Value:
    return (hashed >> 32) * n_slots >> 32


def _key(b: Builder, value: Value, length: Value) -> tuple[Value, Value]:
    """A cell's word and hash."""
    word = b.select(length < INTEGER, first_word(b, value, length), value)
    whole = b.variable(word)
    with b.when(_is_long(length)):
        whole.value = _with_later_words(b, word, value, length)
    return word, mixed(whole.value)


def _is_long(length: Value) -> Value:
    return length - 9 < INTEGER - 9


def _with_later_words(b: Builder, word: Value, value: Value, length: Value) -> Value:
    """What is hashed for a long text."""
    whole = b.variable(word)

    def add(at: Value) -> None:
        whole.value = mixed(whole.value) ^ (value.to(PTR) + at).get("u8")

    later_words(b, length, add)
    return whole.value


def _tag(hashed: Value, entry_bits: Value) -> Value:
    return (hashed | 2**31) & (entry_bits ^ 2**32 - 1)


def _is_equal(b: Builder, entry: Record, stored: Value, word: Value, value: Value, length: Value) -> Value:
    """Whether an entry holds a cell. `stored` is the section `text`."""
    equal = b.variable(entry["word"].equals(word) & entry["length"].equals(length))
    with b.when(_is_long(length)):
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
    """`look_up(column's index)` fills `found` from the cells, which hold text, or numbers marked `INTEGER`."""
    b = CellStage(module, isa, "look_up", 1)
    index, stored = b.state["indexes"].record(_INDEX, b.args[3]), b.rows.section("text")
    n_categories, no_entry = b.rows.record("columns", b.args[3])["n_categories"], index["no_entry"]

    def category_of(entry: Value, element: ir.Type = I64) -> Value:
        unseen = (n_categories + 1).to(element)
        lower = b.minimum(entry, entry - unseen)  # the one that has not wrapped around
        return b.select(entry.differs(no_entry.to(element)), lower, unseen)

    def by_probe(row: Value) -> Value:
        slot = b.call(probe, index.start, stored, b.values[row], b.lengths[row]).get("u4")
        return category_of(b.select(slot.equals(0), no_entry, slot & index["entry_bits"]))

    with b.when(b.n_rows < MIN_ROWS_FOR_VECTORS):
        with b.loop(0, b.n_rows) as row:
            b.found.fill_from(row, by_probe(row))
        b.ret()

    words, addresses, is_unseen = (PerRow(b, *area) for area in (("words", I64), ("addresses", I64), ("tags", I32)))
    _read_words(b, words, addresses)
    with b.marked() as row:  # long text, whose first bytes may be those of many entries
        addresses[row] = _with_later_words(b, words[row], b.values[row], b.lengths[row])
    _find_candidates(b, index, addresses, is_unseen)
    entries = b.gather(addresses, _ENTRY.itemsize)
    with b.vectors() as row:
        word, rest = b.fields(entries + row * _ENTRY.itemsize, I64, 2)
        length, is_sure = b.lengths.load(row), is_unseen.load(row).differs(0)
        is_equal = word.equals(words.load(row)) & rest.to(I32).equals(length)
        b.mark(row, ~is_sure & (~is_equal | _is_long(length)))
        b.found.store(row, category_of(b.found.load(row), I32))
    with b.marked() as row:
        entry = entries.record(_ENTRY, row)
        with b.when(~_is_equal(b, entry, stored, words[row], b.values[row], b.lengths[row]), rarely=True):
            b.found[row] = by_probe(row)
    b.ret()
    return b


def _read_words(b: CellStage, words: PerRow, hashed: PerRow) -> None:
    """Write each cell's word to both, and mark long text."""
    with b.vectors() as row:
        hashed.store(row, _word_address(b, b.values.load(row), b.lengths.load(row).to(I64))[0])
    read = b.gather(hashed, 8)
    with b.vectors() as row:
        value, length = b.values.load(row), b.lengths.load(row).to(I64)
        word = _word_from(b, (read + row * 8).load(value.type), _word_address(b, value, length)[1], length)
        for area in (words, hashed):
            area.store(row, b.select(length < INTEGER, word, value))
        b.mark(row, _is_long(b.lengths.load(row)))


def _find_candidates(b: CellStage, index: Record, addresses: PerRow, tags: PerRow) -> None:
    """From what is to be hashed, in `addresses`, to an entry's index in `found` and its address. `tags` then holds
    whether the cell is surely unseen."""
    slots, entries, n_slots = index["slots"].to(I64), index["entries"].to(I64), index["n_slots"] & 2**32 - 1
    no_entry, entry_bits = index["no_entry"].to(I32), index["entry_bits"]
    with b.vectors() as row:
        hashed = mixed(addresses.load(row))
        tags.store(row, _tag(hashed, entry_bits))
        addresses.store(row, first_slot(hashed, n_slots) * 4 + slots)
    windows = b.gather(addresses, 16)
    with b.vectors() as row:
        window = b.fields(windows + row * 16, I32, 4)
        lowest = reduce(b.minimum, (slot ^ tags.load(row) for slot in window))
        tags.store(row, reduce(b.minimum, window).equals(0) & (lowest > entry_bits.to(I32)))
        b.found.store(row, candidate := b.minimum(lowest, no_entry))
        addresses.store(row, candidate.to(I64) * _ENTRY.itemsize + entries)
