"""Spreads a reduction of a few long rows over the lanes, since a row is folded in one lane.

x.sum()   ->   x.view(128, -1).sum(1).sum()
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.machine.targets import PARTITIONS

aten = torch.ops.aten

# A shorter row gains less than the second kernel costs. A norm's rows stay below this, and so stay fused.
_LONG_ROW = 16_384
# With very few rows, as in a decode step, the ops that were fused around the fold gain as much again.
_FEW_ROWS, _LONG_FOR_FEW_ROWS = 8, 2048
_LEAST_GAIN = 4


def spread_reduction(node: Node) -> Callable[..., Tensor] | None:
    """A rule that computes the node in two stages, if that pays. Sizes must be fixed."""
    if node.target not in _STAGES:
        return None
    shape, dims = graph.layout(graph.first_input(node)).shape, graph.arguments(node).get("dim")
    if not shape or not all(isinstance(size, int) and size for size in shape):
        return None
    axes = sorted(
        {axis % len(shape) for axis in ([dims] if isinstance(dims, int) else dims or range(len(shape)))}
    )
    columns = math.prod(shape[axis] for axis in axes)
    rows = math.prod(shape) // columns
    room = PARTITIONS // rows
    if columns <= (_LONG_ROW if rows > _FEW_ROWS else _LONG_FOR_FEW_ROWS) or room < _LEAST_GAIN:
        return None
    # Each reduced axis becomes two. The outer factors, as many as there is room for, wait for the second stage.
    cut: list[int] = []
    inner: list[int] = []
    for axis, size in enumerate(shape):
        if axis in axes:
            ways = max(n for n in range(1, room + 1) if size % n == 0)
            room = room // ways if ways == size else 1
            cut += [ways, size // ways]
            inner.append(len(cut) - 1)
        else:
            cut.append(size)
    if math.prod(cut[axis - 1] for axis in inner) < _LEAST_GAIN:
        return None
    like = graph.value(node)

    def rule(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = x.to(kwargs.get("dtype") or x.dtype).view(cut)
        return _STAGES[node.target](x, inner, axes).to(like.dtype).view(like.shape)

    return rule


def _twice(fold: Callable[..., Tensor], x: Tensor, inner: list[int], outer: list[int]) -> Tensor:
    return fold(fold(x, inner), outer)


def _sum(x: Tensor, inner: list[int], outer: list[int]) -> Tensor:
    return x.sum(inner, dtype=torch.float32 if x.is_floating_point() else None).sum(outer)


def _mean(x: Tensor, inner: list[int], outer: list[int]) -> Tensor:
    total = _sum(x, inner, outer)
    return total / (x.numel() // total.numel())


def _position(extreme: Callable[..., Any], x: Tensor, inner: list[int], outer: list[int]) -> Tensor:
    """The first piece that holds the extreme, and the position within that piece."""
    pieces = x.flatten(inner[0] - 1, inner[-1]).unflatten(
        outer[0], (math.prod(x.shape[a - 1] for a in inner), -1)
    )
    pieces = pieces.movedim((outer[0], outer[0] + 1), (-2, -1))
    best, within = extreme(pieces, -1)
    number = torch.arange(best.shape[-1], device=x.device)
    is_winner = number == extreme(best, -1, keepdim=True).indices
    return torch.where(is_winner, number * pieces.shape[-1] + within, 0).sum(-1)


_STAGES: dict[Any, Callable[[Tensor, list[int], list[int]], Tensor]] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _sum),
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _mean),
    **dict.fromkeys((aten.amax.default, aten.max.default), functools.partial(_twice, torch.amax)),
    **dict.fromkeys((aten.amin.default, aten.min.default), functools.partial(_twice, torch.amin)),
    **dict.fromkeys((aten.any.default, aten.any.dim), functools.partial(_twice, torch.any)),
    aten.argmax.default: functools.partial(_position, torch.max),
    aten.argmin.default: functools.partial(_position, torch.min),
}
