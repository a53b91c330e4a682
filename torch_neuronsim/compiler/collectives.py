"""Collectives as graph ops. Each names all the groups of its world, so one graph serves every rank.

`ranks` lists the groups one after another, `size` ranks each. It may be abbreviated, so that a graph does not grow
with its world. Gathers and scatters work on the first axis.
The CPU forms, for a graph that runs on the host, go through the same fabric as the instructions do.
"""

from collections.abc import Sequence

import torch

from .._torch.distributed import c10d
from ..machine import fabric
from . import graph
from .primitives import define


def _exchange(kind: str, x: torch.Tensor, op: str, ranks: Sequence[int], size: int) -> torch.Tensor:
    return fabric.current().exchange(kind, op, x.contiguous(), fabric.groups_of(ranks, size))


def _group_rank(ranks: Sequence[int], size: int) -> torch.Tensor:
    group = fabric.own_group(fabric.groups_of(ranks, size))
    return torch.tensor(group.index(fabric.current().rank), dtype=torch.int32)


all_reduce = define(
    "all_reduce(Tensor x, str op, int[] ranks, int size) -> Tensor",
    lambda x, op, ranks, size: _exchange("all_reduce", x, op, ranks, size).to(x.dtype, copy=True),
    lambda x, op, ranks, size: x.new_empty(x.shape),
)
all_gather = define(
    "all_gather(Tensor x, int[] ranks, int size) -> Tensor",
    lambda x, ranks, size: _exchange("all_gather", x, "add", ranks, size).clone(),
    lambda x, ranks, size: x.new_empty((x.shape[0] * size, *x.shape[1:])),
)
reduce_scatter = define(
    "reduce_scatter(Tensor x, str op, int[] ranks, int size) -> Tensor",
    lambda x, op, ranks, size: _exchange("reduce_scatter", x, op, ranks, size).to(x.dtype, copy=True),
    lambda x, op, ranks, size: x.new_empty((x.shape[0] // size, *x.shape[1:])),
)
all_to_all = define(
    "all_to_all(Tensor x, int[] ranks, int size) -> Tensor",
    lambda x, ranks, size: _exchange("all_to_all", x, "add", ranks, size).clone(),
    lambda x, ranks, size: x.new_empty(x.shape),
)

# The calling rank's place in its group, as an int32 tensor with no axes.
group_rank = define(
    "group_rank(int[] ranks, int size) -> Tensor",
    _group_rank,
    lambda ranks, size: torch.empty((), dtype=torch.int32),
)

# Every rank must run these, in one order: none may be dropped, merged, reordered or moved to load time.
EXCHANGES = (all_reduce, all_gather, reduce_scatter, all_to_all)
for _op in EXCHANGES:
    torch.fx.has_side_effect(_op)


def drop_idle_waits(module: torch.fx.GraphModule) -> None:
    """Ours end with their instruction. A collective on the host, or from before the graph, may still be running."""
    for wait in module.graph.find_nodes(op="call_function", target=c10d.wait_tensor.default):
        source = graph.producer(graph.first_input(wait))
        if source.op != "placeholder" and getattr(source.target, "namespace", None) != c10d.name:
            wait.replace_all_uses_with(graph.first_input(wait))
            module.graph.erase_node(wait)
