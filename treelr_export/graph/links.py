"""A link as ONNX nodes. onnxruntime's Sigmoid is 17% off at a margin of -15, so no link uses it."""

import math

import numpy as np

from treelr_export.graph.float32_sums import float32_link
from treelr_export.graph.nodes import Graph, ints
from treelr_export.graph.tree_operator import search
from treelr_export.kernel import format as fmt
from treelr_export.model.arrays import offsets
from treelr_export.model.evaluate import n_outputs_of
from treelr_export.model.link import (
    IDENTITY,
    LOGISTIC,
    SOFTMAX,
    Affine,
    Branches,
    Interpolate,
    Link,
    Log,
    Step,
    probit_polynomial,
)

KERNEL_LINKS: dict[Link, int] = {IDENTITY: fmt.IDENTITY, LOGISTIC: fmt.LOGISTIC, SOFTMAX: fmt.SOFTMAX}
_ZERO, _ONE = np.float64(0), np.float64(1)


def kernel_link(g: Graph, margins: str, link: Link) -> str:
    """One of the links that the kernel has, in float32 and few nodes."""
    if link == LOGISTIC:
        return g.Reciprocal(g.Add(g.Exp(g.MatMul(margins, np.array([[1, -1]], np.float32))), np.float32(1)))
    return g.Softmax(margins, axis=1) if link == SOFTMAX else margins


def any_link(g: Graph, x: str, width: int, link: Link) -> str:
    """Any link, in float64."""
    for step in link:
        x, width = _step(g, x, width, step), n_outputs_of((step,), width)
    return x


def _step(g: Graph, x: str, width: int, step: Step) -> str:
    match step:
        case "sigmoid":
            return g.Div(_ONE, g.Add(g.Exp(g.Neg(x)), _ONE))
        case "probit":
            return _probit(g, x)
        case "exp":
            return g.Exp(x)
        case "softplus":
            return g.Where(g.Greater(x, np.float64(40)), x, g.Log(g.Add(g.Exp(x), _ONE)))
        case "signed_square":
            return g.Mul(x, g.Abs(x))
        case "softmax":
            return g.Softmax(x, axis=1)
        case "float32_sigmoid" | "float32_softmax":
            return float32_link(g, x, step)
        case "normalize":
            weights = g.Add(x, g.cast(g.Equal(g.ReduceSum(x, ints(1)), _ZERO), np.float64))
            return g.Div(weights, g.ReduceSum(weights, ints(1)))
        case "standardize":
            mean, variance = g.split(x, [1, 1])
            return g.Div(mean, g.Sqrt(variance))
        case "complement":
            return g.join([g.Sub(_ONE, x), x])
        case Affine():
            return g.Add(g.MatMul(x, step.matrix.astype(np.float64)), step.bias.astype(np.float64))
        case Interpolate():
            return _interpolate(g, x, step)
        case Log():
            return g.Log(g.clip(x, np.array(step.low), np.array(step.high)))
        case Branches():
            parts = zip(g.split(x, step.widths), step.widths, step.links, strict=True)
            return g.join([any_link(g, *part) for part in parts])


def _probit(g: Graph, x: str) -> str:
    """Erf is float32 only, and 1 + erf loses the lower tail."""
    highest, *others = probit_polynomial()
    z = g.Mul(g.Abs(x), np.float64(math.sqrt(0.5)))
    t = g.Div(np.float64(2), g.Add(z, np.float64(2)))
    series = highest
    for coefficient in others:
        series = g.Add(g.Mul(t, series), coefficient)
    tail = g.Mul(g.Mul(t, np.float64(0.5)), g.Exp(g.Sub(series, g.Mul(z, z))))
    return g.Where(g.Greater(x, _ZERO), g.Sub(_ONE, tail), tail)


def _interpolate(g: Graph, x: str, step: Interpolate) -> str:
    """A piecewise-linear function of each column, clipped at its first and last knots."""
    xs = [np.asarray(knots, np.float64) for knots in step.xs]
    ys = [np.asarray(values, np.float64) for values in step.ys]
    x = g.clip(x, np.array([knots[0] for knots in xs]), np.array([knots[-1] for knots in xs]))
    starts = offsets(np.array([len(knots) for knots in xs]))[:-1]
    searches = [
        (knots[1:], np.append(start + np.arange(len(knots)), start)) for knots, start in zip(xs, starts, strict=True)
    ]
    segment = search(g, x, searches, "float64")
    slopes = [np.append(np.diff(values) / np.diff(knots), 0) for knots, values in zip(xs, ys, strict=True)]
    from_x, from_y, slope = (g.Gather(np.concatenate(parts), segment) for parts in (xs, ys, slopes))
    return g.Add(from_y, g.Mul(slope, g.Sub(x, from_x)))
