"""The onnxruntime custom-operator library around the kernel, written against the C API's layout with no headers.

It calls nothing but onnxruntime, so it needs no C library. Each operator's kernel picks its instruction set when it
is created, and splits a large batch over onnxruntime's own thread pool.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import I8, I32, I64, POINTER, PTR, VOID, Builder, Operand, Type, Value
from treelr_export.kernel.cpuid import best_x86_isa
from treelr_export.kernel.entry_points import NO_MEMORY, slice_job
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.stage import ALLOCATOR, JOB, TABLES_AT, Tables
from treelr_export.model.arrays import Dtype

_API_VERSION = 17  # the first with KernelContext_ParallelFor
_API = {  # indices into OrtApi, a table of functions that only ever grows
    "CreateStatus": 0,
    "CreateCustomOpDomain": 26,
    "CustomOpDomain_Add": 27,
    "AddCustomOpDomain": 28,
    "GetTensorMutableData": 51,
    "GetTensorElementType": 60,
    "GetDimensionsCount": 61,
    "GetDimensions": 62,
    "GetTensorShapeElementCount": 64,
    "GetTensorTypeAndShape": 65,
    "AllocatorAlloc": 75,
    "AllocatorFree": 76,
    "GetAllocatorWithDefaultOptions": 78,
    "KernelContext_GetInput": 90,
    "KernelContext_GetOutput": 91,
    "ReleaseStatus": 93,
    "ReleaseTensorTypeAndShapeInfo": 99,
    "KernelInfoGetConstantInput_tensor": 249,
    "KernelContext_ParallelFor": 274,
}
_FLOAT, _UINT8, _INT64, _DOUBLE = 1, 2, 7, 11  # ONNX element types
_INVALID_ARGUMENT = 2
_TASK_ROWS, _MAX_TASKS = 512, 64

_KERNEL = np.dtype([(name, POINTER) for name in ("api", "allocator", "state", "score", "close")])
_WORK = np.dtype([("kernel", POINTER), ("job", POINTER), ("task_rows", "u8"), ("failed", "u8")])


class _OrtFunction(Builder):
    """A function that calls OrtApi. Set `api` first."""

    api: Value

    def raw(self, name: str, *args: Operand, result: Type = PTR) -> Value:
        return self.call(self.api.get(POINTER, _API[name]), *args, result=result)

    def check(self, name: str, *args: Operand) -> None:
        """Call, and hand any failure to the caller."""
        status = self.raw(name, *args)
        with self.when(status.differs(0)):
            self.ret(status)

    def fetch(self, name: str, *args: Operand, result: Type = PTR) -> Value:
        """`check`, for a function whose last parameter is its result."""
        out = self.stack(result)
        self.check(name, *args, out)
        return out.load(result)

    def refuse(self, condition: Value, message: "Value | str") -> None:
        with self.when(condition):
            text = self.constant(message) if isinstance(message, str) else message
            self.ret(self.raw("CreateStatus", self.value(_INVALID_ARGUMENT, I32), text))


def emit_plugin(isas: Sequence[Isa], system: str) -> ir.Module:
    """The library's own module. It is linked with `emit_core` of each of `isas`."""
    module = ir.Module("treelr_plugin")
    allocate, release = _emit_allocator(module)
    destroy, task = _emit_destroy(module, release), _emit_task(module)
    operators = []
    dtypes: tuple[Dtype, ...] = ("float32", "float64")
    for dtype in dtypes:
        create = _emit_create(module, isas, dtype, allocate, release)
        for labels in (False, True):
            operators.append(
                _custom_op(module, dtype, labels, create, _emit_compute(module, dtype, labels, task), destroy)
            )

    b = _OrtFunction(module, "RegisterCustomOps", [PTR, PTR], PTR, public=True)
    _stay_loaded(b, system)
    b.api = b.call(b.args[1].load(PTR), b.value(_API_VERSION, I32), result=PTR)  # OrtApiBase.GetApi
    with b.when(b.api.equals(0)):
        b.ret(0)  # the runtime is too old: register nothing, and the standard body runs
    # The domain must outlive every session, so it is never freed.
    domain = b.fetch("CreateCustomOpDomain", b.constant(fmt.DOMAIN))
    for operator in operators:
        b.check("CustomOpDomain_Add", domain, b.address_of(operator))
    b.check("AddCustomOpDomain", b.args[0], domain)
    b.ret(0)
    if system == "windows":  # what a C runtime would otherwise supply
        b.function.linkage = "dllexport"
        Builder(module, "DllMain", [PTR, I32, PTR], I32, public=True).ret(1)
        ir.GlobalVariable(module, I32, "_fltused").initializer = I32(0)
    return module


