"""The learning loop, as LLVM IR. Each row must see the steps of the rows before it, so NumPy cannot run it.

A weight is a vector of `N_LANES` float32 values, one for each candidate rate. A *slot* is a weight that every row
reaches: a leaf of one tree, a label of one ID column, the intercept. Slots are in order of the margin they add to.

    for each row:
        for each margin:
            live = offset + sum(weights[coordinate] for its slots)
            held = offset + sum(held_weights[coordinate] for its slots)
        for each margin:
            gradient = the row's weight * (probability - target)
            for its slots: weights[coordinate] -= step(rates[slot], history[coordinate]) * gradient

The loop checks no index: `OnlineHead` checks the state that the coordinates come from.
"""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from treelr_export.kernel.builder import F32, F64, I64, PTR, Builder, Value, vector
from treelr_export.kernel.jit import compile_module
from treelr_export.model.arrays import Array, Floats, Ints
from treelr_export.training.online.learners import BOPR, LEAST_STEP, N_LANES

_LANES, _SIZE = vector(F32, N_LANES), 4 * N_LANES
_FAR_TAIL = -30.0  # standard deviations; the normal distribution function underflows not far beyond


@dataclass(frozen=True, eq=False)
class Work:
    """What the loop reads and writes. Every array is contiguous, and float32 unless it says otherwise."""

    coordinates: Array  # int64, (n_rows, n_slots)
    slot_start: Array  # int64, (n_margins + 1,); each margin's first slot, then n_slots
    rates: Array  # (n_slots, N_LANES); for BOPR, prior variances that sum to less than 1
    offsets: Array  # (n_rows, n_margins)
    targets: Array  # (n_rows, n_margins); 0 or 1
    row_weights: Array  # (n_rows,)
    weights: Array  # (n_coordinates, N_LANES), updated
    history: Array  # the same; squared gradients, counts, or the variance that BOPR has lost
    held_weights: Array  # the same, only read
    live: Array  # (n_rows, n_margins, N_LANES), written: the margins before each row is learned
    held: Array  # the same, from `held_weights`


def aligned(table: Array) -> Array:
    """The table as float32, with each vector in one cache line. It is copied unless it is so already."""
    if (
        table.dtype == np.float32
        and table.flags.c_contiguous
        and table.flags.writeable
        and not table.ctypes.data % _SIZE
    ):
        return table
    room = np.empty(table.size + N_LANES, np.float32)
    copy = room[-room.ctypes.data % _SIZE // 4 :][: table.size].reshape(table.shape)
    copy[:] = table
    return copy


def run(learner: str, work: Work, *, n_rows_before: int) -> None:
    n_rows, n_margins = work.offsets.shape
    arrays = [getattr(work, field.name) for field in fields(Work)]
    assert all(array.flags.c_contiguous for array in arrays)
    assert [array.dtype for array in arrays] == [np.int64] * 2 + [np.float32] * (len(arrays) - 2)
    function, _ = _compiled(_emit_learning, 3, len(arrays), learner, n_margins > 1)
    function(n_rows, n_margins, n_rows_before, *(array.ctypes.data for array in arrays))


def leaf_sums(values: Floats, reached: Ints) -> Floats:
    """`values[reached].sum(axis=1)`, without the array in between."""
    values, reached = np.ascontiguousarray(values, np.float64), np.ascontiguousarray(reached, np.int64)
    sums = np.empty(len(reached))
    _compiled(_emit_leaf_sums, 2, 3)[0](*reached.shape, values.ctypes.data, reached.ctypes.data, sums.ctypes.data)
    return sums


@cache
def _compiled(emit: Callable[..., None], n_counts: int, n_arrays: int, *options: object) -> tuple[Any, object]:
    """A function of some counts and then some arrays, and the object that keeps its code loaded."""
    b = Builder(module := ir.Module(), "run", [I64] * n_counts + [PTR] * n_arrays, public=True)
    emit(b, *options)
    b.ret()
    address_of = compile_module(module)
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * n_counts, *[ctypes.c_void_p] * n_arrays)
    return prototype(address_of("run")), address_of


def _emit_leaf_sums(b: Builder) -> None:
    n_rows, n_trees, values, reached, sums = b.args
    with b.loop(0, n_rows) as row:
        total = b.variable(0, F64)
        with b.loop(row * n_trees, (row + 1) * n_trees) as place:
            total.value += values.get(np.float64, reached.get(np.int64, place))
        sums.put(np.float64, row, total.value)


def _emit_learning(b: Builder, learner: str, softmax: bool) -> None:
    emitter = _Emitter(b, learner, softmax)
    with b.loop(0, emitter.n_rows) as row:
        (emitter.bopr if learner == BOPR else emitter.descend)(row)


def _lanes(array: Value, index: Value) -> Value:
    return (array + index * _SIZE).load(_LANES)


def _put(array: Value, index: Value, value: Value) -> None:
    (array + index * _SIZE).store(value)


