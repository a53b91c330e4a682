"""Arithmetic, comparisons, logic and conversions."""

import functools
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from torch_neuronsim.compiler import graph, primitives
from torch_neuronsim.machine.dtypes import FROM_TORCH, DType, bool_, float16, float32, int64

from ..expression import Value, activation, binary, call, constant, exact, is_nan, reciprocal, where
from .registry import Site, pointwise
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
pointwise(*_both(aten.remainder), aten.remainder.Scalar_Tensor, promote="common")(
    lambda x, y: exact("remainder", x, y)
)
pointwise(*_both(aten.fmod), promote="common")(lambda x, y: exact("fmod", x, y))
pointwise(primitives.check_index, promote="none")(
    lambda index, size, wrap: exact("check_index", index, -size if wrap else 0, size)
)


for _op, _name in ((aten.fmax.default, "maximum"), (aten.fmin.default, "minimum")):
    pointwise(_op)(
        functools.partial(
            lambda name, x, y: where(is_nan(x), y, where(is_nan(y), x, binary(name, x, y))), _name
        )
    )


@pointwise(*_both(aten.div), aten.div.Tensor_mode, aten.div.Scalar_mode, prims.div.default)
def div(x: Value, y: Value, mode: str | None = None, *, site: Site) -> Value:
    if mode is not None and y.op != "constant":
        # Eager rounds the quotient of two 16-bit tensors before it drops the fraction.
        return call("tiles.exact", f"{mode}_divide", x.to(site.dtype), y.to(site.dtype), dtype=site.dtype)
    if mode is not None or x.is_integer:
        return exact(f"{mode or 'trunc'}_divide", x, y)
    return x / y if _reciprocal_serves(y, site) else exact("divide", x, y)


def _reciprocal_serves(divisor: Value, site: Site) -> bool:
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
    (aten.bitwise_and, aten.logical_and, operator.and_),
    (aten.bitwise_or, aten.logical_or, operator.or_),
    (aten.bitwise_xor, aten.logical_xor, operator.xor),
):
    pointwise(*_both(_bitwise), _bitwise.Scalar_Tensor, _logical.default)(
        functools.partial(lambda combine, x, y: combine(x, y), _combine)
    )

for _name, _packet, _method in (
    ("left_shift", aten.bitwise_left_shift, aten.__lshift__),
    ("right_shift", aten.bitwise_right_shift, aten.__rshift__),
):
    pointwise(_packet.Tensor, _packet.Tensor_Scalar, _packet.Scalar_Tensor, *_both(_method))(
        functools.partial(binary, _name)
    )

pointwise(aten.bitwise_not.default, aten.logical_not.default)(lambda x: ~x)
pointwise(aten.isnan.default, promote="none")(is_nan)


@pointwise(aten.isinf.default, promote="none")
def isinf(x: Value) -> Value:
    return abs(x).eq(math.inf) if x.dtype.is_float else constant(False, bool_)


# The emitter converts every result to its node's dtype, so a copy or a cast has nothing more to do.
pointwise(
    aten.clone.default,
    aten._to_copy.default,
    aten.lift_fresh_copy.default,
    prims.convert_element_type.default,
    promote="none",
)(lambda x: x)
pointwise(aten.copy.default, promote="none")(lambda _, src: src)
pointwise(aten.full.default)(lambda _, value: value)
pointwise(aten.scalar_tensor.default)(lambda value: value)


def _repeats_elements(node: Node) -> str | None:
    shape, strides, _ = graph.layout(node)
    repeats = any(stride == 0 and size != 1 for size, stride in zip(shape, strides, strict=True))
    return "its elements share memory" if repeats and 0 not in shape else None


@pointwise(aten.empty.memory_format, aten.empty_permuted.default, promote="none")
@pointwise(aten.empty_strided.default, promote="none", refuse=_repeats_elements)
def empty(*, dtype: DType) -> Value:
    return constant(0, dtype)


@pointwise(aten.arange.start_step, promote="none")
def arange(start: Any, _: Any, step: Any, *, site: Site) -> Value:
    """Whole numbers are counted exactly, and converted last."""
    if not site.dtype.is_float:
        start, step = (int(n) if isinstance(n, float) else n for n in (start, step))
    is_whole = all(isinstance(n, int) or getattr(n, "is_integer", None) is True for n in (start, step))
    per_row = site.frame.repeat != 1
    count = Value(".row_index" if per_row else ".flat_index", (), int64 if is_whole else float32, per_row)
    count = count if step == 1 else count * step
    return count if start == 0 else count + start


@pointwise(prims.iota.default, promote="none")
def iota(length: Any, start: Any, step: Any, *, site: Site) -> Value:
    return arange(start, length, step, site=site)


def _changes_width(node: Node) -> str | None:
    same = graph.value(node).element_size() == graph.value(graph.first_input(node)).element_size()
    return None if same else "it views elements as a dtype of another width"


@pointwise(aten.view.dtype, promote="none", refuse=_changes_width)
def bitcast(x: Value, *, site: Site) -> Value:
    declared = FROM_TORCH[graph.value(graph.first_input(site.node)).dtype]
    return call("tiles.bitcast", x.to(declared), dtype=site.dtype)
