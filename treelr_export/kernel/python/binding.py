"""What the entry points know of Python. Addresses come in through the *binding*, a `bytes` that is their `self`."""

import numpy as np
from llvmlite import ir

from treelr_export.kernel.builder import I64, POINTER, PTR, Builder, Record, Value
from treelr_export.kernel.isa import Isa

NUMPY_API = {"PyArray_New": 93, "PyArray_EquivTypes": 182}  # with their indices in NumPy's table of C functions
C_API = (
    *("Py_IncRef", "Py_DecRef", "PyErr_Clear", "PyErr_NoMemory", "PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PyMem_RawMalloc", "PyMem_RawFree", "PyBytes_FromStringAndSize", "PyCapsule_GetPointer"),
    *("PyDict_GetItemWithError", "PyLong_AsLongLongAndOverflow", "PyUnicode_AsUTF8AndSize"),
)
TYPES = (np.ndarray, list, tuple, dict, str, int, float, bool, np.str_, np.float64, np.float32, np.int64, np.int32)
BINDING = np.dtype(
    [(name, POINTER) for name in ("state", "dtype", "none", *(kind.__name__ for kind in TYPES), *NUMPY_API, *C_API)]
)
HEAD = object.__basicsize__  # a number's value, or a sequence's length, follows it
_MIN_ROWS_TO_UNLOCK = 16  # for fewer, handing over the interpreter lock costs more than it frees


def _after_head(**fields: tuple[int, "str | np.dtype[np.void]"]) -> np.dtype[np.void]:
    offsets, formats = zip(*fields.values(), strict=True)
    return np.dtype({"names": list(fields), "formats": formats, "offsets": [HEAD + offset for offset in offsets]})


ARRAY = _after_head(data=(0, POINTER), ndim=(8, "i4"), shape=(16, POINTER), strides=(24, POINTER), dtype=(40, POINTER))
DTYPE = _after_head(byte_order=(10, "u1"), number=(12, "u4"))
LIST = _after_head(length=(0, "u8"), items=(8, POINTER))


class Entry(Builder):
    """A function that works with Python objects. Set `binding` first."""

    binding: Record

    def bind(self, binding: Value) -> None:
        self.binding = (binding + (bytes.__basicsize__ - 1)).record(BINDING)

    def api(self, name: str, *args: "Value | int", result: ir.Type = PTR) -> Value:
        return self.call(self.binding[name], *args, result=result)

    def is_a(self, value: Value, kind: type) -> Value:
        """Of exactly that type: a subclass may mean something else."""
        return (value + (HEAD - 8)).load(PTR).equals(self.binding[kind.__name__])

    def return_none(self) -> None:
        self.call(self.binding["Py_IncRef"], self.binding["none"])
        self.ret(self.binding["none"])

    def integer(self, value: Value) -> tuple[Value, Value]:
        """An int's value, and whether it has more than 64 bits."""
        overflow = self.stack(I64)
        return self.api("PyLong_AsLongLongAndOverflow", value, overflow, result=I64), overflow.get("u4").differs(0)

    def item(self, row: Value, key: Value) -> Value:
        """A dict's value, or null."""
        value = self.api("PyDict_GetItemWithError", row, key)
        with self.when(value.equals(0), rarely=True):
            self.call(self.binding["PyErr_Clear"])
        return value

    def score(self, isa: Isa, job: Record, needs_lock: Value) -> Value:
        """Run the job, with the interpreter lock released where that pays. False if there was no memory."""
        thread = self.variable(0, PTR)
        with self.when((job["n_rows"] >= _MIN_ROWS_TO_UNLOCK) & ~needs_lock):
            thread.value = self.api("PyEval_SaveThread")
        done = self.call(f"score_{isa.name}", self.binding["state"], job.start)
        with self.when(thread.value.differs(0)):
            self.call(self.binding["PyEval_RestoreThread"], thread.value)
        return done.differs(0)
