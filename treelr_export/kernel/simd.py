"""Vector operations that the engines share. Only the table look-ups differ by CPU."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from treelr_export.kernel.builder import F32, F64, I8, I32, I64, Builder, Type, Value, vector
from treelr_export.kernel.isa import AVX2, AVX512, NEON, Isa


class Simd:
    def __init__(self, b: Builder, isa: Isa) -> None:
        self.b, self.isa, self.size = b, isa, isa.vector_bytes
        self.bytes = vector(I8, self.size)
        self.ints = self.of(I32)
        self.floats = self.of(F32)

    def of(self, element: Type) -> Type:
        """The type of a whole vector of a 32-bit or 64-bit element."""
        return vector(element, self.size // (8 if element in (I64, F64) else 4))

    def lookup(self, table: Value, size: int, index: Value) -> Value:
        """`table[index % size]` in each lane: float32 for 32-bit indices, float64 for 64-bit ones.

        It may read a whole vector from a shorter table, and then is right only where index < size.
        """
        b, wide = self.b, index.type.element == I64
        element, item, lanes = (F64, 8, self.size // 8) if wide else (F32, 4, self.size // 4)
        result = self.of(element)
        if self.isa is AVX512 and size <= lanes:
            return b.call(
                f"llvm.x86.avx512.permvar.{'df' if wide else 'sf'}.512", table.load(result), index, result=result
            )
        if self.isa is AVX512 and size == 2 * lanes:
            name = f"llvm.x86.avx512.vpermi2var.{'pd' if wide else 'ps'}.512"
            return b.call(name, table.load(result), index, (table + 64).load(result), result=result)
        if self.isa is AVX2 and size <= lanes:
            halves = (index << 1 | index << 33 | 1 << 32).view(self.ints) if wide else index
            return b.call("llvm.x86.avx2.permps", table.load(self.floats), halves, result=self.floats).view(result)
        if self.isa is AVX512 or (self.isa is AVX2 and size <= 4 * lanes):
            lower, upper = (self.lookup(table + start * item, size // 2, index) for start in (0, size // 2))
            return b.select((index & size // 2).equals(0), lower, upper)
        if self.isa is NEON and size * item <= 64:
            spread = (index & size - 1).view(self.bytes) * item
            spread = b.shuffle(spread, spread, [lane // item * item for lane in range(16)]).view(index.type)
            picks = spread | int.from_bytes(bytes(range(item)), "little")
            return self.lookup_bytes(table, size * item, picks.view(self.bytes)).view(result)
        inside = index & size - 1
        return b.pack([(table + inside.lane(lane).to(I64) * item).load(element) for lane in range(lanes)])

    def lookup_bytes(self, table: Value, size: int, index: Value) -> Value:
        """`table[index]` in each byte lane, for indices below `size`. It may read a whole vector of a shorter table."""
        b, result, sixteen = self.b, self.bytes, vector(I8, 16)
        if self.isa is AVX512:
            if size <= 64:
                return b.call("llvm.x86.avx512.permvar.qi.512", table.load(result), index, result=result)
            if size == 128:
                halves = table.load(result), (table + 64).load(result)
                return b.call("llvm.x86.avx512.vpermi2var.qi.512", halves[0], index, halves[1], result=result)
            return b.select(
                index < 128, self.lookup_bytes(table, 128, index), self.lookup_bytes(table + 128, 128, index)
            )
        if self.isa is AVX2:

            def sixteen_from(start: int) -> Value:  # pshufb gives 0 where an index has its top bit set
                picks = index if size <= 16 else b.math("uadd.sat", index ^ start, b.value(0x70, result))
                return b.call(
                    "llvm.x86.avx2.pshuf.b", b.concat([(table + start).load(sixteen)] * 2), picks, result=result
                )

            return reduce(or_, map(sixteen_from, range(0, size, 16)))
        if self.isa is NEON:

            def sixty_four_from(start: int) -> Value:  # tbl gives 0 where an index is past its registers
                parts = [(table + first).load(sixteen) for first in range(start, min(size, start + 64), 16)]
                return b.call(f"llvm.aarch64.neon.tbl{len(parts)}.v16i8", *parts, index ^ start, result=result)

            return reduce(or_, map(sixty_four_from, range(0, size, 64)))
        inside = index & size - 1
        return b.pack([(table + inside.lane(lane).to(I64)).load(I8) for lane in range(self.size)])

    def unpack(self, first: Value, second: Value, item: int) -> tuple[Value, Value]:
        """Interleave two byte vectors in items of `item` bytes, within each 16 bytes: the low halves, then the high."""

        def half(start: int) -> Value:
            picks = [
                lane + source + at + byte
                for lane in range(0, self.size, 16)
                for at in range(start, start + 8, item)
                for source in (0, self.size)
                for byte in range(item)
            ]
            return self.b.shuffle(first, second, picks)

        return half(0), half(8)

    def transpose_fours(self, vectors: Sequence[Value]) -> list[Value]:
        """Transpose the 4 x 4 32-bit items in each 16 bytes of four byte vectors."""
        low = self.unpack(vectors[0], vectors[1], 4)
        high = self.unpack(vectors[2], vectors[3], 4)
        return [*self.unpack(low[0], high[0], 8), *self.unpack(low[1], high[1], 8)]

    def transpose_bits(self, vectors: Sequence[Value]) -> list[Value]:
        """Bit j of byte i of result k is bit k of byte i of vector j: bytes to bit planes, and back.

        With fewer than eight vectors, the rest count as zero.
        """
        rows = [value.view(self.ints) for value in vectors] + [self.b.value(0, self.ints)] * (8 - len(vectors))
        for distance, keep in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F)):
            stay = self.b.value(keep, self.ints)
            for low in (k for k in range(8) if not k & distance):
                first, second = rows[low], rows[low + distance]
                rows[low] = blend(stay, first, second << distance)
                rows[low + distance] = blend(stay, first >> distance, second)
        return rows


def blend(mask: Value, if_set: Value, if_clear: Value) -> Value:
    """Each bit from one vector or the other."""
    return (mask & if_set) | (~mask & if_clear)
