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
_RUN_LENGTHS = range(2048, 127, -1)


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


def _are_few(keys: Tensor) -> bool:
    return isinstance(keys.shape[0], int) and keys.shape[0] <= _FEW_KEYS


def _in_runs(keys: Tensor) -> Tensor:
    """[run, 1, key]. Equal runs share their kernel's blocks, where one long row would be unrolled."""
    count = keys.shape[0]
    lengths = (n for n in _RUN_LENGTHS if isinstance(count, int) and count % n == 0)
    return keys.unflatten(0, (-1, 1, next(lengths, count)))


def _ends(keys: Tensor, experts: int, dtype: torch.dtype) -> Tensor:
    expert = _numbers(experts, keys)[:, None]
    if _are_few(keys):
        return (keys.float() <= expert).sum(1, dtype=torch.float32).to(dtype)
    return (_in_runs(keys.float()) == expert).sum(2, dtype=torch.float32).sum(0).cumsum(0).to(dtype)


def _places(keys: Tensor, experts: int) -> Tensor:
    """Where a stable sort puts each key."""
    if _are_few(keys):
        ranks = keys.float() * keys.shape[0] + _numbers(keys.shape[0], keys)
        return (ranks < ranks[:, None]).sum(1, dtype=torch.float32).long()
    runs, expert = _in_runs(keys.float()), _numbers(experts, keys)[:, None]
    counts = (runs == expert).sum(2, dtype=torch.float32)
    totals = counts.sum(0)
    before = totals.cumsum(0) - totals + counts.cumsum(0) - counts
    # Compared anew, which costs less than storing the first comparison.
    running = (expert == runs).cumsum(2, dtype=torch.float32) + (before - 1)[..., None]
    return running.gather(1, _in_runs(keys)).flatten().long()


def _order(keys: Tensor, experts: int) -> Tensor:
    positions = torch.arange(keys.shape[0], device=keys.device)
    return positions.scatter(0, _places(keys, experts), positions)


def _sorted(keys: Tensor, experts: int) -> Tensor:
    return keys.scatter(0, _places(keys, experts), keys)


def _unsorted(rows: Tensor, keys: Tensor, experts: int) -> Tensor:
    return rows.index_select(0, _places(keys, experts))