class _Emitter:
    def __init__(self, b: Builder, learner: str, softmax: bool) -> None:
        self.b, self.learner, self.softmax = b, learner, softmax
        self.n_rows, self.n_margins, self.n_rows_before, self.coordinates, self.slot_start, self.rates = b.args[:6]
        self.offsets, self.targets, self.row_weights, self.weights, self.history = b.args[6:11]
        self.held_weights, self.live, self.held = b.args[11:]
        self.n_slots = self.slot_start.get(np.int64, self.n_margins)

    def _slots(self, margin: Value) -> tuple[Value, Value]:
        return self.slot_start.get(np.int64, margin), self.slot_start.get(np.int64, margin + 1)

    def _coordinate(self, row: Value, slot: Value) -> Value:
        return self.coordinates.get(np.int64, row * self.n_slots + slot)

    def _sums(self, row: Value, margin: Value, tables: list[Value]) -> list[Value]:
        totals = [self.b.variable(0, _LANES) for _ in tables]
        with self.b.loop(*self._slots(margin)) as slot:
            coordinate = self._coordinate(row, slot)
            for total, table in zip(totals, tables, strict=True):
                total.value += _lanes(table, coordinate)
        return [total.value for total in totals]

    def descend(self, row: Value) -> None:
        b, first = self.b, row * self.n_margins
        with b.loop(0, self.n_margins) as margin:
            sums = self._sums(row, margin, [self.weights, self.held_weights])
            for out, total in zip((self.live, self.held), sums, strict=True):
                _put(out, first + margin, total + self.offsets.get(np.float32, first + margin))
        probability, row_weight = self._link(first), self.row_weights.get(np.float32, row)
        root_of_time = b.math("sqrt", (self.n_rows_before + row + 1).to(F32))
        with b.loop(0, self.n_margins) as margin:
            error = probability(_lanes(self.live, first + margin)) - self.targets.get(np.float32, first + margin)
            gradient = error * row_weight
            with b.loop(*self._slots(margin)) as slot:
                coordinate, rate = self._coordinate(row, slot), _lanes(self.rates, slot)
                step = self._step(rate, coordinate, gradient, root_of_time)
                step = b.maximum(step, b.minimum(rate, LEAST_STEP))
                _put(self.weights, coordinate, _lanes(self.weights, coordinate) - step * gradient)

    def _link(self, first: Value) -> Callable[[Value], Value]:
        """The function from one of this row's margins to its probability."""
        b = self.b
        if not self.softmax:
            return lambda z: 1 / (1 + b.math("exp", 0 - z))
        top, total = b.variable(_lanes(self.live, first)), b.variable(0, _LANES)
        with b.loop(1, self.n_margins) as margin:
            top.value = b.maximum(top.value, _lanes(self.live, first + margin))
        with b.loop(0, self.n_margins) as margin:
            total.value += b.math("exp", _lanes(self.live, first + margin) - top.value)
        return lambda z: b.math("exp", z - top.value) / total.value

    def _step(self, rate: Value, coordinate: Value, gradient: Value, root_of_time: Value) -> Value:
        if self.learner == "constant":
            return rate
        if self.learner == "global":
            return rate / root_of_time
        history = _lanes(self.history, coordinate) + (gradient * gradient if self.learner == "per-coordinate" else 1)
        _put(self.history, coordinate, history)
        if self.learner == "per-weight":
            return rate / history
        root = self.b.math("sqrt", history)
        return rate / (1 + root if self.learner == "per-coordinate" else root)

    def bopr(self, row: Value) -> None:
        """Graepel et al. 2010, scaled so that the noise and the priors have a total variance of 1."""
        b = self.b
        mean, held_mean, lost = self._sums(row, b.value(0), [self.weights, self.held_weights, self.history])
        variance, offset = 1 - lost, self.offsets.get(np.float32, row)
        deviation = b.math("sqrt", variance)
        score = (mean + offset) / deviation
        _put(self.live, row, score)
        _put(self.held, row, (held_mean + offset) / deviation)
        sign, row_weight = self.targets.get(np.float32, row) * 2 - 1, self.row_weights.get(np.float32, row)
        t = b.maximum((score * sign).to(F64), _FAR_TAIL)
        below = b.pack([b.call("erfc", t.lane(lane) / -math.sqrt(2), result=F64) for lane in range(N_LANES)]) / 2
        v = b.math("exp", t * t / -2) / math.sqrt(2 * math.pi) / below
        pull, share = v.to(F32) * sign / deviation, (v * (v + t)).to(F32) / variance
        with b.loop(0, self.n_slots) as slot:
            coordinate = self._coordinate(row, slot)
            own_lost = _lanes(self.history, coordinate)
            own = b.maximum(_lanes(self.rates, slot) - own_lost, 0)
            # A row of weight n adds n times the precision; at n = 1 `counted` is 1, as in the paper.
            counted = row_weight / (1 + (row_weight - 1) * own * share)
            _put(self.weights, coordinate, _lanes(self.weights, coordinate) + own * pull * counted)
            _put(self.history, coordinate, own_lost + own * own * share * counted)
