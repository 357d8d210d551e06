"""Steps that keep the order of each column's values. Each repeats scikit-learn's arithmetic, operation by operation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from scipy import special, stats
from sklearn import preprocessing

from treelr_export.errors import TreeLRError
from treelr_export.model.arrays import Array, Floats, Ints
from treelr_export.readers.pipeline.derived import Line, Number, apply_step
from treelr_export.readers.pipeline.introspect import name_of
from treelr_export.readers.pipeline.symbolic import Block, Lookup, SymbolicTable

Change: TypeAlias = Callable[[Array, int], Array]  # a copy of some values of a column, and which column


@dataclass(frozen=True)
class Order:
    """A step that never reverses two values of a column."""

    name: str
    change: Change
    line: Callable[[int], Line] | None = None  # for a column, if the step is straight
    least: float = -np.inf  # anything less becomes NaN


FUNCTIONS = {np.log1p: -1.0, np.log: 0.0, np.log2: 0.0, np.log10: 0.0, np.sqrt: 0.0}  # and the least that each takes


def function_order(function: Any) -> Order:
    least = FUNCTIONS[function]
    return Order(f"numpy.{function.__name__}", lambda x, _: function(np.maximum(x, least)), least=least)


def weight_order(weight: float) -> Order:
    if not weight > 0:
        raise TreeLRError(f"A transformer weight is {weight}, but only positive weights are supported. Drop the step.")
    return Order("a transformer weight", lambda x, _: x * weight, lambda _: Line(weight))


def scaler_order(step: Any, table: SymbolicTable) -> Order | None:
    """How a step changes each column, or None if it is not one of these."""
    name = name_of(step)
    match step:
        case preprocessing.StandardScaler():
            kind = np.float32 if table.float32 and not table.sparse else np.float64
            center = step.mean_.astype(kind) if step.with_mean else None
            return _centred(name, center, step.scale_.astype(kind) if step.with_std else None, table)
        case preprocessing.RobustScaler():
            return _centred(name, None if table.sparse else step.center_, step.scale_, table)
        case preprocessing.MaxAbsScaler():
            order = _centred(name, None, step.scale_, table)
            return _clipped(order, -1.0, 1.0) if getattr(step, "clip", False) else order
        case preprocessing.MinMaxScaler():
            order = Order(
                name,
                lambda x, j: np.add(np.multiply(x, step.scale_[j], out=x), step.min_[j], out=x),
                lambda j: Line(float(step.scale_[j]), float(step.min_[j])),
            )
            return _clipped(order, *step.feature_range) if step.clip else order
        case preprocessing.Binarizer():
            return Order(name, lambda x, _: x > step.threshold)
        case preprocessing.KBinsDiscretizer():
            kind = step.dtype or (np.float32 if table.float32 else np.float64)
            return Order(name, lambda x, j: np.searchsorted(step.bin_edges_[j][1:-1], x.astype(kind), side="right"))
        case preprocessing.QuantileTransformer() if not table.sparse:
            return Order(name, lambda x, j: step._transform_col(x, step.quantiles_[:, j], inverse=False))
        case preprocessing.PowerTransformer():
            return _power(step, table)
    return None


def reorder(order: Order, table: SymbolicTable) -> list[Block]:
    """The table's blocks after the step."""
    kind = np.float32 if table.float32 else np.float64

    def step_of(column: int) -> Callable[[Floats], Floats]:
        return lambda x: order.change(x.astype(kind), column)

    def changed(values: Floats, columns: Ints) -> Floats:
        result = np.where(values < order.least, np.nan, values)
        edges = np.flatnonzero(np.diff(columns, prepend=-1, append=-1))
        for start, stop in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True):
            result[start:stop] = apply_step(step_of(columns[start]), result[start:stop])
        return result

    blocks: list[Block] = []
    for first, block in table.blocks_with_offsets():
        if isinstance(block, Lookup):
            blocks.append(block.mapped(lambda values, columns, first=first: changed(values, columns + first)))  # type: ignore[misc]
        else:
            line = order.name if order.line is None else order.line(first)
            blocks.append(_within_domain(block, order.least).then(step_of(first), line))
    return blocks


def _within_domain(column: Number, least: float) -> Number:
    return column if least == -np.inf else column.replacing(-np.inf, np.nextafter(least, -np.inf), np.nan)


def _centred(name: str, center: Array | None, scale: Array | None, table: SymbolicTable) -> Order:
    def change(x: Array, j: int) -> Array:
        if center is not None:
            x -= center[j]
        if scale is not None and table.sparse:
            # On sparse rows scikit-learn multiplies, which rounds differently. A cell that underflows stays stored.
            least = np.sign(x) * np.finfo(x.dtype).smallest_subnormal
            x *= 1 / scale[j]
            x = np.where(x == 0, least, x)
        elif scale is not None:
            x /= scale[j]
        return x

    def line(j: int) -> Line:
        slope = 1.0 if scale is None else 1 / float(scale[j])
        return Line(slope, 0.0 if center is None else -float(center[j]) * slope)

    return Order(name, change, line)


def _clipped(order: Order, low: float, high: float) -> Order:
    line = order.line
    assert line is not None
    return Order(
        order.name,
        lambda x, j: np.clip(order.change(x, j), float(low), float(high)),
        lambda j: line(j).then(Line(low=low, high=high)),
    )


def _power(step: Any, table: SymbolicTable) -> Order:
    scaler = scaler_order(step._scaler, replace(table, sparse=False)) if step.standardize else None

    def change(x: Array, j: int) -> Array:
        power = step.lambdas_[j]
        x[:] = special.boxcox(np.maximum(x, 0), power) if step.method == "box-cox" else stats.yeojohnson(x, power)
        return x if scaler is None else scaler.change(x, j)

    return Order(name_of(step), change, least=np.nextafter(0, 1) if step.method == "box-cox" else -np.inf)