def _stay_loaded(b: Builder, system: str) -> None:
    """Java's `SessionOptions.close()` unloads the library even under live sessions, so it pins itself in memory."""
    module_info = b.stack(PTR, 4)
    if system == "windows":
        pin_from_address = b.value(0x1 | 0x4, I32)
        b.call("GetModuleHandleExW", pin_from_address, b.address_of(b), module_info, result=I32)
    elif system == "macos":
        with b.when(b.call("dladdr", b.address_of(b), module_info, result=I32).differs(0)):
            lazy_no_delete = b.value(0x1 | 0x80, I32)
            b.call("dlopen", module_info.load(PTR), lazy_no_delete, result=PTR)


def _emit_allocator(module: ir.Module) -> tuple[Builder, Builder]:
    allocate = b = _OrtFunction(module, "allocate", [PTR, I64], PTR)
    kernel, out = b.args[0].record(_KERNEL), b.stack(PTR)
    b.api = kernel["api"]
    status = b.raw("AllocatorAlloc", kernel["allocator"], b.args[1], out)
    with b.when(status.differs(0)):
        b.raw("ReleaseStatus", status, result=VOID)
        b.ret(0)
    b.ret(out.load(PTR))

    b = _OrtFunction(module, "release", [PTR, PTR])
    kernel = b.args[0].record(_KERNEL)
    b.api = kernel["api"]
    b.raw("AllocatorFree", kernel["allocator"], b.args[1])
    b.ret()
    return allocate, b


def _emit_create(module: ir.Module, isas: Sequence[Isa], dtype: Dtype, allocate: Builder, release: Builder) -> Builder:
    b = _OrtFunction(module, f"create_{dtype}", [PTR] * 4, PTR)
    _, b.api, info, out = b.args
    is_constant = b.stack(I32)
    tensor = b.fetch("KernelInfoGetConstantInput_tensor", info, 1, is_constant)
    b.refuse(is_constant.load(I32).equals(0), "The kernel tables must be a constant initializer.")
    shape = b.fetch("GetTensorTypeAndShape", tensor)
    n_bytes = b.fetch("GetTensorShapeElementCount", shape, result=I64)
    element = b.fetch("GetTensorElementType", shape, result=I32)
    b.raw("ReleaseTensorTypeAndShapeInfo", shape, result=VOID)
    b.refuse(element.differs(_UINT8), "The kernel tables must be uint8.")
    tables = b.fetch("GetTensorMutableData", tensor)
    heap = b.fetch("GetAllocatorWithDefaultOptions")

    kernel = b.fetch("AllocatorAlloc", heap, _KERNEL.itemsize).record(_KERNEL)
    kernel["api"], kernel["allocator"] = b.api, heap
    allocator = b.stack(I8, ALLOCATOR.itemsize).record(ALLOCATOR)
    allocator["allocate"] = b.address_of(allocate)
    allocator["release"] = b.address_of(release)
    allocator["context"] = kernel.start
    for choice in b.cases(best_x86_isa(b, isas) if len(isas) > 1 else b.value(0), range(len(isas))):
        name, item = isas[choice].name, np.dtype(dtype).itemsize
        kernel["score"] = b.address_of(b.declare(f"score_{name}", [PTR, PTR], I64))
        kernel["close"] = b.address_of(b.declare(f"close_{name}", [PTR], VOID))
        message = b.call(f"open_{name}", tables, n_bytes, item, allocator.start, kernel.address("state"), result=PTR)
        with b.when(message.differs(0)):
            b.call(release, kernel.start, kernel.start)
        b.refuse(message.differs(0), message)
    out.store(kernel.start)
    b.ret(0)
    return b


def _emit_destroy(module: ir.Module, release: Builder) -> Builder:
    b = Builder(module, "destroy", [PTR])
    kernel = b.args[0].record(_KERNEL)
    with b.when(kernel.start.differs(0)):
        b.call(kernel["close"], kernel["state"])
        b.call(release, kernel.start, kernel.start)
    b.ret()
    return b


def _emit_task(module: ir.Module) -> Builder:
    b = Builder(module, "task", [PTR, I64])
    work = b.args[0].record(_WORK)
    kernel, count = work["kernel"].record(_KERNEL), work["task_rows"]
    part = slice_job(b, kernel["state"], work["job"].record(JOB), b.args[1] * count, count)
    with b.when(b.call(kernel["score"], kernel["state"], part.start, result=I64).equals(0)):
        work["failed"] = 1
    b.ret()
    return b


