"""Array types, named once, and the index arithmetic that the passes share."""

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Bools: TypeAlias = NDArray[np.bool_]
Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Dtype: TypeAlias = Literal["float32", "float64"]


def offsets(counts: Array) -> Ints:
    """Where each run starts when runs of these lengths lie end to end, and then the total."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def ranges(starts: Array, counts: Array) -> Ints:
    """`arange(start, start + count)` for each pair, end to end."""
    ends = offsets(counts)
    spread: Ints = np.repeat(starts - ends[:-1], counts) + np.arange(ends[-1])
    return spread


def round_down(values: Array, dtype: Dtype) -> Array:
    """The largest `dtype` value at or below each value, so that `x > value` is unchanged for any `dtype` x."""
    with np.errstate(over="ignore"):
        nearest = np.asarray(values).astype(dtype)
        return np.where(nearest > values, np.nextafter(nearest, np.array(-np.inf, dtype)), nearest)


def denormal_safe(thresholds: Array) -> tuple[Array, Bools]:
    """`x > threshold` in a form that holds where the CPU reads denormals as zero: bounds, and which are inclusive.

    `x > threshold` is `x >= bound` where inclusive, and `x > bound` elsewhere. 0 exceeds a negative denormal, such as
    the threshold of XGBoost's `x < 0`, only in the first form; it stays under a threshold of 0 only in the second.
    One form serves all thresholds if it can, because that is quicker.
    """
    is_tiny = np.abs(thresholds) < np.finfo(thresholds.dtype).tiny
    inclusive = is_tiny & (thresholds < 0)
    if inclusive.any() and not ((is_tiny & ~inclusive) | (thresholds == np.inf)).any():
        inclusive = np.ones_like(inclusive)
    with np.errstate(over="ignore", under="ignore"):
        return np.where(inclusive, np.nextafter(thresholds, np.array(np.inf, thresholds.dtype)), thresholds), inclusive
