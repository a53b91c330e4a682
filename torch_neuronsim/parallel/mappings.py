"""Megatron's mappings into and out of a parallel region: a collective forward, and its dual backward.

None holds a Python rank, so one graph serves all.
"""

from typing import Any

import torch
from torch import Tensor

from ..compiler import collectives
from .grid import groups_of
from .groups import Groups

__all__ = [
    "copy_to_tensor_model_parallel_region",
    "gather_from_sequence_parallel_region",
    "gather_from_tensor_model_parallel_region",
    "reduce_from_tensor_model_parallel_region",
    "reduce_scatter_to_sequence_parallel_region",
    "scatter_to_sequence_parallel_region",
    "scatter_to_tensor_model_parallel_region",
]


def own_place(groups: Groups) -> Tensor:
    """The place in its group of whichever rank runs the graph."""
    return collectives.group_rank(list(groups.abbreviated), groups.size)


def combine(x: Tensor, groups: Groups, op: str = "add") -> Tensor:
    """An all-reduce that has no gradient."""
    return x if groups.size == 1 else collectives.all_reduce(x, op, list(groups.abbreviated), groups.size)


def _collective(kind: str, x: Tensor, dim: int, groups: Groups, sum_dtype: torch.dtype | None) -> Tensor:
    ranks, size = list(groups.abbreviated), groups.size
    if kind == "identity":
        return x
    if kind == "all_gather":
        parts = collectives.all_gather(x.unsqueeze(0), ranks, size)
        return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()
    if kind == "own_slice":
        # An index for each position spreads the copy over the lanes; one for the whole slice would use one lane.
        share = x.shape[dim] // size
        return x.index_select(
            dim, own_place(groups) * share + torch.arange(share, dtype=torch.int32, device=x.device)
        )
    if sum_dtype is not None and sum_dtype != x.dtype:
        return _collective(kind, x.to(sum_dtype), dim, groups, None).to(x.dtype)
    if kind == "all_reduce":
        return collectives.all_reduce(x, "add", ranks, size)
    parts = x.unflatten(dim, (size, x.shape[dim] // size)).movedim(dim, 0)
    return collectives.reduce_scatter(parts, "add", ranks, size).squeeze(0)


class _Mapping(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        forward: str,
        backward: str,
        dim: int,
        groups: Groups,
        dtype: torch.dtype | None,
        gradient_dtype: torch.dtype,
    ) -> Tensor:
        ctx.backward_op, ctx.dim, ctx.groups, ctx.dtype = backward, dim, groups, dtype
        ctx.gradient_dtype = gradient_dtype
        out = _collective(forward, x, dim, groups, dtype)
        # Autograd forbids writing in place to a view that a Function made.
        return out.clone() if forward in ("all_gather", "reduce_scatter") else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        moved = _collective(ctx.backward_op, grad.to(ctx.gradient_dtype), ctx.dim, ctx.groups, ctx.dtype)
        return moved.to(grad.dtype), None, None, None, None, None, None


def _mapping(
    x: Tensor,
    forward: str,
    backward: str,
    dim: int,
    groups: Groups,
    dtype: torch.dtype | None,
    gradient_dtype: torch.dtype | None = None,
) -> Tensor:
    if groups.size == 1:
        return x
    if torch.is_grad_enabled() and x.requires_grad:
        return _Mapping.apply(x, forward, backward, dim, groups, dtype, gradient_dtype or x.dtype)
    return _collective(forward, x, dim, groups, dtype)


def copy(x: Tensor, groups: Groups, sum_dtype: torch.dtype | None = None) -> Tensor:
    return _mapping(x, "identity", "all_reduce", 0, groups, sum_dtype)


def reduce(x: Tensor, groups: Groups, sum_dtype: torch.dtype | None = None) -> Tensor:
    return _mapping(x, "all_reduce", "identity", 0, groups, sum_dtype)


def gather(
    x: Tensor, dim: int, groups: Groups, sums_gradient: bool = False, sum_dtype: torch.dtype | None = None
) -> Tensor:
    backward = "reduce_scatter" if sums_gradient else "own_slice"
    return _mapping(x, "all_gather", backward, _axis(x, dim), groups, sum_dtype)


def scatter(
    x: Tensor,
    dim: int,
    groups: Groups,
    sums: bool = False,
    sum_dtype: torch.dtype | None = None,
    gradient_dtype: torch.dtype | None = None,
) -> Tensor:
    dim = _axis(x, dim)
    if x.shape[dim] % groups.size:
        raise (RuntimeError if sums else AssertionError)(
            f"Dimension {dim} has size {x.shape[dim]}, which is not divisible by {groups.size} ranks; pad it"
        )
    return _mapping(
        x, "reduce_scatter" if sums else "own_slice", "all_gather", dim, groups, sum_dtype, gradient_dtype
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
    input_: Tensor,
    sequence_dimension: int = 0,
    to_model_parallel: bool = True,
    process_group: Any = None,
    tile_cc: bool = False,
) -> Tensor:
    return gather(input_, sequence_dimension, groups_of(process_group), sums_gradient=to_model_parallel)


def reduce_scatter_to_sequence_parallel_region(
    input_: Tensor, sequence_dimension: int = 0, process_group: Any = None, dtype: torch.dtype | None = None
) -> Tensor:
    """The gradient is gathered as `dtype`."""
    return scatter(input_, sequence_dimension, groups_of(process_group), sums=True, gradient_dtype=dtype)
