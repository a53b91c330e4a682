"""The relatives of the error and gamma functions, from polynomials that are fitted when first used."""

import functools
import math
import statistics
from collections.abc import Callable

import numpy as np
import sympy
import torch

from ..expression import Value, activation, exact, where
from ..expression import reciprocal as inverse
from .floats import round_even
from .registry import pointwise
from .transcendental import log, sqrt

aten = torch.ops.aten


@functools.cache
def _coefficients(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return np.polynomial.chebyshev.cheb2poly(series.coef).tolist()


def _fitted(function: Callable[[float], float], x: Value, low: float, high: float, degree: int) -> Value:
    """The polynomial that meets the function at the Chebyshev points of a range, by Horner's rule."""
    t = (x - (high + low) / 2) * (2 / (high - low))
    constant, *middle, leading = _coefficients(function, low, high, degree)
    total = t * leading
    for coefficient in reversed(middle):
        total = (total + coefficient) * t
    return total + constant


def _levelled_erfcx(t: float) -> float:
    x = sympy.Float(2 / t - 2, 30)
    return float(sympy.erfc(x) * sympy.exp(x * x) / t)


def _erfcx_of_size(x: Value) -> Value:
    t = inverse(abs(x) * 0.5 + 1)
    return _fitted(_levelled_erfcx, t, 0, 1, 11) * t


def _exp_of_square(x: Value, sign: int) -> Value:
    """The exponential would magnify the rounding of x * x, so the leading digits are squared by themselves."""
    size = abs(x).minimum(16.0)
    head = round_even(size * 64) * (1 / 64)
    return activation("exp", head * head * sign) * activation("exp", (size - head) * (size + head) * sign)


@pointwise(aten.erfc.default)
def erfc(x: Value) -> Value:
    return where(x > 0.5, _erfcx_of_size(x) * _exp_of_square(x, -1), 1 - activation("erf", x))


@pointwise(aten.special_erfcx.default)
def erfcx(x: Value) -> Value:
    return where(x < 0, _exp_of_square(x, 1) * 2 - _erfcx_of_size(x), _erfcx_of_size(x))


def _erfinv_slope(w: float) -> float:
    """erfinv(x) / x, where w = -log(1 - x * x)."""
    x = math.sqrt(-math.expm1(-w))
    return -statistics.NormalDist().inv_cdf(math.exp(-w) / (2 + 2 * x)) / (x * math.sqrt(2))


def _erfinv_tail(t: float) -> float:
    return _erfinv_slope(t**-2) * t


def _erfinv(x: Value, gap: Value) -> Value:
    """`gap` is 1 - x * x, which the caller knows to more digits."""
    w = -log(gap)
    root = sqrt(w)
    tail = _fitted(_erfinv_tail, inverse(root), 0.095, 0.5, 10) * root
    return where(w < 4, _fitted(_erfinv_slope, w, 0, 4, 9), tail) * x


pointwise(aten.erfinv.default)(lambda x: _erfinv(x, (1 - x) * (1 + x)))
pointwise(aten.special_ndtri.default)(lambda p: _erfinv(p * 2 - 1, p * 4 * (1 - p)) * math.sqrt(2))


def _lgamma_over_roots(x: float) -> float:
    return math.lgamma(x) / ((x - 1) * (x - 2))


def _stirling_rest(t: float) -> float:
    return math.lgamma(1 / t) - (1 / t - 0.5) * (-math.log(t) - 1)


def _sin_pi(x: Value) -> Value:
    """For x within [-1, 1]."""
    return activation("sin", x * math.pi)


@pointwise(aten.lgamma.default)
def lgamma(x: Value) -> Value:
    size = abs(x)
    log_size, is_small = log(size), size < 0.75
    shifted = where(is_small, size + 1, size)
    roots = where(is_small, size, size - 1) * where(is_small, size - 1, size - 2)
    near = _fitted(_lgamma_over_roots, shifted, 0.75, 3, 13) * roots + where(is_small, -log_size, 0.0)
    far = (size - 0.5) * (log_size - 1) + _fitted(_stirling_rest, inverse(size), 0, 1 / 3, 5)
    result = where(size < 3, near, far)
    sine = abs(_sin_pi(x - round_even(x)))
    reflected = where(sine > 0, math.log(math.pi) - log(sine) - log_size - result, math.inf)
    return where(x < 0, where(size < 2.0**-30, result, reflected), result)


def _digamma_rest(t: float) -> float:
    return float(sympy.digamma(1 / t)) + math.log(t)


@pointwise(aten.digamma.default)
def digamma(x: Value) -> Value:
    """One step of the recurrence leaves a smooth distance from the logarithm. Negative numbers reflect."""
    above = abs(x) + 1
    result = log(above) + _fitted(_digamma_rest, inverse(above), 0, 1, 9)
    fraction = x - round_even(x)
    cotangent = exact("divide", _sin_pi(0.5 - abs(fraction)), _sin_pi(fraction))
    reflected = where(fraction.eq(0), math.nan, result - cotangent * math.pi)
    return where(x < 0, reflected, result - inverse(x))
