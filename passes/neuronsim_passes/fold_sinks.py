"""Turns attention with sinks, which models spell out in matmuls, into the kernel that keeps its scores on chip.

    softmax(cat([q @ k.mT * scale + mask, sinks], -1))[..., :-1] @ v
        ->   out, logsumexp = attention(q, k, v, mask);  out * sigmoid(logsumexp - sinks)

A training graph stays as it is, since its backward pass was traced from the probabilities.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.sizes import hint_of

from .rewriting import may_rewrite, replace_with_call

aten = torch.ops.aten

# Fewer keys gain nothing, and so keep eager's rounding.
_FEWEST_KEYS = 128
_WIDEST_HEAD = 512


def fold_sinks(module: GraphModule, context: Context) -> None:
    if context.phase != "inference":
        return
    for product in module.graph.find_nodes(op="call_function", target=aten.bmm.default):
        if (found := _operands(product)) and may_rewrite(product, context):
            replace_with_call(module, context, product, _attend, *found)
    module.graph.eliminate_dead_code()


def _made_by(op: Any, node: Any, *, reshaped: bool = False) -> Node | None:
    """The call of `op` that has the node's elements in the node's order, if nothing else reads them."""
    while isinstance(node, Node) and len(node.users) == 1:
        if node.target is op:
            return node
        if node.target in (aten.clone.default, aten.expand.default):
            if graph.layout(node).shape != graph.layout(graph.first_input(node)).shape:
                return None
        elif not (reshaped and node.target in graph.RESHAPES):
            return None
        node = graph.first_input(node)
    return None


def _operands(product: Node) -> tuple[Any, ...] | None:
    kept = _made_by(aten.slice.Tensor, product.args[0], reshaped=True)
    softmax = kept and _made_by(aten._softmax.default, kept.args[0])
    if not (kept and softmax) or kept.args[1:] != (3, 0, -1) or softmax.args[1] not in (-1, 3):
        return None
    joined = _without_shift(graph.first_input(softmax))
    if joined.target is not aten.cat.default or graph.value(joined).dim() != 4:
        return None
    (scores, *sinks), dim = graph.arguments(joined).values()
    if dim not in (-1, 3) or len(sinks) != 1 or graph.layout(sinks[0]).shape[3:] != (1,):
        return None
    mask, scale = None, 1.0
    if scores.target is aten.add.Tensor and not scores.kwargs and graph.is_tensor(scores.args[1]):
        scores, mask = scores.args
    if scores.target is aten.mul.Tensor and isinstance(scores.args[1], float):
        scores, scale = scores.args
    if not (first := _made_by(aten.bmm.default, scores, reshaped=True)):
        return None
    (query, key), value = (
        map(graph.value, graph.tensor_arguments(first)),
        graph.value(product.all_input_nodes[-1]),
    )
    shapes = [graph.layout(x).shape for x in (scores, kept, first, graph.first_input(product))]
    is_fit = (
        (shapes[0], shapes[0][2:], shapes[2]) == (shapes[1], shapes[2][1:], shapes[3])
        and graph.layout_of(key.mT).shape == graph.layout_of(value).shape
        and all(graph.value(x).dtype is query.dtype for x in (mask, kept) if x)
        and (hint_of(key.shape[2]) or 0) >= _FEWEST_KEYS
        and (hint_of(key.shape[1]) or 0) <= _WIDEST_HEAD
    )
    return (*first.args, product.args[1], sinks[0], scale, _visibility(mask)) if is_fit else None


def _without_shift(logits: Node) -> Node:
    """`x` of `x - x.max(-1, keepdim=True).values`, which has the same softmax."""
    if logits.target is aten.sub.Tensor and not logits.kwargs and graph.is_tensor(logits.args[1]):
        x, peak = graph.tensor_arguments(logits)
        if graph.is_item(peak) and graph.first_input(peak).target is aten.max.dim:
            return x if graph.first_input(peak).args in ((x, -1, True), (x, 3, True)) else logits
    return logits


def _visibility(mask: Node | None) -> Node | None:
    """The mask, or the condition of `where(visible, 0, lowest)`. Beside a sink the lowest float hides as -Inf does."""
    if mask and mask.target is aten.where.self:
        visible, *choices = graph.tensor_arguments(mask)
        if [x.args[-1] for x in choices if graph.is_fill(x)] == [0, torch.finfo(graph.value(mask).dtype).min]:
            return visible
    return mask


def _attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scale: float, mask: Tensor | None
) -> Tensor:
    heads = [x.unflatten(0, sinks.shape[:2]) for x in (query, key.mT, value)]
    heads = [x if x.stride(-1) == 1 else x.contiguous() for x in heads]
    if mask is not None:
        if mask.dtype is torch.bool:
            mask = torch.where(mask, query.new_zeros(()), query.new_full((), -torch.inf))
        mask = mask[(None,) * (4 - mask.dim())].expand(-1, -1, query.shape[1], key.shape[2])
    out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(*heads, attn_mask=mask, scale=scale)
    return (out * (logsumexp[..., None] - sinks).sigmoid()).to(out.dtype).contiguous().flatten(0, 1)
