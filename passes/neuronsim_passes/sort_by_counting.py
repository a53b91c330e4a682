"""Sorts tokens by expert without a sorting network: there are few experts, so each token's place can be counted.

ids, order = sort(topk(scores).indices.view(-1))       ->   place = how many ids come before each
ends = histc(ids.float(), E, 0, E - 1).cumsum(0)       ->   ends = how many ids are at most each expert
empty.index_copy(0, order, rows)                       ->   rows[place]
"""

import functools

import torch
from torch import Tensor
from torch.fx import GraphModule

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context

from .rewriting import may_rewrite, replace_with_call
from .routing import sorted_choices

aten = torch.ops.aten

# Up to this many keys, each is compared with every other.
_FEW_KEYS = 512


def sort_by_counting(module: GraphModule, context: Context) -> None:
    replace = functools.partial(replace_with_call, module, context)
    for choices in sorted_choices(module, context):
        keys, values, order, _, experts = choices
        for node in module.graph.find_nodes(op="call_function", target=aten.cumsum.default):
            if choices.is_counted_by(node) and may_rewrite(graph.first_input(node), context):
                replace(node, _ends, keys, experts, graph.value(node).dtype)
        for node in filter(choices.is_undone_by, list(order.users) if order else ()):
            replace(node, _unsorted, node.args[3], keys, experts)
        for result, rule in ((values, _sorted), (order, _order)):
            if result:
                replace(result, rule, keys, experts)
    module.graph.eliminate_dead_code()


def _numbers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.float32, device=like.device)


def _ends(keys: Tensor, experts: int, dtype: torch.dtype) -> Tensor:
    keys = keys.float()
    return (keys <= _numbers(experts, keys)[:, None]).sum(1, dtype=torch.float32).to(dtype)


def _places(keys: Tensor, experts: int) -> Tensor:
    """Where a stable sort puts each key."""
    count, ids = keys.shape[0], keys.float()
    if isinstance(count, int) and count <= _FEW_KEYS:
        ranks = _numbers(count, keys)
        return (ids * count + ranks < (ids * count + ranks)[:, None]).sum(1, dtype=torch.float32).long()
    expert = _numbers(experts, keys)[:, None]
    before = (ids < expert).sum(1, keepdim=True, dtype=torch.float32)
    running = (ids == expert).cumsum(1, dtype=torch.float32) + (before - 1)
    return running.gather(0, keys[None])[0].long()


def _order(keys: Tensor, experts: int) -> Tensor:
    positions = torch.arange(keys.shape[0], device=keys.device)
    return positions.scatter(0, _places(keys, experts), positions)


def _sorted(keys: Tensor, experts: int) -> Tensor:
    return keys.scatter(0, _places(keys, experts), keys)


def _unsorted(rows: Tensor, keys: Tensor, experts: int) -> Tensor:
    return rows.index_select(0, _places(keys, experts))
