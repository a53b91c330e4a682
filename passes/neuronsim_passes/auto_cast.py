"""Decides which float32 work is narrowed, as AWS's --auto-cast does. The graph's own dtypes stay.

"matmult" narrows what the Tensor engine multiplies. A tensor that only it reads is then stored narrow too,
which gives the same values for half the traffic. "all" stores narrow every float32 tensor that one op
hands to another. What a decomposed op keeps to itself, such as a partial sum or a pixel's place, stays wide.
So does a tensor that holds a constant too large for the type, as an attention mask does, and whatever a
module in `keep_float32` reads or writes.
"""

import math
from collections.abc import Hashable

import torch
from torch.fx import GraphModule, Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import AUTO_CAST_TYPES, Context, Place
from torch_neuronsim.compiler.lowering import Kind

aten = torch.ops.aten

_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default, aten._log_softmax.default)


def auto_cast(module: GraphModule, context: Context) -> None:
    if context.options.auto_cast == "none":
        return
    narrow = AUTO_CAST_TYPES[context.options.auto_cast_type]
    on_device = {node: where for node, where in context.placements.items() if context.is_on_device(node)}
    for node in filter(context.auto_casts, on_device):
        if any(graph.value(operand).dtype is torch.float32 for operand in _multiplied(node, context)):
            context.multiplied_as[node] = narrow
    too_large = _holding_more_than(narrow.largest, module, context)
    for node, where in on_device.items():
        for result in graph.results(node) if _casts_freely(node, context) else ():
            if result is None or graph.value(result).dtype is not torch.float32:
                continue
            readers = list(graph.readers(result))
            # A tensor that passes between regions is the host's to hold, so it keeps its dtype.
            if not all(
                r in on_device and (where.place is Place.LOAD or on_device[r] == where) for r in readers
            ):
                continue
            narrows_any = (
                context.options.auto_cast == "all"
                and result not in too_large
                and all(map(context.auto_casts, (node, *readers)))
            )
            if all(
                _only_multiplies(reader, result, context)
                or (narrows_any and _takes_narrow(reader, node, context))
                for reader in readers
            ):
                context.stored_as[result] = narrow


def _multiplied(node: Node, context: Context) -> list[Node]:
    operands = (node.args[position] for position in context.lowering(node).multiplied)
    return [operand for operand in operands if isinstance(operand, Node)]


def _casts_freely(node: Node, context: Context) -> bool:
    lowering = context.lowering(node)
    return lowering.kind is not Kind.KERNEL or lowering.any_storage


def source_op(node: Node) -> Hashable:
    """Equal for the nodes that one op of the model was decomposed into."""
    calls = tuple(name for name, _ in node.meta.get("source_fn_stack") or ())
    # Each node has a copy of the overload, and copies are equal only in name.
    op = str(node.meta.get("original_aten", ""))
    return (calls, op, node.meta.get("seq_nr"), node.meta.get("stack_trace")) if calls or op else node


def _holding_more_than(largest: float, module: GraphModule, context: Context) -> set[Node]:
    """The nodes that a finite constant past `largest` reaches, short of a softmax or a product.

    Rounded to -Inf, a mask's lowest float would make NaN of each row that is all padding.
    """
    found: set[Node] = set()
    for node in module.graph.nodes:
        multiplied = _multiplied(node, context) if node in context.multiplied_as else []
        if node.target not in _SOFTMAXES and (
            any(isinstance(each, float) and largest < abs(each) < math.inf for each in _constants(node))
            or any(each in found and each not in multiplied for each in node.all_input_nodes)
        ):
            found.add(node)
    return found


def _constants(node: Node) -> list[object]:
    if node.op != "get_attr":
        return [*node.args, *node.kwargs.values()]
    val = graph.attribute(node)
    return [val.tolist()] if type(val) is torch.Tensor and val.is_cpu and val.dim() == 0 else []


def _takes_narrow(reader: Node, producer: Node, context: Context) -> bool:
    return _casts_freely(reader, context) and source_op(reader) != source_op(producer)


def _only_multiplies(reader: Node, result: Node, context: Context) -> bool:
    uses = [
        arg
        for arg in graph.arguments(reader).values()
        if isinstance(arg, Node) and graph.base_of(arg) is result
    ]
    multiplied = [arg for arg in _multiplied(reader, context) if graph.base_of(arg) is result]
    return reader in context.multiplied_as and len(uses) == len(multiplied)
