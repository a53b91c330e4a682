"""Ops of our own, which passes put into graphs. Their CPU forms serve only to run a graph on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def define(schema: str, reference: Callable[..., Any], fake: Callable[..., Any] | None = None) -> Any:
    name, signature = schema.split("(", 1)
    torch.library.define(f"neuronsim::{name}", f"({signature}")
    torch.library.impl(f"neuronsim::{name}", "cpu", reference)
    torch.library.register_fake(f"neuronsim::{name}", fake or reference)
    return getattr(torch.ops.neuronsim, name).default


def _pack(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return torch.empty_permuted(x.shape, list(order), dtype=x.dtype, device=x.device).copy_(x)


def _check_index(index: torch.Tensor, size: int, wrap: bool) -> torch.Tensor:
    if ((index < (-size if wrap else 0)) | (index >= size)).any():
        raise IndexError(f"an index is out of range for a dimension of size {size}")
    return torch.where(index < 0, index + size, index)


# A copy of a weight whose axes lie in memory in the given order.
pack = define("pack(Tensor x, int[] order) -> Tensor", _pack)

# The index itself, with negative ones counted from the end if `wrap`. One out of range is an error.
check_index = define(
    "check_index(Tensor index, SymInt size, bool wrap) -> Tensor",
    _check_index,
    lambda index, size, wrap: torch.empty_like(index),
)
