"""exp and log of a vector. The library links against no C library, so it has its own."""

import math

from treelr_export.kernel.builder import F32, F64, I32, I64, Builder, Value, vector

# For each type: its integers, its mantissa's bits, its exponent's bias, the degree of the series, and the lowest x
# whose exp is a normal number.
_FORMATS = {F32: (I32, 23, 127, 6, -87.0), F64: (I64, 52, 1023, 12, -708.0)}
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4  # the first's product with an exponent is exact


def exp(b: Builder, x: Value) -> Value:
    """Within 3e-7 relative in float32, where x must not be positive, and 1e-15 in float64. NaN for NaN."""
    integer, n_bits, bias, degree, lowest = _FORMATS[x.type.element]
    rounder = 1.5 * 2**n_bits  # adding it rounds to an integer, which the low bits then hold
    shifted = x * (1 / math.log(2)) + rounder
    power = shifted - rounder
    rest = (x - power * _LN2_HIGH) - power * _LN2_LOW
    series = b.value(1 / math.factorial(degree), x.type)
    for order in range(degree - 1, -1, -1):
        series = b.math("fmuladd", series, rest, b.value(1 / math.factorial(order), x.type))
    scale = ((shifted.view(vector(integer, x.type.count)) + bias) << n_bits).view(x.type)
    result = b.select(~(x < lowest), series * scale, 0)
    return result if integer == I32 else b.select(~(x > 709), result, math.inf)


def log(b: Builder, x: Value) -> Value:
    """Of float64, within 1e-15 relative for normal numbers. With x = m * 2 ** e, it is e * log(2) + 2 * atanh(s), where
    s = (m - 1) / (m + 1)."""
    bits, root_half = x.view(vector(I64, x.type.count)), 0x3FE6A09E667F3BCD
    biased = (bits + ((1023 << 52) - root_half)) >> 52
    mantissa = (bits - ((biased - 1023) << 52)).view(x.type)
    s = (mantissa - 1) / (mantissa + 1)
    series = b.value(0, x.type)
    for odd in range(21, 0, -2):
        series = series * (s * s) + 1 / odd
    result = (biased.to(I32).to(F64, signed=True) - 1023) * math.log(2) + 2 * s * series
    finite = b.select(x > 0, result, b.select(x.equals(0), b.value(-math.inf, x.type), math.nan))
    return b.select(x.equals(math.inf), x, finite)
