"""Spreads a reduction of a few long rows over the lanes, since a row is folded in one lane.

x.sum()   ->   x.view(128, -1).sum(1).sum()
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_neuronsim._torch import is_dense
from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.strides import memory_order
from torch_neuronsim.machine.targets import PARTITIONS

aten = torch.ops.aten

# A shorter row gains less than the second kernel costs. A norm's rows stay below this, and so stay fused.
_LONG_ROW = 16_384
# With very few rows, as in a decode step, the ops that were fused around the fold gain as much again.
_FEW_ROWS, _LONG_FOR_FEW_ROWS = 8, 2048
_LEAST_GAIN = 4
# Cutting a tail off a length with few divisors costs more kernels, and parts the fold from what feeds it.
_LEAST_GAIN_OF_TAIL = 8


class _Cut(NamedTuple):
    """A shape in which each reduced axis has become two. The outer ones wait for the second stage."""

    shape: list[int]
    inner: list[int]

    @property
    def ways(self) -> int:
        return math.prod(self.shape[axis - 1] for axis in self.inner)


def spread_reduction(node: Node) -> Callable[..., Tensor] | None:
    """A rule that computes the node in two stages, if that pays. Sizes must be fixed."""
    if node.target not in _FOLDS:
        return None
    shape, dims = graph.layout(graph.first_input(node)).shape, graph.arguments(node).get("dim")
    if not shape or not all(isinstance(size, int) and size for size in shape):
        return None
    listed = [dims] if isinstance(dims, int) else dims or range(len(shape))
    axes = sorted({axis % len(shape) for axis in listed})
    columns = math.prod(shape[axis] for axis in axes)
    rows = math.prod(shape) // columns
    room = PARTITIONS // rows
    if columns <= (_LONG_ROW if rows > _FEW_ROWS else _LONG_FOR_FEW_ROWS) or room < _LEAST_GAIN:
        return None
    cut, fold, like = _cut(shape, axes, room), _FOLDS[node.target], graph.value(node)
    has_few_divisors = columns > _LONG_ROW and cut.ways * _LEAST_GAIN_OF_TAIL <= room
    if cut.ways < _LEAST_GAIN and not has_few_divisors:
        return None

    def rule(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = x.to(kwargs.get("dtype") or x.dtype)
        result = fold.with_tail(x, axes, room) if has_few_divisors else fold.in_stages(x, axes, cut)
        result = result / columns if node.target in _MEANS else result
        return result.to(like.dtype).view(like.shape)

    return rule


def _cut(shape: Sequence[int], axes: list[int], room: int) -> _Cut:
    cut = _Cut([], [])
    for axis, size in enumerate(shape):
        if axis in axes:
            ways = max(n for n in range(1, room + 1) if size % n == 0)
            room = room // ways if ways == size else 1
            cut.shape.extend([ways, size // ways])
            cut.inner.append(len(cut.shape) - 1)
        else:
            cut.shape.append(size)
    return cut


def _head_and_tail(x: Tensor, axes: list[int], room: int) -> tuple[Tensor, ...]:
    """The head's first long axis divides evenly over the lanes, so the head is spread in its turn."""
    for axis in axes:
        if x.shape[axis] > room:
            break
        room //= x.shape[axis]
    return x.tensor_split([x.shape[axis] // room * room], axis)


class _Fold(NamedTuple):
    """A reduction that takes its elements in any order, and the pointwise op that joins two of its results."""

    reduce: Callable[[Tensor, list[int]], Tensor]
    join: Callable[[Tensor, Tensor], Tensor]

    def in_stages(self, x: Tensor, axes: list[int], cut: _Cut) -> Tensor:
        return self.reduce(self.reduce(x.view(cut.shape), cut.inner), axes)

    def with_tail(self, x: Tensor, axes: list[int], room: int) -> Tensor:
        if len(axes) == x.dim() > 1 and is_dense(x):
            return self.reduce(x.permute(memory_order(x)).view(-1), [0])
        return self.join(*(self.reduce(part, axes) for part in _head_and_tail(x, axes, room)))


class _Position(NamedTuple):
    """The first position of an extreme, along one axis or all of them."""

    extreme: Callable[..., Any]

    def in_stages(self, x: Tensor, axes: list[int], cut: _Cut) -> Tensor:
        rows = x.view(cut.shape).flatten(cut.inner[0] - 1, cut.inner[-1])
        pieces = rows.unflatten(axes[0], (cut.ways, -1)).movedim((axes[0], axes[0] + 1), (-2, -1))
        best, within = self.extreme(pieces, -1)
        number = torch.arange(cut.ways, device=x.device)
        is_winner = number == self.extreme(best, -1, keepdim=True).indices
        return torch.where(is_winner, number * pieces.shape[-1] + within, 0).sum(-1)

    def with_tail(self, x: Tensor, axes: list[int], room: int) -> Tensor:
        rows = x.flatten(axes[0], axes[-1]).movedim(axes[0], -1)
        head, tail = _head_and_tail(rows, [-1], room)
        if not tail.shape[-1]:
            return self.in_stages(rows, [rows.dim() - 1], _cut(rows.shape, [rows.dim() - 1], room))
        first = self.with_tail(head, [head.dim() - 1], room)
        # The head's winner goes before the tail, and so wins a tie.
        last = self.extreme(torch.cat([head.gather(-1, first[..., None]), tail], -1), -1).indices
        return torch.where(last == 0, first, last + (head.shape[-1] - 1))


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, dtype=torch.float32 if x.is_floating_point() else None)


_MEANS = (aten.mean.default, aten.mean.dim)
_FOLDS: dict[Any, _Fold | _Position] = {
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, *_MEANS), _Fold(_sum, torch.add)),
    **dict.fromkeys((aten.amax.default, aten.max.default), _Fold(torch.amax, torch.maximum)),
    **dict.fromkeys((aten.amin.default, aten.min.default), _Fold(torch.amin, torch.minimum)),
    **dict.fromkeys((aten.any.default, aten.any.dim), _Fold(torch.any, torch.logical_or)),
    aten.argmax.default: _Position(torch.max),
    aten.argmin.default: _Position(torch.min),
}
