"""Turns a sum over a short outer axis into additions of its slices, as in weighting each token's experts.

    (rows * weights).sum(1)   ->   rows[:, 0] * weights[:, 0] + rows[:, 1] * weights[:, 1] + ...

A reduction wants its axis along a partition, and would transpose all its input to get it there.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.sizes import hint_of, size_of

from .rewriting import may_rewrite, replace_with_call

aten = torch.ops.aten

_LONGEST_AXIS = 16
_SHORTEST_RUN = 128
# Up to this many sums, a DMA for each slice costs more than the transposes.
_FEW_SUMS = 2048


def unroll_sums(module: GraphModule, context: Context) -> None:
    for node in module.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        x, dims, keepdim, _ = graph.arguments(node).values()
        if not _is_short_and_outer(node) or not may_rewrite(node, context):
            continue
        # Fusion joins no op with the slices of its result, so a product is sliced too.
        is_product = x.target is aten.mul.Tensor and len(x.users) == 1 and may_rewrite(x, context)
        factors = (
            x.args if is_product and all(graph.is_tensor(f) and graph.value(f).dim() for f in x.args) else [x]
        )
        replace_with_call(module, context, node, _sum_of_slices, dims[0], keepdim, *factors)
    module.graph.eliminate_dead_code()


def _is_short_and_outer(node: Node) -> bool:
    source, dims, *_ = graph.arguments(node).values()
    x, result = graph.value(source), graph.value(node)
    if not (dims and len(dims) == 1 and x.dim() > 1 and x.is_floating_point() and x.dtype is result.dtype):
        return False
    length, dim = size_of(x.shape[dims[0]]), dims[0] % x.dim()
    # Either way is right, so the length of a run needs no guard.
    has_runs = (
        dim < x.dim() - 1 and size_of(x.stride(-1)) == 1 and (hint_of(x.shape[-1]) or 0) >= _SHORTEST_RUN
    )
    is_large = (hint_of(result.numel()) or 0) > _FEW_SUMS
    return (
        is_large
        and isinstance(length, int)
        and 1 < length <= _LONGEST_AXIS
        and has_runs
        and result.is_contiguous()
    )


def _sum_of_slices(dim: int, keepdim: bool, *factors: Tensor) -> Tensor:
    slices = zip(*(x.unbind(dim) for x in torch.broadcast_tensors(*factors)), strict=True)
    first, *others = (each[0] * each[1] if len(each) == 2 else each[0] for each in slices)
    total = sum(others, first.float()).to(first.dtype).contiguous()
    return total.unsqueeze(dim) if keepdim else total
