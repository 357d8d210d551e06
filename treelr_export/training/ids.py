"""Tell long integer IDs, which float32 would merge, from large quantities, which it only rounds."""

import numpy as np
import pandas as pd

from treelr_export.training.name_hints import names_a_quantity, names_an_id

_FLOAT32_EXACT = 2.0**24
_FLOAT64_EXACT = 2.0**53
_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")  # as pandas infers them


def holds_long_ids(values: pd.Series, name: str) -> bool:
    """Whether a numeric column holds IDs above 2**24. The name decides if it can, and otherwise the values do.

    Examples
    --------
    >>> holds_long_ids(pd.Series([900_000_001, 900_000_002, 900_000_003]), "c1")
    True
    >>> holds_long_ids(pd.Series([1_250, 87_000_001, 900_000_003]), "c1")
    False
    """
    kind = pd.api.types.infer_dtype(values)
    if kind not in _NUMBERS or getattr(values.dtype, "itemsize", 8) < (8 if kind == "floating" else 4):
        return False
    present = values.dropna()
    if not len(present) or max(float(present.max()), -float(present.min())) <= _FLOAT32_EXACT:
        return False
    distinct = np.asarray(present.unique(), np.float64)
    if not np.isfinite(distinct).all() or (distinct % 1).any():
        return False
    if names_an_id(name):
        return True
    sizes = np.abs(distinct[np.abs(distinct) > 1])  # 0 and -1 stand for no ID
    if names_a_quantity(name) or ("float" in kind and sizes.max() >= _FLOAT64_EXACT):
        return False
    if np.median(sizes) >= _FLOAT64_EXACT:
        return True
    if np.mean(sizes % 100 == 0) > 0.5:
        return False
    # IDs are issued in sequence or drawn evenly from a range, and they recur. Quantities span orders of magnitude.
    in_sequence = np.ptp(sizes) < 0.01 * sizes.max() and len(np.unique(sizes.astype(np.float32))) < 0.9 * len(sizes)
    one_magnitude = np.quantile(sizes, 0.25) > sizes.max() / 12
    return bool(in_sequence or (one_magnitude and len(distinct) <= len(present) / 2))
