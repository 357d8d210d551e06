"""The kernel inside this process: compiled in memory, with no compiler or linker on the machine."""

import ctypes
import importlib
import sys
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int64, c_void_p, py_object
from functools import cache
from typing import Any

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.kernel import format as fmt
from treelr_export.kernel.entry_points import NO_MEMORY, emit_core
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.jit import cached, host_isas, host_triple, load_object, object_code
from treelr_export.kernel.python.array_entry import emit_allocator, emit_array_entry
from treelr_export.kernel.python.binding import C_API, NUMPY_API, TYPES
from treelr_export.kernel.python.column_entry import emit_column_entry
from treelr_export.kernel.rows.row_format import ROWS
from treelr_export.kernel.rows.row_packing import reads_x_itself, row_tables_of
from treelr_export.kernel.rows.spellings import emit_add_spellings
from treelr_export.kernel.stage import JOB, STATE
from treelr_export.model.arrays import Array, Dtype, offsets
from treelr_export.model.row_plan import INPUTS

_METH_O, _METH_FASTCALL = 0x8, 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", ctypes.c_int), ("doc", c_char_p))


def _python_function(name: str, result: type | None, *params: type) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *params)((name, ctypes.pythonapi))


def _python_address(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], c_void_p).value or 0


class _Code:
    """One instruction set's entry points. It stays loaded for the life of the process."""

    def __init__(self, isa: Isa) -> None:
        def build() -> bytes:
            module = emit_core(isa, host_triple())
            emit_array_entry(module, isa)
            emit_column_entry(module, isa)
            emit_allocator(module)
            emit_add_spellings(module)
            return object_code(module, isa)

        name = f"{host_triple()}-{sys.implementation.cache_tag}-{object.__basicsize__}-{isa.name}.o"
        self.address = address = load_object(cached(name, build))
        self.open = ctypes.CFUNCTYPE(c_char_p, c_void_p, c_int64, c_int64, c_void_p, c_void_p)(
            address(f"open_{isa.name}")
        )
        self.score = ctypes.CFUNCTYPE(c_int64, c_void_p, c_void_p)(address(f"score_{isa.name}"))
        self.close = ctypes.CFUNCTYPE(None, c_void_p)(address(f"close_{isa.name}"))
        self.add_spellings = ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_char_p, c_void_p, c_int64)(
            address("add_spellings")
        )
        self.array_method = _MethodDef(b"score", address("python_score"), _METH_O, None)
        self.column_method = _MethodDef(b"score_columns", address("python_score_columns"), _METH_FASTCALL, None)
        self.heap = (c_void_p * 2)(_python_address("PyMem_RawMalloc"), _python_address("PyMem_RawFree"))
        self.allocator = (c_void_p * 3)(
            address("python_allocate"), address("python_release"), ctypes.addressof(self.heap)
        )
        numpy_api = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
        functions = _python_function("PyCapsule_GetPointer", POINTER(c_void_p), py_object, c_char_p)(numpy_api, None)
        self.c_api = [*(functions[index] for index in NUMPY_API.values()), *map(_python_address, C_API)]
        _python_function("Py_IncRef", None, py_object)(self)  # threads may still be scoring while Python shuts down


_code = cache(_Code)


class _OpenModel:
    """An opened model, closed when nothing refers to it."""

    def __init__(self, code: _Code, tables: Array, dtype: Dtype) -> None:
        state = c_void_p()
        message = code.open(
            tables.ctypes.data, tables.nbytes, np.dtype(dtype).itemsize, code.allocator, ctypes.byref(state)
        )
        if message:
            raise TreeLRError(message.decode())
        self.state = state.value or 0
        weakref.finalize(self, code.close, self.state).atexit = False


class Kernel:
    """One model's tables, checked and ready to run. Any number of threads may use it at once."""

    def __init__(self, tables: Array, dtype: Dtype, isa: Isa | None = None) -> None:
        tables = np.ascontiguousarray(tables, np.uint8)
        self.isa, self.dtype = isa or host_isas()[0], np.dtype(dtype)
        self._code = _code(self.isa)
        self._model = _OpenModel(self._code, tables, dtype)
        rows = row_tables_of(tables)
        header = ROWS.header_of(rows)
        self.widths = {name: int(header[f"width_{name}"]) for name in INPUTS}  # of the inputs that it reads
        if reads_x_itself(header):
            self.widths["X"] = int(fmt.TREES.header_of(tables)["n_columns"])
        self.columns = ROWS.section_of(rows, "columns").copy()
        self.n_outputs = int(np.frombuffer(ctypes.string_at(self._model.state, STATE.itemsize), STATE)["n_outputs"][0])
        addresses = [self._model.state, *map(id, (self.dtype, None, *TYPES)), *self._code.c_api]
        binding = np.array(addresses, np.uint64).tobytes()
        new_function = _python_function("PyCFunction_NewEx", py_object, c_void_p, py_object, py_object)
        # The scores of an ndarray of the model's dtype and width, or None for anything else.
        self.try_scores: Callable[[object], Array | None] = new_function(
            ctypes.addressof(self._code.array_method), binding, self._model
        )
        # See `python.column_entry`. It trusts its arguments to fit `columns` and `n_outputs`.
        self.score_columns: Callable[[Array, list[Any], object, Array, int], bytes | None] = new_function(
            ctypes.addressof(self._code.column_method), binding, self._model
        )

    def spelling_slots(self, texts: Sequence[str]) -> tuple[Array, int]:
        """An `INPUT`'s `spellings` and `n_spelling_slots`, from the texts that its categories could be spelled as."""
        encoded = list(map(str.encode, texts))
        ends = offsets(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        n_slots = 4 * len(encoded)
        slots = np.zeros(n_slots + len(encoded) + 4, np.uint32)
        self._code.add_spellings(slots.ctypes.data, n_slots, b"".join(encoded), ends.ctypes.data, len(encoded))
        return slots, n_slots

    def scores(self, matrix: Array) -> Array:
        """float32, (n_rows, n_outputs)."""
        scores = self.try_scores(matrix := self._converted(matrix))
        if scores is None:
            scores = np.empty((len(matrix), self.n_outputs), np.float32)
            self.fill(matrix, scores)
        return scores

    def _converted(self, matrix: Array) -> Array:
        if matrix.dtype is self.dtype:
            return matrix
        with np.errstate(over="ignore"):
            return matrix.astype(self.dtype, copy=False)

    def fill(self, matrix: Array, scores: Array) -> None:
        """Write the scores into a contiguous float32 array, with the interpreter lock released."""
        n_columns = sum(self.widths.values())
        if matrix.ndim != 2 or not matrix.shape[1] == self.widths["X"] == n_columns:
            raise TreeLRError(f"The kernel tables are for {n_columns} columns, but the rows have shape {matrix.shape}.")
        assert (
            scores.shape == (len(matrix), self.n_outputs) and scores.dtype == np.float32 and scores.flags.c_contiguous
        )
        matrix = self._converted(matrix)
        job = (c_int64 * (JOB.itemsize // 8))(matrix.ctypes.data, len(matrix), *matrix.strides, scores.ctypes.data)
        if not self._code.score(self._model.state, job):
            raise MemoryError(NO_MEMORY)
