"""The entry point for columns that are read in place.

    score_columns(template, sources, rows, scores, first_row)

`template` is an array with an `INPUT` for each of the row tables' columns, and `sources` a list with an item for each;
`sources` says what those and `rows` may be. It fills the array `scores` with those of the rows from `first_row` on, and
returns None. If any column is `undecided`, it returns that field of each as bytes instead.
"""

from llvmlite import ir

from treelr_export.kernel.builder import I64, POINTER, PTR, Value, vector
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.python.binding import ARRAY, LIST, Entry
from treelr_export.kernel.python.sources import emit_describe
from treelr_export.kernel.rows.reading import INPUT, KINDS
from treelr_export.kernel.stage import JOB


def emit_column_entry(module: ir.Module, isa: Isa) -> None:
    describe = emit_describe(module)
    b = Entry(module, "python_score_columns", [PTR, PTR, I64], PTR, public=True)
    b.bind(b.args[0])
    template, sources, rows, scores, first_row = (b.args[1].get(POINTER, index) for index in range(5))
    n_columns, job = sources.record(LIST)["length"], b.zeros(JOB)
    job["scores"], job["n_rows"] = scores.record(ARRAY)["data"], scores.record(ARRAY)["shape"].get("i8")
    job["first_row"] = b.integer(first_row)[0]
    size = n_columns * INPUT.itemsize
    inputs = job["inputs"] = b.api(
        "PyMem_RawMalloc", 2 * size + n_columns + 1
    )  # then those of any codes, and the result
    with b.when(inputs.equals(0)):
        b.ret(b.api("PyErr_NoMemory"))

    def finish(result: Value) -> None:
        b.call(b.binding["PyMem_RawFree"], inputs)
        b.ret(result)

    def finish_if_undecided() -> None:
        flags, undecided = inputs + 2 * size, b.variable(0)
        with b.loop(0, n_columns) as index:
            flags.put("u1", index, inputs.record(INPUT, index)["undecided"])
            undecided.value |= flags.get("u1", index)
        with b.when(undecided.value.differs(0)):
            finish(b.api("PyBytes_FromStringAndSize", flags, n_columns))

    with b.loop(0, size, 64) as at:
        (inputs + at).store((template.record(ARRAY)["data"] + at).load(vector(I64, 8)))
    has_objects = b.variable(b.value(0).differs(0))
    with b.loop(0, n_columns) as index:
        column, source = inputs.record(INPUT, index), sources.record(LIST)["items"].get(POINTER, index)
        n_values = b.call(describe, b.binding.start, column.start, source, rows, column.start + size)
        column["undecided"] = (n_values < job["first_row"] + job["n_rows"]).to(I64)
        has_objects.value |= column["kind"].equals(KINDS.index("objects"))
    finish_if_undecided()
    with b.when(~b.score(isa, job, needs_lock=has_objects.value)):
        finish(b.api("PyErr_NoMemory"))
    finish_if_undecided()
    b.call(b.binding["PyMem_RawFree"], inputs)
    b.return_none()
