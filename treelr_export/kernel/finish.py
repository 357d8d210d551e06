"""From a block's sums to its scores: add the bias and any offsets, apply the link, and write the rows out."""

import math

from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import F32, I32, I64, Value
from treelr_export.kernel.elementary import exp
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.rows.link_steps import emit_link_steps
from treelr_export.kernel.stage import Stage


def emit_finish(module: ir.Module, isa: Isa) -> Stage:
    link_steps = emit_link_steps(module, isa)
    b = Stage(module, isa, "finish")
    for has_steps in b.branches(b.rows["n_steps"] > 0):
        if has_steps:
            b.run(link_steps)
        else:
            _add_bias_and_link(b)
    _write_scores(b)
    with b.when(b.job["best"].differs(0)):
        _write_best(b)
    b.ret()
    return b


def _add_bias_and_link(b: Stage) -> None:
    n_rows = b.job["n_rows"]
    n_margins = b.tables["n_bias"]
    bias = b.tables.section("bias")
    with b.loop(0, b.tables["n_offsets"]) as margin, b.loop(0, n_rows) as row:
        column = b.tables["n_columns"] - n_margins + margin
        source = b.job["x"] + row * b.job["row_stride"] + column * b.job["column_stride"]
        for item in b.cases(b.tables["item_size"], (4, 8)):
            b.sums(margin).put("f4", row, b.sums(margin).get("f4", row) + source.get(f"f{item}").to(F32))

    for link in b.cases(b.tables["link"], (fmt.IDENTITY, fmt.LOGISTIC, fmt.SOFTMAX)):
        with b.loop(0, n_rows * 4, b.simd.size) as offset:
            if link == fmt.LOGISTIC:
                _logistic(b, offset, (b.sums(0) + offset).load(b.simd.floats) + bias.get("f4"))
                continue
            with b.loop(0, n_margins) as margin:
                address = b.sums(margin) + offset
                address.store(address.load(b.simd.floats) + bias.get("f4", margin))
            if link == fmt.SOFTMAX:
                _softmax(b, offset)


def _logistic(b: Stage, offset: Value, margin: Value) -> None:
    """Both probabilities from the smaller one's odds, so that each keeps its relative precision."""
    odds = exp(b, 0 - b.math("fabs", margin))
    larger = 1 / (odds + 1)
    smaller = odds * larger
    (b.sums(0) + offset).store(b.select(margin > 0, smaller, larger))
    (b.sums(1) + offset).store(b.select(margin > 0, larger, smaller))


def _softmax(b: Stage, offset: Value) -> None:
    floats, n_margins = b.simd.floats, b.tables["n_bias"]
    largest, total = b.variable(-math.inf, floats), b.variable(0, floats)
    with b.loop(0, n_margins) as margin:
        largest.value = b.maximum((b.sums(margin) + offset).load(floats), largest.value)
    with b.loop(0, n_margins) as margin:
        weight = exp(b, (b.sums(margin) + offset).load(floats) - largest.value)
        (b.sums(margin) + offset).store(weight)
        total.value += weight
    scale = 1 / total.value
    with b.loop(0, n_margins) as margin:
        (b.sums(margin) + offset).store((b.sums(margin) + offset).load(floats) * scale)


def _write_scores(b: Stage) -> None:
    n_rows = b.job["n_rows"]
    n_outputs = b.state["n_outputs"]
    scores = b.job["scores"]
    lanes = b.simd.size // 4
    n_vector_rows = b.select(n_outputs <= 2, n_rows // lanes * lanes, 0)
    for count in b.cases(n_outputs, (1, 2)):
        with b.loop(0, n_vector_rows, lanes) as row:
            parts = [(b.sums(output) + row * 4).load(b.simd.floats) for output in range(count)]
            picks = [lane + output * lanes for lane in range(lanes) for output in range(count)]
            (scores + row * (4 * count)).store(b.shuffle(parts[0], parts[-1], picks))
    with b.loop(n_vector_rows, n_rows) as row, b.loop(0, n_outputs) as output:
        scores.put("f4", row * n_outputs + output, b.sums(output).get("f4", row))


def _write_best(b: Stage) -> None:
    """The first of each row's highest scores."""
    n_rows = b.job["n_rows"]
    lanes = b.simd.size // 4
    spilled = b.stack(b.simd.ints)
    with b.loop(0, n_rows, lanes) as row:
        highest = b.variable((b.sums(0) + row * 4).load(b.simd.floats))
        best = b.variable(0, b.simd.ints)
        with b.loop(1, b.state["n_outputs"]) as output:
            score = (b.sums(output) + row * 4).load(b.simd.floats)
            best.value = b.select(score > highest.value, output.to(I32), best.value)
            highest.value = b.maximum(score, highest.value)
        for is_full_vector in b.branches(row + lanes <= n_rows):
            if is_full_vector:
                (b.job["best"] + row * 8).store(best.value.to(I64))
                continue
            spilled.store(best.value)
            with b.loop(row, n_rows) as tail_row:
                b.job["best"].put("i8", tail_row, spilled.get("u4", tail_row - row))
