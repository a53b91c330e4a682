"""Nonlinear functions. The Scalar engine's have limited ranges, so these reduce the range and fix the ends."""

import functools
import math

import torch

from torch_neuronsim.machine.dtypes import float32

from ..expression import Value, activation, call, exact, where
from .registry import pointwise

aten = torch.ops.aten

for _name in ("exp", "tanh", "sigmoid", "erf", "silu", "mish"):
    pointwise(getattr(aten, _name).default)(functools.partial(activation, _name))

pointwise(aten.rsqrt.default)(lambda x: call("nl.rsqrt", x, dtype=float32))


@pointwise(aten.gelu.default)
def gelu(x: Value, approximate: str) -> Value:
    return activation("gelu_apprx_tanh" if approximate == "tanh" else "gelu", x)


def _scaled_into_range(x: Value, limit: int, factor: float) -> tuple[Value, Value]:
    """x, divided by `factor` above 2**limit and multiplied by it below 2**-limit; and what it was multiplied by."""
    scale = where(x > 2.0**limit, 1 / factor, where(x < 2.0**-limit, factor, 1.0))
    return x * scale, scale


@pointwise(aten.log.default)
def log(x: Value) -> Value:
    inside, scale = _scaled_into_range(x, 60, 2.0**90)
    result = activation("log", inside) + activation("sign", 1 - scale) * (90 * math.log(2))
    return where(x.eq(0), -math.inf, where(x.eq(math.inf), math.inf, result))


@pointwise(aten.sqrt.default)
def sqrt(x: Value) -> Value:
    inside, scale = _scaled_into_range(x, 100, 2.0**64)
    result = activation("sqrt", inside) / activation("sqrt", scale)
    return where(x.eq(0) | x.eq(math.inf), x, result)


pointwise(aten.log2.default)(lambda x: exact("divide", log(x), math.log(2)))
pointwise(aten.log10.default)(lambda x: exact("divide", log(x), math.log(10)))


@pointwise(aten.log1p.default)
def log1p(x: Value) -> Value:
    """The error made in rounding 1 + x cancels between the logarithm and the quotient."""
    u = x + 1
    return where(u.eq(1) | x.eq(math.inf), x, log(u) * exact("divide", x, u - 1))


@pointwise(aten.expm1.default)
def expm1(x: Value) -> Value:
    half = activation("tanh", x * 0.5)
    return where(abs(x) < 1, half * 2 / (1 - half), activation("exp", x) - 1)


@pointwise(aten.sin.default)
def sin(x: Value) -> Value:
    return activation("sin", exact("reduce_angle", x, 0))


@pointwise(aten.cos.default)
def cos(x: Value) -> Value:
    return activation("sin", exact("reduce_angle", x, 1))


pointwise(aten.tan.default)(lambda x: sin(x) / cos(x))


@pointwise(aten.atan.default)
def atan(x: Value) -> Value:
    beyond = abs(x) > 1
    angle = activation("arctan", where(beyond, 1 / x, x))
    return where(beyond, activation("sign", x) * (math.pi / 2) - angle, angle)
