"""Reductions over nothing, whose result is their identity."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .registry import RULES

aten = torch.ops.aten


def _identity_over_nothing(op: Any, identity: float, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    like = op(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args, **kwargs)
    return torch.full(like.shape, identity, dtype=like.dtype, device=x.device)


for _identity, _ops in (
    (0, (aten.sum.default, aten.sum.dim_IntList, aten.any.default, aten.any.dim, aten.any.dims)),
    (1, (aten.prod.default, aten.prod.dim_int)),
    (math.nan, (aten.mean.default, aten.mean.dim, aten.var.correction)),
):
    RULES.update({op: functools.partial(_identity_over_nothing, op, _identity) for op in _ops})
