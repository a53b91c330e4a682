"""Ops on the parts of a float: its sign and its digits."""

import math

import torch

from torch_neuronsim._torch import unset_fake_temporarily
from torch_neuronsim.machine.dtypes import DType, float32, int16, int32

from ..expression import Value, activation, call, exact, is_nan, where
from .registry import pointwise

aten = torch.ops.aten


def _viewed(x: Value, dtype: DType) -> Value:
    return call("tiles.bitcast", x, dtype=dtype)


def _bits(x: Value) -> Value:
    return _viewed(x, int32 if x.dtype is float32 else int16)


@pointwise(aten.signbit.default, promote="none")
def signbit(x: Value) -> Value:
    return (_bits(x) if x.dtype.is_float else x) < 0


@pointwise(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(x: Value, y: Value) -> Value:
    size = abs(x)
    return where(signbit(y), -size, size)


@pointwise(aten.angle.default)
def angle(x: Value) -> Value:
    """The angle of -0.0 is 0 in PyTorch 2.13 and pi in 2.16, so the installed one is asked."""
    with unset_fake_temporarily():
        goes_by_sign_bit = bool(torch.tensor(-0.0, device="cpu").angle())
    is_negative = signbit(x) if goes_by_sign_bit else x < 0
    return where(is_nan(x), math.nan, is_negative.to(float32) * math.pi)


@pointwise(aten.nextafter.default, promote="common")
def nextafter(x: Value, y: Value, *, dtype: DType) -> Value:
    """Neighbouring floats of one sign have neighbouring bits. A zero takes the sign of where it is going."""
    x = x.to(dtype)
    start = _bits(where(x.eq(0), copysign(x, y).to(x.dtype), x))
    inwards = ((x > y) & (x > 0)) | ((x < y) & (x < 0))
    moved = _viewed(where(inwards, start - 1, start + 1), x.dtype)
    return where(is_nan(x) | is_nan(y), math.nan, where(x.eq(y), y, moved))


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


@pointwise(aten.round.decimals)
def round_decimals(x: Value, decimals: int) -> Value:
    unit = 10.0 ** abs(decimals)
    if decimals < 0:
        return round_even(exact("divide", x, unit)) * unit
    return exact("divide", round_even(x * unit), unit)
