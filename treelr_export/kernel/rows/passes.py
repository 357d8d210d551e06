"""A block's cells, and the kinds of pass over them. Each pass is a tight loop that does not branch on the cells.

A *cell* is a row's `value` and `length`. It is text if its length is below `INTEGER`, and then its value is the text's
address. A missing value is empty text. Rows past the block's last, up to a whole vector, are missing.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from llvmlite import ir

from treelr_export.kernel.builder import I8, I32, I64, PTR, Type, Value, vector
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.stage import Stage

INTEGER, FLOAT64, FLOAT32 = range(2**31 + 1, 2**31 + 4)  # the lengths of numbers
MIN_ROWS_FOR_VECTORS = 4  # fewer are quicker one at a time


class PerRow:
    """An area with an integer for each row."""

    def __init__(self, b: "CellStage", area: str, element: Type) -> None:
        self.start, self._dtype, self._vector = b.area(area), f"u{element.width // 8}", vector(element, b.lanes)
        self._item = element.width // 8

    def __getitem__(self, row: Value) -> Value:
        return self.start.get(self._dtype, row)

    def __setitem__(self, row: Value, value: Value | int) -> None:
        self.start.put(self._dtype, row, value)

    def fill_from(self, row: Value, value: Value) -> None:
        """Set a row and the vector's worth after it: a CPU is slow to load a vector that was just stored in parts."""
        self.store(row, self.start.b.splat(value, self._vector.count))

    def load(self, row: Value) -> Value:
        """The vector from a row on."""
        values: Value = (self.start + row * self._item).load(self._vector)
        return values

    def store(self, row: Value, values: Value | int) -> None:
        (self.start + row * self._item).store(self.start.b.value(values, self._vector).to(self._vector.element))


class CellStage(Stage):
    def __init__(self, module: ir.Module, isa: Isa, name: str, n_extra_args: int = 0) -> None:
        super().__init__(module, isa, name, n_extra_args)
        self.lanes, self.n_rows = max(isa.vector_bytes // 4, 8), self.job["n_rows"]
        self.values, self.lengths = PerRow(self, "values", I64), PerRow(self, "lengths", I32)
        self.found = PerRow(self, "found", I32)  # a category's index; then missing, and then unseen

    def vectors(self) -> AbstractContextManager[Value]:
        """A loop over the rows, `lanes` at a time."""
        return self.loop(0, self.n_rows, self.lanes)

    def fields(self, address: Value, element: Type, n_fields: int) -> list[Value]:
        """A vector of each field of consecutive records."""
        whole = address.load(vector(element, self.lanes * n_fields))
        return [self.shuffle(whole, whole, range(field, whole.type.count, n_fields)) for field in range(n_fields)]

    def gather(self, addresses: PerRow, size: int) -> Value:
        """Copy `size` bytes from each row's address, and return where. As nothing waits, the cache misses overlap."""
        gathered, item = self.area("gathered"), vector(I8, size) if size > 8 else I64
        with self.loop(0, self.n_rows + (0 - self.n_rows) % self.lanes, 8) as first:
            for row in (first + offset for offset in range(8)):
                (gathered + row * size).store(addresses[row].to(PTR).load(item))
        return gathered

    def bits(self, area: str, row: Value) -> Value:
        """From an area with a bit for each row, the vector of conditions from a row on."""
        return (self.area(area) + row // 8).load(ir.IntType(self.lanes)).view(vector(ir.IntType(1), self.lanes))

    def mark(self, row: Value, conditions: Value) -> None:
        """Choose a vector's rows for `marked`."""
        (self.area("marks") + row // 8).store(conditions.view(ir.IntType(self.lanes)).to(I64))

    @contextmanager
    def marked(self) -> Iterator[Value]:
        """A loop over the rows that the last pass marked."""
        with self.loop(0, self.n_rows, 64) as first:
            in_block = self.value(-1) >> 64 - self.minimum(self.n_rows - first, 64)
            pending = self.variable((self.area("marks") + first // 8).get("u8") & in_block)
            with self.repeat() as leave_if:
                leave_if(pending.value.equals(0))
                yield first + self.call("llvm.cttz.i64", pending.value, self.value(1, ir.IntType(1)), result=I64)
                pending.value &= pending.value - 1
