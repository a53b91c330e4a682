"""PyTorch's functional collectives, as DTensor and `torch.distributed` leave them in a graph, in terms of ours.

A process group's name means nothing to another process, so its ranks take its place before a graph is cached.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_neuronsim._torch.distributed import c10d, ranks_of_group
from torch_neuronsim.compiler import collectives

from .registry import decomposition

_OPS = {"sum": "add", "avg": "add", "max": "maximum", "min": "minimum"}


def _reduced(exchange: Callable[..., Tensor], x: Tensor, op: str, group: Any) -> Any:
    if op not in _OPS or (op == "avg" and not x.is_floating_point()):
        return NotImplemented
    ranks = ranks_of_group(group)
    total = exchange(x, _OPS[op], ranks, len(ranks))
    return total / len(ranks) if op == "avg" else total


@decomposition(c10d.all_reduce.default)
def all_reduce(x: Tensor, op: str, group: Any) -> Any:
    return _reduced(collectives.all_reduce, x, op, group)


@decomposition(c10d.reduce_scatter_tensor.default)
def reduce_scatter(x: Tensor, op: str, size: int, group: Any) -> Any:
    return _reduced(collectives.reduce_scatter, x, op, group)


@decomposition(c10d.all_gather_into_tensor.default)
def all_gather(x: Tensor, size: int, group: Any) -> Tensor:
    return collectives.all_gather(torch.atleast_1d(x), ranks_of_group(group), size)


@decomposition(c10d.broadcast.default)
def broadcast(x: Tensor, source: int, group: Any) -> Tensor:
    ranks = ranks_of_group(group)
    return collectives.all_gather(x.unsqueeze(0), ranks, len(ranks))[source].clone()


@decomposition(c10d.all_to_all_single.default)
def all_to_all(x: Tensor, received: Sequence[int], sent: Sequence[int], group: Any) -> Any:
    """Only where this rank's pieces are equal, which then have to be those of every rank."""
    ranks = ranks_of_group(group)
    if not all(statically_known_true(size * len(ranks) == x.shape[0]) for size in (*received, *sent)):
        return NotImplemented
    return collectives.all_to_all(x, ranks, len(ranks))


def _for_each(rule: Callable[..., Any]) -> Callable[..., Any]:
    def apply(tensors: Sequence[Tensor], *args: Any) -> Any:
        results = [rule(x, *args) for x in tensors]
        return NotImplemented if any(each is NotImplemented for each in results) else results

    return apply


decomposition(c10d.all_reduce_coalesced.default)(_for_each(all_reduce))
decomposition(c10d.reduce_scatter_tensor_coalesced.default)(_for_each(reduce_scatter))
decomposition(c10d.all_gather_into_tensor_coalesced.default)(_for_each(all_gather))
if hasattr(c10d, "wait_tensors"):  # PyTorch 2.13 waits for each tensor by itself.
    decomposition(c10d.wait_tensors.default)(_for_each(c10d.wait_tensor.default))
