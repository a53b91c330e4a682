"""The prims that PyTorch's own rules emit, as ATen ops again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .registry import RULES, decomposition

aten, prims = torch.ops.aten, torch.ops.prims

RULES.update({prims.view_of.default: aten.alias.default, prims.transpose.default: aten.permute.default})
RULES.update({prims.fill.default: torch.full_like, prims.where.default: torch.where})


@decomposition(prims.broadcast_in_dim.default)
def broadcast_in_dim(x: Tensor, shape: Sequence[int], kept: Sequence[int]) -> Tensor:
    return x[tuple(slice(None) if axis in kept else None for axis in range(len(shape)))].expand(shape)


@decomposition(prims.copy_strided.default)
def copy_strided(x: Tensor, strides: Sequence[int]) -> Tensor:
    return aten.copy.default(torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device), x)
