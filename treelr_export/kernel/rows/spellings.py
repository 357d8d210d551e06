"""Notice unseen text that `model.categories` might match with a category, so that Python sees only such columns.

That rule ignores surrounding whitespace, letter case, a sign, leading zeros, a fraction of zeros and a final full
stop. All but case are bytes up to "0" at either end. So the *loose hash* of a text leaves those out, except the zeros
that end a number, and ignores case. Text whose loose hash is that of no category and no missing value is surely unseen.
Two kinds of text are always left to Python: letters other than ASCII and Chinese characters, and in a column of
numbers anything but digits.
"""

from llvmlite import ir

from treelr_export.kernel.builder import I32, I64, PTR, Builder, Value
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.rows.lookup import WINDOW, first_slot, first_word, later_words, mixed
from treelr_export.kernel.rows.passes import INTEGER, CellStage, PerRow
from treelr_export.kernel.rows.reading import INPUT
from treelr_export.kernel.stage import Stage

_ZERO = ord("0")
_EACH_BYTE = 0x0101010101010101


def _loose_hash(b: Builder, text: Value, length: Value) -> tuple[Value, Value, Value]:
    """The hash, whether any byte is not ASCII, and whether any may not be a digit."""
    start, end, other_bits = b.variable(0), b.variable(length), b.variable(0)
    with b.repeat() as leave_if:
        leave_if(start.value >= length)
        leave_if((byte := text.get("u1", start.value)) > _ZERO)
        other_bits.value |= byte ^ _ZERO
        start.value += 1
    last = b.variable(length)
    with b.repeat() as leave_if:
        leave_if(last.value <= start.value)
        last.value -= 1
        leave_if((byte := text.get("u1", last.value)) > _ZERO)
        other_bits.value |= byte ^ _ZERO
        end.value = b.select(byte.equals(_ZERO), end.value, last.value)

    kept, n_kept = text + start.value, end.value - start.value
    word = first_word(b, kept, n_kept)
    zeros = b.constant([_ZERO * _EACH_BYTE >> 8 * (8 - n) for n in range(9)]).get("u8", b.minimum(n_kept, 8))
    hashed = b.variable(mixed(word | zeros & 0x20 * _EACH_BYTE))
    other_bits.value |= word ^ zeros

    def add(at: Value) -> None:
        hashed.value = mixed(hashed.value ^ ((kept + at).get("u8") | 0x20 * _EACH_BYTE))
        other_bits.value |= (kept + at).get("u8") ^ _ZERO * _EACH_BYTE

    later_words(b, n_kept, add)
    not_ascii, not_digits = ((other_bits.value & bits * _EACH_BYTE).differs(0) for bits in (0x80, 0xF0))
    return hashed.value, not_ascii, not_digits


def emit_check_spellings(module: ir.Module, isa: Isa) -> Stage:
    """`check_spellings(input, index of unseen)` marks the input as undecided unless its unseen text surely is."""
    b = CellStage(module, isa, "check_spellings", 2)
    source = b.args[3].to(PTR).record(INPUT)
    with b.vectors() as row:
        b.mark(row, b.found.load(row).equals(b.args[4].to(I32)))

    def undecided_if(condition: Value) -> None:
        with b.when(condition, rarely=True):
            source["undecided"] = 1
            b.ret()

    slots, n_slots, all_numbers = source["spellings"], source["n_spelling_slots"], source["all_numbers"].differs(0)
    hashes, n_hashes = PerRow(b, "words", I64), b.variable(0)
    with b.marked() as row:
        text, length = b.values[row].to(PTR), b.lengths[row]
        with b.when(length < INTEGER):
            hashed, not_ascii, not_digits = _loose_hash(b, text, length)
            undecided_if(all_numbers & not_digits)
            with b.when(not_ascii, rarely=True), b.loop(0, length) as at:
                byte = text.get("u1", at)  # U+4000 to U+9FFF have no case and no other form
                undecided_if((byte >= 0xC0) & (byte - 0xE4 > 0xE9 - 0xE4))
            hashes[n_hashes.value] = hashed
            n_hashes.value += 1
            (slots + first_slot(hashed, n_slots) * 4).prefetch()
    with b.loop(0, n_hashes.value) as index:
        slot = b.variable(slots + first_slot(hashes[index], n_slots) * 4)
        with b.repeat() as leave_if:
            window = slot.value.load(WINDOW)
            undecided_if(b.any(window.equals((hashes[index] | 1).to(I32))))
            leave_if(b.any(window.equals(0)))
            slot.value += 16
    b.ret()
    return b


def emit_add_spellings(module: ir.Module) -> None:
    """`add_spellings(slots, n_slots, text, ends, n_texts)`. The slots are zeros, with `n_texts + 4` more after them."""
    b = Builder(module, "add_spellings", [PTR, I64, PTR, PTR, I64], public=True)
    slots, n_slots, text, ends, n_texts = b.args
    with b.loop(0, n_texts) as index:
        start = ends.get("u8", index)
        hashed, _, _ = _loose_hash(b, text + start, ends.get("u8", index + 1) - start)
        tag, slot = (hashed | 1) & 2**32 - 1, b.variable(slots + first_slot(hashed, n_slots) * 4)
        with b.repeat() as leave_if:
            leave_if(slot.value.get("u4").equals(0) | slot.value.get("u4").equals(tag))
            slot.value += 4
        slot.value.put("u4", 0, tag)
    b.ret()
