"""Moves into and out of a parallel region: each is one step forward, and another step for the gradient.

The steps work on a leading axis with one entry per rank. None holds a Python rank, so one graph serves all.
"""

from typing import Any

import torch
from torch import Tensor

from ..compiler import collectives
from .groups import Groups
from .parallel_state import groups_of


def own_place(groups: Groups) -> Tensor:
    """The place in its group of whichever rank runs the graph."""
    return collectives.group_rank(list(groups.ranks), groups.size)


def _step(kind: str, x: Tensor, groups: Groups, sum_dtype: torch.dtype | None) -> Tensor:
    if kind == "identity":
        return x.view_as(x)
    if kind == "own_slice":
        return x.index_select(0, own_place(groups).view(1))
    if kind == "all_gather":
        return collectives.all_gather(x, list(groups.ranks), groups.size)
    add = collectives.all_reduce if kind == "all_reduce" else collectives.reduce_scatter
    if sum_dtype is None or sum_dtype == x.dtype:
        return add(x, "add", list(groups.ranks), groups.size)
    return add(x.to(sum_dtype), "add", list(groups.ranks), groups.size).to(x.dtype)


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: str, backward: str, groups: Groups, sum_dtype: Any) -> Tensor:
        ctx.backward_step, ctx.groups, ctx.sum_dtype = backward, groups, sum_dtype
        return _step(forward, x, groups, sum_dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _step(ctx.backward_step, grad, ctx.groups, ctx.sum_dtype), None, None, None, None


def _paired(x: Tensor, forward: str, backward: str, groups: Groups, sum_dtype: torch.dtype | None) -> Tensor:
    if groups.size == 1:
        return x
    if torch.is_grad_enabled() and x.requires_grad:
        return _Paired.apply(x, forward, backward, groups, sum_dtype)
    return x if forward == "identity" else _step(forward, x, groups, sum_dtype)


def copy(x: Tensor, groups: Groups, sum_dtype: torch.dtype | None = None) -> Tensor:
    return _paired(x, "identity", "all_reduce", groups, sum_dtype)


def reduce(x: Tensor, groups: Groups, sum_dtype: torch.dtype | None = None) -> Tensor:
    return _paired(x, "all_reduce", "identity", groups, sum_dtype)


def gather(
    x: Tensor, dim: int, groups: Groups, sums_gradient: bool = False, sum_dtype: torch.dtype | None = None
) -> Tensor:
    if groups.size == 1:
        return x
    dim = _axis(x, dim)
    backward = "reduce_scatter" if sums_gradient else "own_slice"
    parts = _paired(x.unsqueeze(0), "all_gather", backward, groups, sum_dtype)
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def scatter(
    x: Tensor, dim: int, groups: Groups, sums: bool = False, sum_dtype: torch.dtype | None = None
) -> Tensor:
    if groups.size == 1:
        return x
    dim = _axis(x, dim)
    if x.shape[dim] % groups.size:
        raise (RuntimeError if sums else AssertionError)(
            f"Dimension {dim} has size {x.shape[dim]}, which is not divisible by {groups.size} ranks; pad it"
        )
    parts = x.unflatten(dim, (groups.size, x.shape[dim] // groups.size)).movedim(dim, 0)
    return _paired(parts, "reduce_scatter" if sums else "own_slice", "all_gather", groups, sum_dtype).squeeze(
        0
    )


def _axis(x: Tensor, dim: int) -> int:
    if not -x.dim() <= dim < x.dim():
        raise IndexError(f"A tensor of {x.dim()} dimensions has no dimension {dim}")
    return dim % x.dim()


def copy_to_tensor_model_parallel_region(input_: Tensor, process_group: Any = None) -> Tensor:
    return copy(input_, groups_of(process_group))


def reduce_from_tensor_model_parallel_region(input_: Tensor, process_group: Any = None) -> Tensor:
    return reduce(input_, groups_of(process_group))


def scatter_to_tensor_model_parallel_region(input_: Tensor, process_group: Any = None) -> Tensor:
    return scatter(input_, -1, groups_of(process_group))


def gather_from_tensor_model_parallel_region(input_: Tensor, process_group: Any = None) -> Tensor:
    return gather(input_, -1, groups_of(process_group))


def scatter_to_sequence_parallel_region(
    input_: Tensor, sequence_dimension: int = 0, process_group: Any = None
) -> Tensor:
    return scatter(input_, sequence_dimension, groups_of(process_group))


def gather_from_sequence_parallel_region(
    input_: Tensor, sequence_dimension: int = 0, to_model_parallel: bool = True, process_group: Any = None
) -> Tensor:
    return gather(input_, sequence_dimension, groups_of(process_group), sums_gradient=to_model_parallel)


def reduce_scatter_to_sequence_parallel_region(
    input_: Tensor, sequence_dimension: int = 0, process_group: Any = None
) -> Tensor:
    return scatter(input_, sequence_dimension, groups_of(process_group), sums=True)
