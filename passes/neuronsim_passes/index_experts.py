"""Has a product read each row's expert where it lies, with no gather of weights and, for one token, no sort.

    bmm(x, w[ids])                                              ->   indexed_bmm(x, w, ids)
    unsort(f(grouped_rows(x[order // k], w, blocks of ids)))    ->   f(indexed_bmm(x, w, ids))

One token's experts all differ, so sorting them brings no rows together.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.grouped import grouped_rows, indexed_bmm, row_blocks
from torch_neuronsim.compiler.primitives import check_index
from torch_neuronsim.compiler.sizes import hint_of, size_of

from .rewriting import may_rewrite, replace_with_call
from .routing import SortedChoices, sorted_choices

aten = torch.ops.aten

# Smaller matrices are gathered faster, many with one DMA.
_FEWEST_ELEMENTS = 1 << 14
_ALONG_AN_AXIS = (aten.slice.Tensor, aten.split_with_sizes.default, aten.split.Tensor)


def index_experts(module: GraphModule, context: Context) -> None:
    replace = functools.partial(replace_with_call, module, context)
    for product in module.graph.find_nodes(op="call_function", target=aten.bmm.default):
        for side in (1, 0):
            if (gather := _gather_of(product.args[side])) and may_rewrite(product, context):
                weights, ids = graph.tensor_arguments(gather)
                flips = graph.layout(gather) != graph.layout(product.args[side])
                replace(product, _gathered_product, product.args[1 - side], weights, ids, flips, side == 0)
                break
    for choices in sorted_choices(module, context):
        count = size_of(graph.value(choices.keys).shape[0])
        is_one_token = isinstance(count, int) and count == graph.arguments(choices.topk)["k"]
        if not (is_one_token and (rows := _sorted_rows(choices, context))):
            continue
        for node in rows:
            if node.target is grouped_rows:
                token = _only_row(node.args[0], choices.order)
                replace(node, _chosen_product, token or node.args[0], node.args[1], choices.keys)
            elif choices.is_undone_by(node):
                replace(node, torch.clone, node.args[3])
        for result, rule in ((choices.values, torch.clone), (choices.order, _positions)):
            if result:
                replace(result, rule, choices.keys)
    module.graph.eliminate_dead_code()


def _gather_of(operand: Any) -> Node | None:
    """The node `weights[ids]`, if the operand is all of it or its transpose, and nothing else reads it."""
    gather = graph.base_of(operand)
    if gather.target is not aten.index.Tensor or len(list(graph.readers(gather))) != 1:
        return None
    indices, matrices = graph.arguments(gather)["indices"], graph.value(gather)
    if len(indices) != 1 or graph.value(indices[0]).dtype not in (torch.int32, torch.int64):
        return None
    if (graph.value(indices[0]).dim(), matrices.dim()) != (1, 3) or not matrices.is_floating_point():
        return None
    (count, *shape), (apart, *strides), _ = whole = graph.layout(gather)
    transposed = whole._replace(shape=(count, *shape[::-1]), strides=(apart, *strides[::-1]))
    is_large = (hint_of(matrices.shape[1] * matrices.shape[2]) or 0) >= _FEWEST_ELEMENTS
    return gather if is_large and graph.layout(operand) in (whole, transposed) else None


def _sorted_rows(choices: SortedChoices, context: Context) -> list[Node] | None:
    """The ops on rows in sorted order, if each treats all rows alike and no result leaves them still sorted."""
    rows, found = {choices.values, choices.order} - {None}, []
    for node in choices.keys.graph.nodes:
        if rows.isdisjoint(node.all_input_nodes) or node.target is aten.histc.default:
            continue
        if node.op != "call_function" or not may_rewrite(node, context):
            return None
        if not (choices.is_undone_by(node) and node.args[3] in rows and node.args[0] not in rows):
            if not _keeps_rows_apart(node, rows, choices):
                return None
            rows.add(node)
        found.append(node)
    return found


def _keeps_rows_apart(node: Node, rows: set[Any], choices: SortedChoices) -> bool:
    first, *others = node.all_input_nodes
    if graph.is_item(node) or node.target is aten._assert_tensor_metadata.default:
        return True
    if node.target is grouped_rows:
        is_grouped = others[-1].target is row_blocks and choices.is_counted_by(graph.first_input(others[-1]))
        return is_grouped and rows.isdisjoint(others)
    if node.target is aten.index.Tensor:
        return (
            first not in rows and node.args[1] == others[:1] and graph.value(others[0]).dtype is torch.int64
        )
    if node.target in _ALONG_AN_AXIS:
        return graph.arguments(node)["dim"] % graph.value(first).dim() != 0
    if node.target in (*graph.RESHAPES, aten.unsqueeze.default):
        return graph.layout(node).shape[:1] == graph.layout(first).shape[:1]
    if node.target is not aten._to_copy.default and torch.Tag.pointwise not in getattr(
        node.target, "tags", ()
    ):
        return False

    def is_aligned(x: Node) -> bool:
        has_rows = graph.value(x).dim() == graph.value(node).dim()
        return has_rows if x in rows else not has_rows or size_of(graph.value(x).shape[0]) == 1

    return graph.is_tensor(node) and all(map(is_aligned, graph.tensor_arguments(node)))


def _only_row(operand: Any, order: Node | None) -> Node | None:
    """`x` of `x[order // k]`, where it has one row and the order is below k."""
    if operand.target is not aten.index.Tensor or size_of(graph.value(operand.args[0]).shape[0]) != 1:
        return None
    quotient, count = operand.args[1][0], size_of(graph.value(operand).shape[0])
    is_floor = quotient.target is aten.div.Tensor_mode and quotient.kwargs["rounding_mode"] is not None
    return (
        operand.args[0]
        if is_floor and quotient.args[1] == count and graph.is_item(quotient.args[0])
        else None
    )


def _gathered_product(x: Tensor, weights: Tensor, ids: Tensor, is_transposed: bool, is_left: bool) -> Tensor:
    ids, weights = check_index(ids, weights.shape[0], True), weights.mT if is_transposed else weights
    return indexed_bmm(x.mT, weights.mT, ids).mT.contiguous() if is_left else indexed_bmm(x, weights, ids)


def _chosen_product(rows: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    return indexed_bmm(rows.expand(ids.shape[0], -1)[:, None], weights, ids)[:, 0]


def _positions(keys: Tensor) -> Tensor:
    return torch.arange(keys.shape[0], device=keys.device)
