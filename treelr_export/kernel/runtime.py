"""The kernel inside this process: compiled in memory, with no compiler or linker on the machine."""

import ctypes
import importlib
import sys
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int64, c_void_p, py_object
from functools import cache
from typing import Any

import numpy as np

from treelr_export.errors import TreeLRError
from treelr_export.kernel import format as fmt
from treelr_export.kernel.cpython import C_API, NUMPY_API, emit_python
from treelr_export.kernel.entry_points import NO_MEMORY, emit_core
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.jit import cached, host_isas, host_triple, load_object, object_code
from treelr_export.model.arrays import Array, Dtype

_METH_O = 8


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
            emit_python(module, isa)
            return object_code(module, isa)

        name = f"{host_triple()}-{sys.implementation.cache_tag}-{object.__basicsize__}-{isa.name}.o"
        self.address = address = load_object(cached(name, build))
        self.open = ctypes.CFUNCTYPE(c_char_p, c_void_p, c_int64, c_int64, c_void_p, c_void_p)(
            address(f"open_{isa.name}")
        )
        self.score = ctypes.CFUNCTYPE(c_int64, c_void_p, c_void_p)(address(f"score_{isa.name}"))
        self.close = ctypes.CFUNCTYPE(None, c_void_p)(address(f"close_{isa.name}"))
        self.method = _MethodDef(b"score", address("python_score"), _METH_O, None)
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
        header = fmt.header_of(tables)
        self.n_columns = int(header["n_columns"])
        self.n_outputs = int(header["n_bias"]) + int(header["link"] == fmt.LOGISTIC)
        binding = np.array([self._model.state, id(None), id(np.ndarray), id(self.dtype), *self._code.c_api], np.uint64)
        new_function = _python_function("PyCFunction_NewEx", py_object, c_void_p, py_object, py_object)
        # The scores of an ndarray of the model's dtype and width, or None for anything else.
        self.try_scores: Callable[[object], Array | None] = new_function(
            ctypes.addressof(self._code.method), binding.tobytes(), self._model
        )

    def scores(self, matrix: Array) -> Array:
        """float32, (n_rows, n_outputs)."""
        scores = self.try_scores(matrix)
        if scores is None:
            scores = np.empty((len(matrix), self.n_outputs), np.float32)
            self.fill(matrix, scores)
        return scores

    def fill(self, matrix: Array, scores: Array) -> None:
        """Write the scores into a contiguous float32 array, with the interpreter lock released."""
        if matrix.ndim != 2 or matrix.shape[1] != self.n_columns:
            raise TreeLRError(
                f"The kernel tables are for {self.n_columns} columns, but the rows have shape {matrix.shape}."
            )
        assert (
            scores.shape == (len(matrix), self.n_outputs) and scores.dtype == np.float32 and scores.flags.c_contiguous
        )
        with np.errstate(over="ignore"):
            matrix = matrix.astype(self.dtype, copy=False)
        job = (c_int64 * 6)(matrix.ctypes.data, len(matrix), *matrix.strides, scores.ctypes.data, 0)
        if not self._code.score(self._model.state, job):
            raise MemoryError(NO_MEMORY)