def _emit_compute(module: ir.Module, dtype: Dtype, labels: bool, task: Builder) -> Builder:
    b = _OrtFunction(module, f"compute_{fmt.operator_name(dtype, labels=labels)}", [PTR, PTR], PTR)
    kernel = b.args[0].record(_KERNEL)
    context = b.args[1]
    item = np.dtype(dtype).itemsize
    b.api, tables = kernel["api"], Tables(kernel["state"] + TABLES_AT)
    x = b.fetch("KernelContext_GetInput", context, 0)
    shape, dims = b.fetch("GetTensorTypeAndShape", x), b.stack(I64, 2)
    rank = b.fetch("GetDimensionsCount", shape, result=I64)
    b.check("GetDimensions", shape, dims, 2)
    b.raw("ReleaseTensorTypeAndShapeInfo", shape, result=VOID)
    b.refuse(rank.differs(2), "X must have two dimensions.")
    b.refuse(
        dims.get("i8", 1).differs(tables["n_columns"]), "X does not have the columns that the kernel tables are for."
    )

    n_rows, job = dims.get("i8", 0), b.stack(I8, JOB.itemsize).record(JOB)
    dims.put("i8", 1, tables.n_outputs)

    def output(index: int, rank: int) -> Value:
        return b.fetch("GetTensorMutableData", b.fetch("KernelContext_GetOutput", context, index, dims, rank))

    job["x"], job["n_rows"] = b.fetch("GetTensorMutableData", x), n_rows
    job["row_stride"], job["column_stride"] = tables["n_columns"] * item, item
    job["scores"], job["best"] = output(0, 2), output(1, 1) if labels else 0
    work = b.stack(I8, _WORK.itemsize).record(_WORK)
    task_rows = (n_rows // (_TASK_ROWS * _MAX_TASKS) + 1) * _TASK_ROWS
    work["kernel"] = kernel.start
    work["job"] = job.start
    work["task_rows"] = task_rows
    work["failed"] = 0
    for one_task in b.branches(n_rows <= _TASK_ROWS):
        if one_task:
            b.call(task, work.start, 0)
        else:
            n_tasks = (n_rows + task_rows - 1) // task_rows
            b.check("KernelContext_ParallelFor", context, b.address_of(task), n_tasks, 0, work.start)
    b.refuse(work["failed"].differs(0), NO_MEMORY)
    b.ret(0)
    return b


def _custom_op(
    module: ir.Module, dtype: Dtype, labels: bool, create: Builder, compute: Builder, destroy: Builder
) -> ir.GlobalVariable:
    """A constant `struct OrtCustomOp`, as of API version 17."""
    name = fmt.operator_name(dtype, labels=labels)

    def getter(result: Type, first: int | str, second: int | None = None) -> ir.Function:
        """A function of (operator, index). Some callers pass no index, and then it is not read."""
        b = Builder(module, module.get_unique_name(f"{name}_field"), [PTR, I64], result)
        value = b.constant(first) if isinstance(first, str) else b.value(first, result)
        b.ret(value if second is None else b.select(b.args[1].equals(0), value, second))
        return b.function

    zero, one, null = getter(I32, 0), getter(I32, 1), PTR(None)
    members = [
        I32(_API_VERSION),
        null,  # CreateKernel; its V2 below can report an error
        getter(PTR, name),
        getter(PTR, "CPUExecutionProvider"),
        *(getter(I32, _FLOAT if dtype == "float32" else _DOUBLE, _UINT8), getter(I64, 2)),  # inputs
        *(getter(I32, _FLOAT, _INT64), getter(I64, 2 if labels else 1)),  # outputs
        *(null, destroy.function),  # KernelCompute, KernelDestroy
        *(zero, zero, zero),  # every input and output is required; default memory
        *(one, one, one, one),  # for variadic inputs and outputs, of which there are none
        *(create.function, compute.function),  # CreateKernelV2, KernelComputeV2
        null,  # InferOutputShapeFn
        *(one, getter(I32, 2**31 - 1)),  # the first and last opset
    ]
    value = ir.Constant.literal_struct(members)
    operator = ir.GlobalVariable(module, value.type, name)
    operator.linkage = "internal"
    operator.global_constant = True
    operator.initializer = value
    return operator
