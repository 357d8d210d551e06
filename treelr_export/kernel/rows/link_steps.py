"""Any link, in float64, as `model.evaluate` defines it. Each step works on a vector of rows at a time."""

import math
from collections.abc import Callable

from llvmlite import ir

from treelr_export.kernel.builder import F32, F64, I64, Record, Value, vector
from treelr_export.kernel.elementary import exp, log
from treelr_export.kernel.isa import Isa
from treelr_export.kernel.rows.row_format import STEP_KINDS
from treelr_export.kernel.stage import Stage


def emit_link_steps(module: ir.Module, isa: Isa) -> Stage:
    """The registers hold the bias and terms. The scores replace the trees' sums."""
    b = Stage(module, isa, "link_steps")
    n_margins, floats = b.rows["n_bias"], vector(F32, b.simd.size // 8)
    shift = b.tables["n_bias"].differs(n_margins).to(I64)  # two sums make a margin where they are in higher precision
    with b.loop(0, b.tables["n_bias"]) as index, b.doubles() as row:
        address = b.register(index >> shift) + row * 8
        address.store(address.load(b.simd.of(F64)) + (b.sums(index) + row * 4).load(floats).to(F64))
    with b.loop(0, b.rows["n_steps"]) as index:
        step = b.rows.record("steps", index)
        for kind in b.cases(step["kind"], range(len(STEP_KINDS))):
            with b.doubles() as row:
                getattr(_Step(b, step, row), STEP_KINDS[kind])()
    with b.loop(0, b.rows["n_scores"]) as output, b.doubles() as row:
        scores = b.register(b.rows["n_registers"] - b.rows["n_scores"] + output) + row * 8
        (b.sums(output) + row * 4).store(scores.load(b.simd.of(F64)).to(F32))
    b.ret()
    return b


class _Step:
    """A method for each of `STEP_KINDS` emits it for one vector of rows."""

    def __init__(self, b: Stage, step: Record, row: Value) -> None:
        self.b, self.step, self.row, self.doubles = b, step, row, b.simd.of(F64)
        self.n_inputs, self.parameters = step["n_inputs"], b.rows.record("parameters", step["first_parameter"]).start

    def _input(self, index: Value | int) -> Value:
        return (self.b.register(self.step["first_input"] + index) + self.row * 8).load(self.doubles)

    def _output(self, index: Value | int) -> Value:
        return self.b.register(self.step["first_output"] + index) + self.row * 8

    def _each(self, function: Callable[[Value], Value]) -> None:
        with self.b.loop(0, self.n_inputs) as index:
            self._output(index).store(function(self._input(index)))

    def _clip(self, x: Value, low: Value, high: Value) -> Value:
        """It keeps NaN."""
        return self.b.select(~(x < low), self.b.select(~(x > high), x, high), low)

    def copy(self) -> None:
        self._each(lambda x: x)

    def exp(self) -> None:
        self._each(lambda x: exp(self.b, x))

    def sigmoid(self) -> None:
        self._each(lambda x: 1 / (exp(self.b, 0 - x) + 1))

    def signed_square(self) -> None:
        self._each(lambda x: x * self.b.math("fabs", x))

    def log(self) -> None:
        self._each(lambda x: log(self.b, self._clip(x, self.parameters.get("f8"), self.parameters.get("f8", 1))))

    def softplus(self) -> None:
        def softplus(x: Value) -> Value:
            power = exp(self.b, x)
            return self.b.select(x > 40, x, self.b.select(x < -18, power, log(self.b, power + 1)))

        self._each(softplus)

    def probit(self) -> None:
        def probit(x: Value) -> Value:
            b = self.b
            z = b.math("fabs", x) * math.sqrt(0.5)
            t, series = 2 / (z + 2), b.variable(0, self.doubles)
            with b.loop(0, self.step["n_parameters"]) as index:
                series.value = series.value * t + self.parameters.get("f8", index)
            tail = t * 0.5 * exp(b, series.value - z * z)
            return b.select(x > 0, 1 - tail, tail)

        self._each(probit)

    def softmax(self) -> None:
        largest = self.b.variable(-math.inf, self.doubles)
        with self.b.loop(0, self.n_inputs) as index:
            largest.value = self.b.maximum(self._input(index), largest.value)
        self._each(lambda x: exp(self.b, x - largest.value))
        self._divide_by_sum()

    def normalize(self) -> None:
        self.copy()
        self._divide_by_sum()

    def _divide_by_sum(self) -> None:
        b, total = self.b, self.b.variable(0, self.doubles)
        with b.loop(0, self.n_inputs) as index:
            total.value += self._output(index).load(self.doubles)
        with b.loop(0, self.n_inputs) as index:
            share = self._output(index).load(self.doubles) / total.value
            self._output(index).store(b.select(~total.value.equals(0), share, 1 / self.n_inputs.to(F64)))

    def standardize(self) -> None:
        self._output(0).store(self._input(0) / self.b.math("sqrt", self._input(1)))

    def complement(self) -> None:
        self._output(0).store(1 - self._input(0))
        self._output(1).store(self._input(0))

    def affine(self) -> None:
        b = self.b
        with b.loop(0, self.step["n_outputs"]) as output:
            parameters, total = self.parameters + output * (self.n_inputs + 1) * 8, b.variable(0, self.doubles)
            with b.loop(0, self.n_inputs) as index:
                total.value += self._input(index) * parameters.get("f8", index + 1)
            self._output(output).store(total.value + parameters.get("f8"))

    def interpolate(self) -> None:
        b, knots, n_knots = self.b, self.parameters, self.step["n_parameters"] // 3
        x = self._clip(self._input(0), knots.get("f8"), knots.get("f8", n_knots - 1))
        lanes = [x.lane(lane) for lane in range(self.doubles.count)]
        segments, count = [b.variable(0) for _ in lanes], b.variable(n_knots)
        with b.repeat() as leave_if:  # a binary search for the last knot at or below each value
            leave_if(count.value <= 1)
            half = count.value // 2
            for value, segment in zip(lanes, segments, strict=True):
                segment.value += half & 0 - (value >= knots.get("f8", segment.value + half)).to(I64)
            count.value -= half
        from_x, from_y, slope = (
            b.pack([knots.get("f8", n_knots * part + segment.value) for segment in segments]) for part in range(3)
        )
        self._output(0).store(from_y + slope * (x - from_x))
