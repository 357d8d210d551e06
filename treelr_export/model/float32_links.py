"""XGBoost's sigmoid and softmax to the last bit, for a calibration curve so steep that the last bit shows."""

import math

import numpy as np

from treelr_export.model.arrays import Array, Floats

# XGBoost calls the C library's expf, which is not always correctly rounded. That of glibc and musl writes
# exp(x) = 2 ** (k / 32) * 2 ** (r / 32) with k whole, and takes this cubic in r for the second factor, in float64.
EXP_STEP = math.log(2) / 32
EXP_CUBIC = (
    float.fromhex("0x1.c6af84b912394p-20"),
    float.fromhex("0x1.ebfce50fac4f3p-13"),
    float.fromhex("0x1.62e42ff0c52d6p-6"),
    1.0,
)
MAX_EXPONENT = np.float32(88.7)  # XGBoost's sigmoid stops here, short of overflow


def float32_sigmoid(margins: Floats) -> Floats:
    exponent = np.minimum(-margins.astype(np.float32), MAX_EXPONENT)
    return np.asarray(1 / (_expf(exponent) + 1), np.float64)


def float32_softmax(margins: Floats) -> Floats:
    narrow = margins.astype(np.float32)
    weights = _expf(narrow - narrow.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True, dtype=np.float64).astype(np.float32), np.float64)


def _expf(x: Array) -> Array:
    steps = x.astype(np.float64) / EXP_STEP
    whole = np.round(steps)
    return np.asarray(np.exp(whole * EXP_STEP) * np.polyval(EXP_CUBIC, steps - whole), np.float32)
