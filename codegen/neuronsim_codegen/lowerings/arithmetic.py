"""Arithmetic, comparisons and logic."""

import functools
import math
from typing import Any

import torch
from torch.fx import Node

from torch_neuronsim.compiler import graph, primitives
from torch_neuronsim.compiler.sizes import Size
from torch_neuronsim.machine.dtypes import DType, bool_, float16, float32

from ..expression import Value, activation, binary, call, constant, exact, is_nan, reciprocal, where
from .registry import LoweringSite, pointwise
from .transcendental import rsqrt, sqrt

aten, prims = torch.ops.aten, torch.ops.prims


def _both(packet: Any) -> tuple[Any, Any]:
    return packet.Tensor, packet.Scalar


def _scaled(x: Value, alpha: Value | None) -> Value:
    return x if alpha is None or alpha.constant == 1 else x * alpha


@pointwise(*_both(aten.add), prims.add.default, promote="common")
def add(x: Value, y: Value, alpha: Value | None = None) -> Value:
    return x + _scaled(y, alpha)


@pointwise(*_both(aten.sub), prims.sub.default, promote="common")
def sub(x: Value, y: Value, alpha: Value | None = None) -> Value:
    return x - _scaled(y, alpha)


pointwise(*_both(aten.mul), prims.mul.default)(lambda x, y: x * y)
pointwise(aten.neg.default)(lambda x: -x)
pointwise(aten.abs.default)(lambda x: abs(x))
pointwise(aten.reciprocal.default)(reciprocal)
pointwise(aten.maximum.default)(lambda x, y: x.maximum(y))
pointwise(aten.minimum.default)(lambda x, y: x.minimum(y))
pointwise(aten.where.self)(lambda condition, x, y: where(condition.to(bool_), x, y))
pointwise(*_both(aten.fmod), promote="common")(lambda x, y: exact("fmod", x, y))


@pointwise(*_both(aten.remainder), aten.remainder.Scalar_Tensor, promote="common")
def remainder(x: Value, y: Value) -> Value:
    return exact("remainder", x, y)


@pointwise(primitives.check_index, promote="none")
def check_index(index: Value, size: Size, wrap: bool) -> Value:
    return exact("check_index", index, -size if wrap else 0, size)


def _skipping_nan(op: str, x: Value, y: Value) -> Value:
    return where(is_nan(x), y, where(is_nan(y), x, binary(op, x, y)))


pointwise(aten.fmax.default)(functools.partial(_skipping_nan, "maximum"))
pointwise(aten.fmin.default)(functools.partial(_skipping_nan, "minimum"))


@pointwise(*_both(aten.div), aten.div.Tensor_mode, aten.div.Scalar_mode, prims.div.default)
def div(x: Value, y: Value, mode: str | None = None, *, site: LoweringSite) -> Value:
    if mode is not None and y.op != "constant":
        # Eager rounds the quotient of two 16-bit tensors before it drops the fraction.
        return call("tiles.exact", f"{mode}_divide", x.to(site.dtype), y.to(site.dtype), dtype=site.dtype)
    if mode is not None or x.is_integer:
        return exact(f"{mode or 'trunc'}_divide", x, y)
    return x / y if _reciprocal_serves(y, site) else exact("divide", x, y)


def _reciprocal_serves(divisor: Value, site: LoweringSite) -> bool:
    """A reciprocal and a product can miss by a bit, and 49 / 49 must not floor to 0.

    That is no loss if the reciprocal is exact or the result is narrowed, unless the reciprocal overflows.
    """
    if site.context.auto_casts(site.node):
        return True
    if not isinstance(divisor.constant, float):
        return site.dtype is float16
    mantissa, exponent = math.frexp(divisor.constant)
    return abs(exponent) < 126 and (abs(mantissa) == 0.5 or site.dtype is not float32)


def _negative_integer_power(node: Node) -> str | None:
    exponent = node.args[1]
    is_invalid = isinstance(exponent, int) and exponent < 0 and not graph.value(node).is_floating_point()
    return "eager raises an error for an integer to a negative power" if is_invalid else None


@pointwise(aten.pow.Tensor_Scalar, promote="common", refuse=_negative_integer_power)
def power_by_number(x: Value, y: Value, *, dtype: DType) -> Value:
    """Eager has these special cases too, so that pow(-inf, 0.5) is NaN and not C's infinity."""
    square = activation("square", x) if x.dtype.is_float else x * x
    cases: dict[float, Value] = {2: square, 3: square * x}
    if dtype.is_float and dtype is not float16:
        cases |= {0.5: sqrt(x), -0.5: rsqrt(x), -1: reciprocal(x), -2: reciprocal(square)}
    return cases[y.constant] if y.constant in cases else power(x, y)


@pointwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, promote="common")
def power(x: Value, y: Value) -> Value:
    return call("nl.power", x, y, dtype=float32) if x.dtype.is_float else exact("power", x, y)


def _bound_overflows(node: Node) -> str | None:
    dtype = graph.value(node).dtype
    if dtype is torch.bool:
        return None
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    bounds = [bound for bound in node.args[1:] if isinstance(bound, int | float) and math.isfinite(bound)]
    return None if all(info.min <= bound <= info.max for bound in bounds) else f"a bound overflows {dtype}"


@pointwise(aten.clamp.default, aten.clamp.Tensor, refuse=_bound_overflows)
def clamp(x: Value, least: Value | None, most: Value | None) -> Value:
    x = x if least is None else x.maximum(least)
    return x if most is None else x.minimum(most)


@pointwise(aten.relu.default)
def relu(x: Value) -> Value:
    return activation("relu", x) if x.dtype.is_float else x.maximum(0)


@pointwise(aten.sign.default)
def sign(x: Value) -> Value:
    if x.is_integer:
        return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
    return activation("sign", x) if x.dtype.is_float else x


for _packet, _name in (
    (aten.eq, "equal"),
    (aten.ne, "not_equal"),
    (aten.lt, "less"),
    (aten.le, "less_equal"),
    (aten.gt, "greater"),
    (aten.ge, "greater_equal"),
):
    pointwise(*_both(_packet), promote="common")(functools.partial(binary, _name))

for _bitwise, _logical, _combine in (
    (aten.bitwise_and, aten.logical_and, lambda x, y: x & y),
    (aten.bitwise_or, aten.logical_or, lambda x, y: x | y),
    (aten.bitwise_xor, aten.logical_xor, lambda x, y: x ^ y),
):
    pointwise(*_both(_bitwise), _bitwise.Scalar_Tensor, _logical.default)(_combine)

for _name, _packet, _method in (
    ("left_shift", aten.bitwise_left_shift, aten.__lshift__),
    ("right_shift", aten.bitwise_right_shift, aten.__rshift__),
):
    _ops = (_packet.Tensor, _packet.Tensor_Scalar, _packet.Scalar_Tensor, *_both(_method))
    pointwise(*_ops)(functools.partial(binary, _name))

pointwise(aten.bitwise_not.default, aten.logical_not.default)(lambda x: ~x)
pointwise(aten.isnan.default, promote="none")(is_nan)


@pointwise(aten.isinf.default, promote="none")
def isinf(x: Value) -> Value:
    return abs(x).eq(math.inf) if x.dtype.is_float else constant(False, bool_)
