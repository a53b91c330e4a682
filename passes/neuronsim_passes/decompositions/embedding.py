"""Bags of embeddings, as a gather and then a scatter to each row's bag."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from .registry import RULES, decomposition

aten = torch.ops.aten

_MEAN, _MAX = 1, 2
_DEFAULTS: tuple[Any, ...] = (False, 0, False, None, False, -1)


def _bags(indices: Tensor, offsets: Tensor, count: int, padding_idx: int) -> Tensor:
    """The bag of each index. Padding, and what lies past the last offset, goes to a spare bag at `count`."""
    starts = _tally(offsets, indices.shape[0] + 1)[:-1]
    return torch.where(indices == padding_idx, count, starts.long().cumsum(0) - 1)


def _tally(index: Tensor, size: int) -> Tensor:
    ones = torch.ones_like(index, dtype=torch.float32)
    return ones.new_zeros(size).index_add(0, index, ones)


def _embedding_bag(
    op: Any, weight: Tensor, indices: Tensor, offsets: Tensor, *args: Any
) -> tuple[Tensor, ...]:
    _, mode, _, scales, _, padding_idx = args + _DEFAULTS[len(args) :]
    # The shapes of the results after the first depend on the path that PyTorch's own kernel would take.
    with disable_proxy_modes_tracing():
        out, *shapes = (each.shape for each in op(weight, indices, offsets, *args))
    count, width = out
    bags, rows = _bags(indices, offsets, count, padding_idx), aten.embedding.default(weight, indices).float()
    sizes, zeros = _tally(bags, count + 1), rows.new_zeros(count + 1, width)
    winners = offsets.new_zeros(shapes[2])
    if mode == _MAX:
        total = zeros.index_reduce(0, bags, rows, "amax", include_self=False)
        if op is aten._embedding_bag.default and indices.shape[0]:
            last = indices.shape[0] - 1
            found = torch.where(
                rows == total[bags], torch.arange(last + 1, device=rows.device)[:, None], last
            )
            first = zeros.long().index_reduce(0, bags, found, "amin", include_self=False)
            winners = torch.where(sizes[:, None] > 0, indices[first], 0)[:count].to(offsets.dtype, copy=True)
    else:
        total = zeros.index_add(0, bags, rows if scales is None else rows * scales[:, None])
        total = total / sizes.clamp(min=1)[:, None] if mode == _MEAN else total
    return (
        total[:count].to(weight.dtype, copy=True),
        bags[: shapes[0][0]].to(offsets.dtype, copy=True),
        sizes[: shapes[1][0]].to(offsets.dtype),
        winners,
    )


for _op in (aten._embedding_bag.default, aten._embedding_bag_forward_only.default):
    RULES[_op] = functools.partial(_embedding_bag, _op)


def _spread(grad: Tensor, bags: Tensor) -> Tensor:
    """Each index's share of the gradient, which is zero in the spare bag."""
    return torch.nn.functional.pad(grad.float(), (0, 0, 0, 1))[bags]


@decomposition(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    sizes: Tensor,
    winners: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    scales: Tensor | None,
    padding_idx: int = -1,
) -> Tensor:
    if sparse or scale_grad_by_freq:
        return NotImplemented
    (count, width), dtype = grad.shape, grad.dtype
    zeros, sizes = grad.new_zeros(num_weights, width, dtype=torch.float32), sizes[:count, None]
    if mode == _MAX:
        return zeros.scatter_add(0, winners, torch.where(sizes > 0, grad.float(), 0)).to(dtype)
    grad = grad.float() / sizes.clamp(min=1) if mode == _MEAN else grad
    rows = _spread(grad, _bags(indices, offsets, count, padding_idx))
    return zeros.index_add(0, indices, rows if scales is None else rows * scales[:, None]).to(dtype)


@decomposition(aten._embedding_bag_per_sample_weights_backward.default)
def embedding_bag_scales_backward(
    grad: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    rows = _spread(grad, _bags(indices, offsets, grad.shape[0], padding_idx))
    return (rows * weight[indices]).sum(1).to(grad.dtype)


@decomposition(aten.embedding_renorm.default)
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = aten.index.Tensor(weight, [indices])
    norms = torch.linalg.vector_norm(rows, norm_type, -1, keepdim=True)
    return weight.index_put(
        (indices,), torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    )
