"""Ops that slide a window, in terms of convolution, pooling and views."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import decomposition

aten = torch.ops.aten

Ints = Sequence[int]


def _per_axis(values: Ints, rank: int) -> list[int]:
    return list(values) * rank if len(values) == 1 else list(values)


def _windows(x: Tensor, size: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Tensor:
    """A view [batch, channel, *tap, *position] of the padded images."""
    if any(width != 0 for width in padding):
        x = F.pad(x, [width for width in reversed(padding) for _ in range(2)])
    batch, channel, *steps = x.stride()
    strides = [step * n for factors in (dilation, stride) for step, n in zip(steps, factors, strict=True)]
    return x.as_strided((*x.shape[:2], *kernel, *size), (batch, channel, *strides))


@decomposition(aten.convolution.default)
def multiply_and_sum(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Any:
    """For what the Tensor engine cannot take: integers, and empty tensors."""
    if transposed or x.shape[1] == 0:
        return NotImplemented
    kernel, rank = weight.shape[2:], x.dim() - 2
    geometry = [_per_axis(each, rank) for each in (stride, padding, dilation)]
    size = _positions(x.shape[2:], kernel, *geometry)
    windows = _windows(x, size, kernel, *geometry).unflatten(1, (groups, 1, weight.shape[1]))
    products = windows * weight.unflatten(0, (groups, -1))[(..., *[None] * rank)]
    total = products.sum(list(range(3, 4 + rank)), dtype=x.dtype).flatten(1, 2)
    return total if bias is None else total + bias.view(-1, *[1] * rank)


@decomposition(aten.conv_tbc.default)
def time_first_convolution(x: Tensor, weight: Tensor, bias: Tensor, padding: int = 0) -> Tensor:
    return (
        F.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, 1, padding).permute(2, 0, 1).contiguous()
    )


def _with_full_kernel_size(op: Any, position: int, rank: int, *args: Any) -> Any:
    """The routines count the pooled axes by the window's sizes."""
    if len(args[position]) > 1:
        return NotImplemented
    return op(*args[:position], _per_axis(args[position], rank), *args[position + 1 :])


for _rank in (2, 3):
    for _name in (f"avg_pool{_rank}d", f"max_pool{_rank}d_with_indices"):
        for _position, _op in ((1, getattr(aten, _name)), (2, getattr(aten, f"{_name}_backward"))):
            decomposition(_op.default)(
                functools.partial(_with_full_kernel_size, _op.default, _position, _rank)
            )


@decomposition(aten.im2col.default)
def im2col(x: Tensor, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    images = x if x.dim() == 4 else x[None]
    size = _positions(images.shape[2:], kernel, stride, padding, dilation)
    windows = _windows(images, size, kernel, stride, padding, dilation)
    columns = windows.clone(memory_format=torch.contiguous_format).flatten(4).flatten(1, 3)
    return columns if x.dim() == 4 else columns[0]


def _positions(size: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> list[int]:
    counts = [
        (length + 2 * width - gap * (taps - 1) - 1) // step + 1
        for length, taps, step, width, gap in zip(size, kernel, stride, padding, dilation, strict=True)
    ]
    if any(count < 1 for count in counts):
        raise RuntimeError(f"a window of {list(kernel)} does not fit in an image of {list(size)}")
    return counts
