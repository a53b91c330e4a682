"""Products that the Tensor engine cannot take: of integers, or over nothing."""

import torch
from torch import Tensor

from .registry import decomposition

aten = torch.ops.aten


@decomposition(aten.mm.default, aten.bmm.default)
def multiply_and_sum(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(-2) * b.mT.unsqueeze(-3)).sum(-1, dtype=a.dtype).contiguous()


@decomposition(aten.addmm.default)
def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return (a @ b) * alpha if beta == 0 else (a @ b) * alpha + bias * beta
