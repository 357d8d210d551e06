"""A CPython entry point, so that scoring one row costs a C call and a new array rather than microseconds of ctypes.

    def score(binding, X):
        if X is not an ndarray of the model's dtype and width: return None
        scores = a new float32 array; kernel.score(state, X, scores); return scores

It reads the fields of `ndarray` and `bytes` that their C headers expose. Every address comes in through the binding.
"""

import numpy as np
from llvmlite import ir

from treelr_export.kernel.builder import I8, I32, I64, POINTER, PTR, Builder
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.stage import JOB, TABLES_AT, Tables

NUMPY_API = {"PyArray_New": 93, "PyArray_EquivTypes": 182}  # with their indices in NumPy's table of C functions
C_API = ("Py_IncRef", "Py_DecRef", "PyErr_NoMemory", "PyEval_SaveThread", "PyEval_RestoreThread")
BINDING = np.dtype([(name, POINTER) for name in ("state", "none", "ndarray", "dtype", *NUMPY_API, *C_API)])
_HEAD = object.__basicsize__
_ARRAY = np.dtype(
    {
        "names": ["type", "data", "ndim", "shape", "strides", "dtype"],
        "formats": [POINTER, POINTER, "i4", POINTER, POINTER, POINTER],
        "offsets": [_HEAD - 8, _HEAD, _HEAD + 8, _HEAD + 16, _HEAD + 24, _HEAD + 40],
    }
)
_MIN_ROWS_TO_UNLOCK = 16  # for fewer, handing over the interpreter lock costs more than it frees


def emit_python(module: ir.Module, isa: Isa) -> None:
    b = Builder(module, "python_score", [PTR, PTR], PTR, public=True)
    binding = (b.args[0] + (bytes.__basicsize__ - 1)).record(BINDING)
    array = b.args[1].record(_ARRAY)
    tables, null = Tables(binding["state"] + TABLES_AT), b.value(0, PTR)

    def decline() -> None:
        b.call(binding["Py_IncRef"], binding["none"])
        b.ret(binding["none"])

    with b.when(array["type"].differs(binding["ndarray"])):
        decline()
    with b.when(array["ndim"].differs(2)):
        decline()
    with b.when(array["dtype"].differs(binding["dtype"])):  # an unpickled array has its own copy of the dtype
        same = b.call(binding["PyArray_EquivTypes"], array["dtype"], binding["dtype"], result=I8)
        with b.when(same.equals(0)):
            decline()
    with b.when(array["shape"].get("i8", 1).differs(tables["n_columns"])):
        decline()

    n_rows, shape = array["shape"].get("i8", 0), b.stack(I64, 2)
    shape.put("i8", 0, n_rows)
    shape.put("i8", 1, tables.n_outputs)
    two, float32, zero = (b.value(number, I32) for number in (2, np.dtype("f4").num, 0))
    arguments = binding["ndarray"], two, shape, float32, null, null, zero, zero, null
    scores = b.call(binding["PyArray_New"], *arguments, result=PTR)
    with b.when(scores.equals(0)):
        b.ret(0)
    job = b.stack(I8, JOB.itemsize).record(JOB)
    job["x"], job["n_rows"], job["scores"], job["best"] = array["data"], n_rows, scores.record(_ARRAY)["data"], 0
    job["row_stride"], job["column_stride"] = array["strides"].get("i8", 0), array["strides"].get("i8", 1)

    thread = b.variable(null)
    with b.when(n_rows >= _MIN_ROWS_TO_UNLOCK):
        thread.value = b.call(binding["PyEval_SaveThread"], result=PTR)
    done = b.call(f"score_{isa.name}", binding["state"], job.start)
    with b.when(thread.value.differs(0)):
        b.call(binding["PyEval_RestoreThread"], thread.value)
    with b.when(done.equals(0)):
        b.call(binding["Py_DecRef"], scores)
        b.ret(b.call(binding["PyErr_NoMemory"], result=PTR))
    b.ret(scores)

    # The kernel's allocator, whose context is the pair (PyMem_RawMalloc, PyMem_RawFree).
    b = Builder(module, "python_allocate", [PTR, I64], PTR, public=True)
    b.ret(b.call(b.args[0].get(POINTER, 0), b.args[1], result=PTR))
    b = Builder(module, "python_release", [PTR, PTR], public=True)
    b.call(b.args[0].get(POINTER, 1), b.args[1])
    b.ret()
