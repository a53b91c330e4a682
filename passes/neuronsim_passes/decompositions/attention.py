"""Attention that the tiled routines refuse, with its scores in HBM."""

import math

import torch
from torch import Tensor

from .registry import decomposition

aten = torch.ops.aten


def _per_query_head(x: Tensor, query: Tensor) -> Tensor:
    group = query.shape[1] // torch.sym_max(x.shape[1], 1)
    return x.float().unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2)


def _scale(query: Tensor, scale: float | None) -> float:
    return torch.sym_max(query.shape[-1], 1) ** -0.5 if scale is None else scale


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None) -> Tensor:
    scores = query.float() @ _per_query_head(key, query).mT * _scale(query, scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    return scores if mask is None else scores + mask


def _positions_outermost(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


@decomposition(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    scores = _scores(query, key, is_causal, attn_mask, scale)
    log_sum = scores.logsumexp(-1)
    log_sum = log_sum.masked_fill(log_sum == -math.inf, 0)
    out = aten._safe_softmax(scores, -1) @ _per_query_head(value, query)
    return aten.copy.default(torch.empty_like(query), out), _positions_outermost(log_sum, torch.float32)


@decomposition(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sum: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    def per_key_head(x: Tensor) -> Tensor:
        return x.unflatten(1, (key.shape[1], query.shape[1] // torch.sym_max(key.shape[1], 1))).sum(2)

    d_out = grad_out.float()
    weights = (_scores(query, key, is_causal, attn_mask, scale) - log_sum.unsqueeze(-1)).exp()
    pull = (d_out * out).sum(-1, keepdim=True)
    d_scores = weights * (d_out @ _per_query_head(value, query).mT - pull) * _scale(query, scale)
    gradients = (
        d_scores @ _per_query_head(key, query),
        per_key_head(d_scores.mT @ query.float()),
        per_key_head(weights.mT @ d_out),
    )
    return tuple(_positions_outermost(x, query.dtype) for x in gradients)
