"""Arithmetic, comparisons, logic, rounding and conversions."""

import functools
import math
import operator
from typing import Any

import torch

from torch_neuronsim.compiler import graph, primitives
from torch_neuronsim.machine.dtypes import FROM_TORCH, DType, bool_, float32, int32, int64

from ..expression import Value, activation, binary, call, constant, exact, is_nan, reciprocal, where
from .registry import Site, pointwise

aten, prims = torch.ops.aten, torch.ops.prims


def _both(packet: Any) -> tuple[Any, Any]:
    return packet.Tensor, packet.Scalar


def _scaled(x: Value, alpha: Value | None) -> Value:
    return x if alpha is None or alpha.constant == 1 else x * alpha


@pointwise(*_both(aten.add), prims.add.default)
def add(x: Value, y: Value, alpha: Value | None = None) -> Value:
    return x + _scaled(y, alpha)


@pointwise(*_both(aten.sub), prims.sub.default)
def sub(x: Value, y: Value, alpha: Value | None = None) -> Value:
    return x - _scaled(y, alpha)


pointwise(*_both(aten.mul), prims.mul.default)(lambda x, y: x * y)
pointwise(aten.neg.default)(lambda x: -x)
pointwise(aten.abs.default)(lambda x: abs(x))
pointwise(aten.reciprocal.default)(reciprocal)
pointwise(aten.maximum.default)(lambda x, y: x.maximum(y))
pointwise(aten.minimum.default)(lambda x, y: x.minimum(y))
pointwise(aten.where.self)(lambda condition, x, y: where(condition.to(bool_), x, y))
pointwise(*_both(aten.remainder), aten.remainder.Scalar_Tensor)(lambda x, y: exact("remainder", x, y))
pointwise(*_both(aten.fmod))(lambda x, y: exact("fmod", x, y))
pointwise(primitives.check_index, promote="none")(
    lambda index, size, wrap: exact("check_index", index, -size if wrap else 0, size)
)


@pointwise(*_both(aten.div), aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(x: Value, y: Value, mode: str | None = None, *, site: Site) -> Value:
    if mode is not None:
        return exact(f"{mode}_divide", x, y)
    # A reciprocal and a product can miss by a bit, and 49 / 49 must not floor to 0. That is no loss where
    # the reciprocal is exact, or where the result is narrowed anyway.
    is_power_of_two = isinstance(y.constant, float) and abs(math.frexp(y.constant)[0]) == 0.5
    narrowed = site.dtype is not float32 or site.context.options.auto_cast != "none"
    return x / y if is_power_of_two or narrowed else exact("divide", x, y)


@pointwise(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(x: Value, y: Value) -> Value:
    if y.constant in (2, 3):
        square = activation("square", x) if x.dtype.is_float else x * x
        return square if y.constant == 2 else square * x
    if x.dtype.is_float and y.constant == -0.5:
        return call("nl.rsqrt", x, dtype=float32)
    return call("nl.power", x, y, dtype=float32) if x.dtype.is_float else exact("power", x, y)


@pointwise(aten.clamp.default, aten.clamp.Tensor)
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


@pointwise(aten.round.default)
def round_even(x: Value) -> Value:
    """The lanes' cast to an integer rounds to even. From 2**23 up, every float is whole already."""
    if not x.dtype.is_float:
        return x
    size = abs(x)
    whole = call("nl.copy", size, dtype=int32).to(float32)
    return where((size < 2.0**23) & (size > 0), whole * activation("sign", x), x)


@pointwise(aten.floor.default)
def floor(x: Value) -> Value:
    nearest = round_even(x)
    return nearest - (nearest > x) if x.dtype.is_float else x


@pointwise(aten.ceil.default)
def ceil(x: Value) -> Value:
    return -floor(-x) if x.dtype.is_float else x


@pointwise(aten.trunc.default)
def trunc(x: Value) -> Value:
    return where(x < 0, ceil(x), floor(x)) if x.dtype.is_float else x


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


@pointwise(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default, promote="none")
def empty(*, dtype: DType) -> Value:
    return constant(0, dtype)


@pointwise(aten.arange.start_step, promote="none")
def arange(start: Any, _: Any, step: Any, *, site: Site) -> Value:
    """Whole numbers are counted exactly, and converted last."""
    is_whole = all(isinstance(n, int) or getattr(n, "is_integer", None) is True for n in (start, step))
    per_row = site.frame.repeat != 1
    count = Value(".row_index" if per_row else ".flat_index", (), int64 if is_whole else float32, per_row)
    count = count if step == 1 else count * step
    return count if start == 0 else count + start


@pointwise(prims.iota.default, promote="none")
def iota(length: Any, start: Any, step: Any, *, site: Site) -> Value:
    return arange(start, length, step, site=site)


def _changes_width(node: torch.fx.Node) -> str | None:
    same = graph.value(node).element_size() == graph.value(graph.first_input(node)).element_size()
    return None if same else "it views elements as a dtype of another width"


@pointwise(aten.view.dtype, promote="none", refuse=_changes_width)
def bitcast(x: Value, *, site: Site) -> Value:
    declared = FROM_TORCH[graph.value(graph.first_input(site.node)).dtype]
    return call("tiles.bitcast", x.to(declared), dtype=site.dtype)
