"""Pointwise ops that are short compositions of others."""

import math
from typing import Any

import torch
from torch import Tensor

from .registry import decomposition, use_torch_rules

aten = torch.ops.aten

use_torch_rules(aten.elu, aten.hardtanh, aten.leaky_relu, aten.rrelu_with_noise_backward)


@decomposition(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(grad: Tensor, x: Tensor, limit: float) -> Tensor:
    return torch.where(x.abs() <= limit, 0.0, grad)


@decomposition(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """In steps, because a whole power of two can overflow where the product does not."""
    like = torch.result_type(x, exponent)
    dtype = like if like.is_floating_point else torch.get_default_dtype()
    if exponent.is_floating_point() or not x.is_floating_point():
        return x * torch.exp2(exponent.to(dtype))
    whole = exponent.float().clamp(-300, 300)
    third = (whole / 3).trunc()
    return (x.float() * third.exp2() * third.exp2() * (whole - 2 * third).exp2()).to(dtype)


@decomposition(aten.frexp.Tensor)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.float()
    is_subnormal, has_digits = wide.abs() < 2.0**-126, (wide != 0) & (wide.abs() < math.inf)
    bits = torch.where(is_subnormal, wide * 2.0**24, wide).view(torch.int32)
    mantissa = (bits & ~0x7F800000 | 0x3F000000).view(torch.float32)
    exponent = (bits >> 23 & 0xFF) - 126 - is_subnormal.int() * 24
    return torch.where(has_digits, mantissa.to(x.dtype), x), exponent * has_digits


@decomposition(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_quantize(x: Tensor, scale: Any, zero_point: Any, least: int, most: int) -> tuple[Tensor, Tensor]:
    """The rounded values, and where none was clamped."""
    scale = scale if isinstance(scale, Tensor) else torch.scalar_tensor(scale)
    level = (x.float() * scale.reciprocal()).round() + zero_point
    return ((level.clamp(least, most) - zero_point) * scale).to(x.dtype), (level >= least) & (level <= most)


@decomposition(aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_quantize_channels(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, *limits: int) -> Any:
    if zero_point.is_floating_point():
        return NotImplemented
    shape = [-1 if each == axis else 1 for each in range(x.dim())]
    return fake_quantize(x, scale.view(shape), zero_point.view(shape), *limits)
