"""Gives a new tensor the strides of the one that it stands in for, on which a later `view` may rely."""

import torch

from .sizes import typical_of


def significant_strides(x: torch.Tensor) -> list[int]:
    """The strides in the call being compiled, but for those of axes of one element, which are arbitrary."""
    dims = zip(x.shape, x.stride(), strict=True) if x.layout == torch.strided else ()
    return [typical_of(stride) for size, stride in dims if typical_of(size) != 1]


def memory_order(x: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost."""
    return sorted(range(x.dim()), key=lambda axis: -typical_of(x.stride()[axis]))


def copy_in_order(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    copy = x.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(axis) for axis in range(x.dim())])
