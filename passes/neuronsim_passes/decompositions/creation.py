"""Ops that make tensors, or copies of them."""

from typing import Any

import torch
from torch import Tensor

from .registry import decomposition

aten = torch.ops.aten


@decomposition(aten.full_like.default)
def full_like(
    x: Tensor, value: Any, *, memory_format: torch.memory_format | None = None, **options: Any
) -> Tensor:
    template = torch.empty_like(x, memory_format=memory_format or torch.preserve_format, **options)
    filled = torch.full(x.shape, value, dtype=template.dtype, device=template.device)
    return filled if template.is_contiguous() else aten.copy.default(template, filled)


@decomposition(aten.repeat.default)
def repeat(x: Tensor, repeats: list[int]) -> Tensor:
    shape = [1] * (len(repeats) - x.dim()) + list(x.shape)
    pairs = list(zip(repeats, shape, strict=True))
    spread = x.reshape([n for size in shape for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.clone(memory_format=torch.contiguous_format).view([times * size for times, size in pairs])
