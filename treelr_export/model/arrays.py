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
