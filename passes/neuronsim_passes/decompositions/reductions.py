"""Norms and distances, and reductions over nothing, whose result is their identity."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torch_neuronsim._torch import tree_map

from .registry import RULES, decomposition, use_torch_rules

aten = torch.ops.aten

use_torch_rules(aten.dist, aten.linalg_vector_norm)


def _identity_over_nothing(op: Any, identity: float, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    like = op(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args, **kwargs)
    return tree_map(lambda each: torch.full(each.shape, identity, dtype=each.dtype, device=x.device), like)


for _identity, _ops in (
    (0, (aten.sum.default, aten.sum.dim_IntList, aten.any.default, aten.any.dim, aten.any.dims)),
    (1, (aten.prod.default, aten.prod.dim_int)),
    (math.nan, (aten.mean.default, aten.mean.dim, aten.var.correction, aten.var_mean.correction)),
):
    RULES.update({op: functools.partial(_identity_over_nothing, op, _identity) for op in _ops})


@decomposition(aten._cdist_forward.default)
def cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, -1) if differences.numel() else differences.sum(-1)


@decomposition(aten._cdist_backward.default)
def cdist_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distance: Tensor) -> Tensor:
    differences, distance = a.unsqueeze(-2) - b.unsqueeze(-3), distance.unsqueeze(-1)
    if p == math.inf:
        steepness = differences.abs() == distance
    else:
        steepness = torch.where(differences == 0, 0.0, (differences.abs() / distance) ** (p - 1) * (p != 0))
    return (grad.unsqueeze(-1) * differences.sign() * steepness).sum(-2).contiguous()


def _place_of_pair(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each two rows, where `pdist` lists their distance, and whether they are different rows."""
    rows = torch.arange(count, device=device)
    low, high = torch.minimum(rows[:, None], rows), torch.maximum(rows[:, None], rows)
    return low * (2 * count - low - 3) // 2 + high - 1, low != high


@decomposition(aten._pdist_forward.default)
def pdist(x: Tensor, p: float = 2) -> Tensor:
    """Each distance is written twice, and the diagonal goes to a spare place at the end."""
    count = x.shape[0] * (x.shape[0] - 1) // 2
    place, is_pair = _place_of_pair(x.shape[0], x.device)
    listed = x.new_empty(count + 1).index_put([torch.where(is_pair, place, count)], cdist(x, x, p, None))
    return listed[:count].clone()


@decomposition(aten._pdist_backward.default)
def pdist_backward(grad: Tensor, x: Tensor, p: float, distance: Tensor) -> Tensor:
    if x.shape[0] < 2:
        return torch.zeros_like(x)
    place, is_pair = _place_of_pair(x.shape[0], x.device)
    return cdist_backward(grad[place] * is_pair, x, x, p, cdist(x, x, p, None))
