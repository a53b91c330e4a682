"""Merges the projections that read one tensor, such as Q, K and V, or gate and up, into one matmul.

    q = x @ wq;  k = x @ wk   ->   load: w = cat(wq, wk);   run: y = x @ w;  q = y[:, :n];  k = y[:, n:]

The input is then loaded and transposed once. The joined weight is made by the load program.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from torch_neuronsim import Context, GraphPass, find_weights, hookimpl

aten = torch.ops.aten

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


class _Projection(NamedTuple):
    node: Node
    x: Node
    weight: Node
    bias: Node | None

    @property
    def width(self) -> int:
        return self.weight.meta["val"].shape[1]


@hookimpl
def neuronsim_graph_passes() -> list[GraphPass]:
    return [GraphPass("merge_projections", merge_projections)]


def merge_projections(module: GraphModule, context: Context) -> None:
    weights = find_weights(module, context)
    siblings: dict[Hashable, list[_Projection]] = defaultdict(list)
    for node in module.graph.nodes:
        if each := _as_projection(node, weights):
            # Each linear layer flattens the input for itself.
            source = each.x.all_input_nodes[0] if each.x.target in _RESHAPES else each.x
            siblings[source, each.weight.meta["val"].shape[0]].append(each)
    for group in siblings.values():
        if len(group) > 1:
            _merge(group)


def _as_projection(node: Node, weights: set[Node]) -> _Projection | None:
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs or node in weights:
        return None
    *_, bias, x, weight = None, *node.args
    assert isinstance(x, Node) and isinstance(weight, Node) and isinstance(bias, Node | None)
    if weight not in weights or weight.meta["val"].dtype not in _FLOATS:
        return None
    found = _Projection(node, x, weight, bias)
    return found if bias is None or (bias in weights and bias.meta["val"].shape == (found.width,)) else None


def _merge(group: list[_Projection]) -> None:
    first, graph = group[0], group[0].node.graph
    weights, biases = [each.weight for each in group], [each.bias for each in group]
    for node in filter(None, (*weights, *biases)):
        _move_before(first.node, node)
    with graph.inserting_before(first.node):
        merged = graph.call_function(_project, (first.x, weights, biases))
    start = 0
    for each in group:
        each.node.target = aten.slice.Tensor
        each.node.args = (merged, 1, start, start + each.width)
        start += each.width


def _project(x: torch.Tensor, weights: list[torch.Tensor], biases: list[torch.Tensor | None]) -> torch.Tensor:
    joined = torch.cat(weights, 1)
    if all(bias is None for bias in biases):
        return x @ joined
    filled = [w.new_zeros(w.shape[1]) if b is None else b for w, b in zip(weights, biases, strict=True)]
    return torch.addmm(torch.cat(filled), x, joined)


def _move_before(reader: Node, weight: Node) -> None:
    if weight > reader:
        for source in weight.all_input_nodes:
            _move_before(reader, source)
        reader.prepend(weight)
