"""What turns margins into probabilities or predictions: a short chain of steps, each on a (n_rows, n) matrix."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from treelr_export.model.arrays import Floats

Function: TypeAlias = Literal[
    "sigmoid",  # of each value
    "probit",  # the normal distribution function of each value
    "exp",
    "softplus",  # log(1 + exp(x))
    "signed_square",  # x * abs(x)
    "softmax",  # of each row
    "float32_sigmoid",  # these two are rounded as XGBoost rounds them
    "float32_softmax",
    "normalize",  # each row divided by its sum; uniform where the sum is 0
    "standardize",  # two columns, a mean and a variance, become the one column mean / sqrt(variance)
    "complement",  # one column p becomes 1 - p and p
]


@dataclass(frozen=True, eq=False)
class Affine:
    """`x @ matrix + bias`."""

    matrix: Floats  # (n_in, n_out)
    bias: Floats  # (n_out,)


@dataclass(frozen=True, eq=False)
class Interpolate:
    """Column k through `numpy.interp(x, xs[k], ys[k])`: piecewise linear, and constant beyond the ends."""

    xs: tuple[Floats, ...]  # each strictly increasing
    ys: tuple[Floats, ...]


@dataclass(frozen=True)
class Log:
    """`log(clip(x, low, high))`."""

    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Branches:
    """Each link on its slice of the columns, with the results side by side."""

    widths: tuple[int, ...]
    links: tuple["Link", ...]


Step: TypeAlias = Function | Affine | Interpolate | Log | Branches
Link: TypeAlias = tuple[Step, ...]

IDENTITY: Link = ()
LOGISTIC: Link = ("sigmoid", "complement")
PROBIT: Link = ("probit", "complement")
SOFTMAX: Link = ("softmax",)
ONE_VS_REST: Link = ("sigmoid", "normalize")


def probit_polynomial() -> Floats:
    """For an engine with no erfc: coefficients, highest first, that keep 1e-7 of relative precision in the tail.

    With z = |x| / sqrt(2) and t = 2 / (2 + z), log(erfc(z) / t) + z * z is close to this polynomial in t.
    """

    def exact(t: Floats) -> Floats:
        return np.array([math.log(math.erfc(z) * (2 + z) / 2) + z * z for z in 2 / t - 2])

    fitted = np.polynomial.Chebyshev.interpolate(exact, 10, (0.1, 1)).convert(kind=np.polynomial.Polynomial)
    return np.asarray(fitted.coef.round(8)[::-1], np.float64)  # rounded, so that every machine writes the same bytes
