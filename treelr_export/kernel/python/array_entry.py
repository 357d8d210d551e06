"""The entry point for a NumPy matrix, and the kernel's allocator in this process.

def score(binding, X):
    if X is not an ndarray of the model's dtype and width, or the model also reads text: return None
    scores = a new float32 array; kernel.score(state, X, scores); return scores
"""

import numpy as np
from llvmlite import ir

from treelr_export.kernel.builder import I8, I32, I64, POINTER, PTR, Builder
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.python.binding import ARRAY, Entry
from treelr_export.kernel.stage import JOB, STATE, RowTables, width_of_x


def emit_array_entry(module: ir.Module, isa: Isa) -> None:
    b = Entry(module, "python_score", [PTR, PTR], PTR, public=True)
    b.bind(b.args[0])
    binding, array = b.binding, b.args[1].record(ARRAY)
    state, null = binding["state"].record(STATE), b.value(0, PTR)
    rows = RowTables(state["row_tables"])
    with b.when(~b.is_a(array.start, np.ndarray)):
        b.return_none()
    with b.when(array["ndim"].differs(2) | (rows["width_X_text"] | rows["width_X_int"]).differs(0)):
        b.return_none()
    with b.when(array["dtype"].differs(binding["dtype"])):  # an unpickled array has its own copy of the dtype
        same = b.api("PyArray_EquivTypes", array["dtype"], binding["dtype"], result=I8)
        with b.when(same.equals(0)):
            b.return_none()
    with b.when(array["shape"].get("i8", 1).differs(width_of_x(state))):
        b.return_none()

    n_rows, shape = array["shape"].get("i8", 0), b.stack(I64, 2)
    shape.put("i8", 0, n_rows)
    shape.put("i8", 1, state["n_outputs"])
    two, float32, zero = (b.value(number, I32) for number in (2, np.dtype("f4").num, 0))
    scores = b.api("PyArray_New", binding["ndarray"], two, shape, float32, null, null, zero, zero, null)
    with b.when(scores.equals(0)):
        b.ret(0)
    job = b.zeros(JOB)
    job["x"], job["n_rows"], job["scores"] = array["data"], n_rows, scores.record(ARRAY)["data"]
    job["row_stride"], job["column_stride"] = array["strides"].get("i8", 0), array["strides"].get("i8", 1)
    with b.when(~b.score(isa, job, needs_lock=b.value(0).differs(0))):
        b.call(binding["Py_DecRef"], scores)
        b.ret(b.api("PyErr_NoMemory"))
    b.ret(scores)


def emit_allocator(module: ir.Module) -> None:
    """Its context is the pair (PyMem_RawMalloc, PyMem_RawFree)."""
    b = Builder(module, "python_allocate", [PTR, I64], PTR, public=True)
    b.ret(b.call(b.args[0].get(POINTER, 0), b.args[1], result=PTR))
    b = Builder(module, "python_release", [PTR, PTR], public=True)
    b.call(b.args[0].get(POINTER, 1), b.args[1])
    b.ret()
