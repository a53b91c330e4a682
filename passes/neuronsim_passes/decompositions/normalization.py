"""Norms other than layer norm and softmax, which have lowerings."""

import torch
from torch import Tensor

from .registry import decomposition, use_torch_rules

aten = torch.ops.aten


@decomposition(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_eval(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """One multiply and one add. Their operands depend on weights alone, so the load program makes them."""
    scale = torch.rsqrt(variance.float() + eps)
    scale = scale if weight is None else scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    by_channel = (-1, *[1] * (x.dim() - 2))
    result = x * scale.view(by_channel) + shift.view(by_channel)
    return result.to(x.dtype), mean.new_empty(0), mean.new_empty(0)


use_torch_rules(
    aten._batch_norm_no_update,
    aten._batch_norm_with_update,
    aten._batch_norm_with_update_functional,
    aten.batch_norm_backward,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten.native_batch_norm,
    aten.native_group_norm,
    aten.native_layer_norm,
)


@decomposition(aten._weight_norm_interface_backward.default)
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norm: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    direction = v.float() / norm
    others = [axis for axis in range(v.dim()) if axis != dim % v.dim()]
    along = (grad * direction).sum(others, keepdim=True) if others else grad * direction
    return (g / norm * (grad - direction * along)).to(v.dtype), along.view(g.shape).to(g.dtype)
