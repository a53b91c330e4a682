"""Ops that pick or place elements, written as `index` and `index_put`."""

import torch
from torch import Tensor

from torch_neuronsim.compiler.primitives import check_index

from .registry import decomposition

aten = torch.ops.aten


def along(index: Tensor, dim: int, size: int) -> list[Tensor]:
    """Indices that reach, for each element of `index`, its own place with `dim` replaced by its value."""
    return [
        check_index(index, size, False)
        if axis == dim % index.dim()
        else torch.arange(count, device=index.device).view(
            [count if a == axis else 1 for a in range(index.dim())]
        )
        for axis, count in enumerate(index.shape)
    ]


@decomposition(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    x = torch.atleast_1d(x)
    return (
        aten.index.Tensor(x, along(torch.atleast_1d(index), dim, x.shape[dim])).contiguous().view(index.shape)
    )
