"""From a block's sums to its scores: add the bias and any offsets, apply the link, and write the rows out."""

import math

from llvmlite import ir

from treelr_export.kernel import format as fmt
from treelr_export.kernel.builder import F32, I32, I64, Value
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.stage import Stage

_SMALLEST_EXPONENT = -87.0  # exp of it is still a normal float32
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, which the low bits then hold
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact


def emit_finish(module: ir.Module, isa: Isa) -> Stage:
    b = Stage(module, isa, "finish")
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
    _write_scores(b)
    with b.when(b.job["best"].differs(0)):
        _write_best(b)
    b.ret()
    return b


def _exp(b: Stage, x: Value) -> Value:
    """exp(x) for x <= 0, within 3e-7 relative, and NaN for NaN."""
    low = x < _SMALLEST_EXPONENT
    shifted = x * (1 / math.log(2)) + _ROUNDER
    power = shifted - _ROUNDER
    rest = (x - power * _LN2_HIGH) - power * (math.log(2) - _LN2_HIGH)
    series = b.value(1 / math.factorial(6), x.type)
    for degree in range(5, -1, -1):
        series = b.math("fmuladd", series, rest, b.value(1 / math.factorial(degree), x.type))
    return b.select(~low, series * ((shifted.view(b.simd.ints) + 127) << 23).view(x.type), 0)


def _logistic(b: Stage, offset: Value, margin: Value) -> None:
    """Both probabilities from the smaller one's odds, so that each keeps its relative precision."""
    odds = _exp(b, 0 - b.math("fabs", margin))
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
        weight = _exp(b, (b.sums(margin) + offset).load(floats) - largest.value)
        (b.sums(margin) + offset).store(weight)
        total.value += weight
    scale = 1 / total.value
    with b.loop(0, n_margins) as margin:
        (b.sums(margin) + offset).store((b.sums(margin) + offset).load(floats) * scale)


def _write_scores(b: Stage) -> None:
    n_rows = b.job["n_rows"]
    n_outputs = b.tables.n_outputs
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
        with b.loop(1, b.tables.n_outputs) as output:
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
