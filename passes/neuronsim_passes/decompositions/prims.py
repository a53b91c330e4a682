"""The prims that PyTorch's own rules emit, as ATen ops again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .registry import RULES, decomposition, keep_whole

aten, prims = torch.ops.aten, torch.ops.prims

# Each of these means what the function of its name does.
_NAMESAKES = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil cos cosh
    digamma eq erf erfc exp exp2 expm1 floor fmax fmin fmod ge gt hypot isfinite le lgamma log log10 log1p log2
    lt maximum minimum ne neg nextafter pow reciprocal remainder round rsqrt sign signbit sin sinh sqrt sum tan
    tanh trunc where
"""

RULES.update({getattr(prims, name).default: getattr(torch, name) for name in _NAMESAKES.split()})
# As an alias, a result that a loop body saves for its backward pass would pass for a view of another output.
keep_whole(aten.detach)
RULES.update({prims.view_of.default: aten.alias.default, prims.transpose.default: aten.permute.default})
RULES[prims.fill.default] = torch.full_like


@decomposition(prims.broadcast_in_dim.default)
def broadcast_in_dim(x: Tensor, shape: Sequence[int], kept: Sequence[int]) -> Tensor:
    return x[tuple(slice(None) if axis in kept else None for axis in range(len(shape)))].expand(shape)


@decomposition(prims.copy_strided.default)
def copy_strided(x: Tensor, strides: Sequence[int]) -> Tensor:
    return aten.copy.default(torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device), x)
