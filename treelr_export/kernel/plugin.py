"""The onnxruntime custom-operator library around the kernel, written against the C API's layout with no headers.

It calls nothing but onnxruntime, so it needs no C library. Each operator's kernel picks its instruction set when it
is created, and splits a large batch over onnxruntime's own thread pool.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import I8, I32, I64, POINTER, PTR, VOID, Builder, Operand, Record, Type, Value
from treelr_export.kernel.cpuid import best_x86_isa
from treelr_export.kernel.entry_points import NO_MEMORY, slice_job
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.stage import ALLOCATOR, JOB, STATE, RowTables, width_of_x

_API_VERSION = 17  # the first with KernelContext_ParallelFor
_API = {  # indices into OrtApi, a table of functions that only ever grows
    "CreateStatus": 0,
    "CreateCustomOpDomain": 26,
    "CustomOpDomain_Add": 27,
    "AddCustomOpDomain": 28,
    "GetTensorMutableData": 51,
    "GetStringTensorDataLength": 53,
    "GetStringTensorContent": 54,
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
_FLOAT, _UINT8, _INT64, _STRING, _DOUBLE = 1, 2, 7, 8, 11  # ONNX element types
_INVALID_ARGUMENT = 2
_TASK_ROWS, _MAX_TASKS = 512, 64

_KERNEL = np.dtype([(name, POINTER) for name in ("api", "allocator", "state", "score", "close", "options")])
_OPTIONS = np.dtype([(name, "u8") for name in ("item_size", "labels", "text", "ints")])  # of a `fmt.Operator`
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
    create, compute = _emit_create(module, isas, allocate, release, destroy), _emit_compute(module, task)
    operators = [_custom_op(module, operator, create, compute, destroy) for operator in fmt.OPERATORS]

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


def _emit_create(
    module: ir.Module, isas: Sequence[Isa], allocate: Builder, release: Builder, destroy: Builder
) -> Builder:
    b = _OrtFunction(module, "create", [PTR] * 4, PTR)
    options, (b.api, info, out) = b.args[0].record(_OPTIONS), b.args[1:]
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
    kernel["api"], kernel["allocator"], kernel["options"] = b.api, heap, options.start
    allocator = b.stack(I8, ALLOCATOR.itemsize).record(ALLOCATOR)
    allocator["allocate"] = b.address_of(allocate)
    allocator["release"] = b.address_of(release)
    allocator["context"] = kernel.start
    for choice in b.cases(best_x86_isa(b, isas) if len(isas) > 1 else b.value(0), range(len(isas))):
        name, item = isas[choice].name, options["item_size"]
        kernel["score"] = b.address_of(b.declare(f"score_{name}", [PTR, PTR], I64))
        kernel["close"] = b.address_of(b.declare(f"close_{name}", [PTR], VOID))
        message = b.call(f"open_{name}", tables, n_bytes, item, allocator.start, kernel.address("state"), result=PTR)
        with b.when(message.differs(0)):
            b.call(release, kernel.start, kernel.start)
        b.refuse(message.differs(0), message)
    rows = RowTables(kernel["state"].record(STATE)["row_tables"])
    lacks_input = (rows["width_X_text"].differs(0).to(I64) > options["text"]) | (
        rows["width_X_int"].differs(0).to(I64) > options["ints"]
    )
    with b.when(lacks_input):
        b.call(destroy, kernel.start)
    b.refuse(lacks_input, "The kernel tables in this model are damaged (inputs). Export the model again.")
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


def _emit_compute(module: ir.Module, task: Builder) -> Builder:
    run = _emit_run(module, task)
    b = _OrtFunction(module, "compute", [PTR, PTR], PTR)
    kernel, context = b.args[0].record(_KERNEL), b.args[1]
    state, options, b.api = kernel["state"].record(STATE), kernel["options"].record(_OPTIONS), kernel["api"]
    rows, dims, job = RowTables(state["row_tables"]), b.stack(I64, 2), b.zeros(JOB)

    def tensor(name: str, index: Operand, width: Value) -> Value:
        value = b.fetch("KernelContext_GetInput", context, index)
        shape = b.fetch("GetTensorTypeAndShape", value)
        rank = b.fetch("GetDimensionsCount", shape, result=I64)
        b.check("GetDimensions", shape, dims, 2)
        b.raw("ReleaseTensorTypeAndShapeInfo", shape, result=VOID)
        b.refuse(rank.differs(2), f"{name} must have two dimensions.")
        b.refuse(dims.get("i8", 1).differs(width), f"{name} does not have the columns that the kernel tables are for.")
        if name != "X":
            b.refuse(dims.get("i8", 0).differs(job["n_rows"]), f"{name} must have as many rows as X.")
        return value

    def output(index: int, rank: int) -> Value:
        return b.fetch("GetTensorMutableData", b.fetch("KernelContext_GetOutput", context, index, dims, rank))

    job["x"] = b.fetch("GetTensorMutableData", tensor("X", 0, width_of_x(state)))
    job["n_rows"] = dims.get("i8", 0)
    job["row_stride"], job["column_stride"] = width_of_x(state) * options["item_size"], options["item_size"]
    dims.put("i8", 1, state["n_outputs"])
    job["scores"] = output(0, 2)
    with b.when(options["labels"].differs(0)):
        job["best"] = output(1, 1)
    with b.when(options["ints"].differs(0)):
        job["ids"] = b.fetch("GetTensorMutableData", tensor("X_int", options["text"] + 2, rows["width_X_int"]))
    with b.when(options["text"].equals(0)):
        b.ret(b.call(run, kernel.start, context, job.start))
    b.ret(_run_with_text(b, run, tensor("X_text", 2, rows["width_X_text"]), job["n_rows"] * rows["width_X_text"], job))
    return b


def _run_with_text(b: _OrtFunction, run: Builder, text: Value, n_values: Value, job: Record) -> Value:
    """The C API gives a string tensor only as a copy."""
    kernel, n_bytes = b.args[0].record(_KERNEL), b.fetch("GetStringTensorDataLength", text, result=I64)
    job["text_ends"] = b.fetch("AllocatorAlloc", kernel["allocator"], (n_values + 1) * 8 + n_bytes)
    job["text"] = job["text_ends"] + (n_values + 1) * 8
    job["text_ends"].put("u8", n_values, n_bytes)
    status = b.variable(b.raw("GetStringTensorContent", text, job["text"], n_bytes, job["text_ends"], n_values))
    with b.when(status.value.equals(0)):
        status.value = b.call(run, kernel.start, b.args[1], job.start)
    b.raw("AllocatorFree", kernel["allocator"], job["text_ends"])
    return status.value


def _emit_run(module: ir.Module, task: Builder) -> Builder:
    """`run(kernel, context, job)` gives a status."""
    b = _OrtFunction(module, "run", [PTR, PTR, PTR], PTR)
    kernel, context, job = b.args
    b.api, n_rows, work = kernel.record(_KERNEL)["api"], job.record(JOB)["n_rows"], b.zeros(_WORK)
    task_rows = (n_rows // (_TASK_ROWS * _MAX_TASKS) + 1) * _TASK_ROWS
    work["kernel"], work["job"], work["task_rows"] = kernel, job, task_rows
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
    module: ir.Module, operator: fmt.Operator, create: Builder, compute: Builder, destroy: Builder
) -> ir.GlobalVariable:
    """A constant `struct OrtCustomOp`, as of API version 17."""

    def getter(result: Type, *values: int | str) -> ir.Function:
        """A function of (operator, index). With one value, some callers pass no index, and it is not read."""
        name = "_".join(map(str, ("get", result, *values)))
        if name not in module.globals:
            b = Builder(module, name, [PTR, I64], result)
            chosen, *others = (b.constant(v) if isinstance(v, str) else b.value(v, result) for v in values)
            for index, other in enumerate(others, start=1):
                chosen = b.select(b.args[1].equals(index), other, chosen)
            b.ret(chosen)
        return module.globals[name]

    b = Builder(module, f"create_{operator.name}", [PTR] * 4, PTR)
    options = [np.dtype(operator.dtype).itemsize, operator.labels, operator.text, operator.ints]
    b.ret(b.call(create, b.constant(options), *b.args[1:]))
    inputs = [_FLOAT if operator.dtype == "float32" else _DOUBLE, _UINT8]
    inputs += [_STRING] * operator.text + [_INT64] * operator.ints
    zero, one, null = getter(I32, 0), getter(I32, 1), PTR(None)
    members = [
        I32(_API_VERSION),
        null,  # CreateKernel; its V2 below can report an error
        getter(PTR, operator.name),
        getter(PTR, "CPUExecutionProvider"),
        *(getter(I32, *inputs), getter(I64, len(inputs))),
        *(getter(I32, _FLOAT, _INT64), getter(I64, 1 + operator.labels)),  # outputs
        *(null, destroy.function),  # KernelCompute, KernelDestroy
        *(zero, zero, zero),  # every input and output is required; default memory
        *(one, one, one, one),  # for variadic inputs and outputs, of which there are none
        *(b.function, compute.function),  # CreateKernelV2, KernelComputeV2
        null,  # InferOutputShapeFn
        *(one, getter(I32, 2**31 - 1)),  # the first and last opset
    ]
    value = ir.Constant.literal_struct(members)
    variable = ir.GlobalVariable(module, value.type, operator.name)
    variable.linkage, variable.global_constant, variable.initializer = "internal", True, value
    return variable
