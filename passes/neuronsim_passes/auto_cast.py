"""Decides which float32 work is narrowed, as AWS's --auto-cast does. The graph's own dtypes stay.

"matmult" narrows what the Tensor engine multiplies. A tensor that only it reads is then stored narrow too,
which gives the same values for half the traffic. "all" stores every float32 intermediate narrow.
"""

import torch
from torch.fx import GraphModule, Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context, Place
from torch_neuronsim.compiler.lowering import Kind
from torch_neuronsim.machine import dtypes

_TYPES = {
    "bf16": dtypes.bfloat16,
    "fp16": dtypes.float16,
    "tf32": dtypes.tfloat32,
    "fp8_e4m3": dtypes.float8_e4m3,
}


def auto_cast(module: GraphModule, context: Context) -> None:
    if context.options.auto_cast == "none":
        return
    narrow = _TYPES[context.options.auto_cast_type]
    on_device = {
        node: where for node, where in context.placements.items() if where.place in (Place.DEVICE, Place.LOAD)
    }
    for node in on_device:
        if any(graph.value(operand).dtype is torch.float32 for operand in _multiplied(node, context)):
            context.multiplied_as[node] = narrow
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
            if all(_reads_narrow(reader, result, context) for reader in readers):
                context.stored_as[result] = narrow


def _multiplied(node: Node, context: Context) -> list[Node]:
    operands = (node.args[position] for position in context.lowering(node).multiplied)
    return [operand for operand in operands if isinstance(operand, Node)]


def _casts_freely(node: Node, context: Context) -> bool:
    lowering = context.lowering(node)
    return lowering.kind is not Kind.KERNEL or lowering.any_storage


def _reads_narrow(reader: Node, result: Node, context: Context) -> bool:
    if context.options.auto_cast == "all":
        return _casts_freely(reader, context)
    uses = [
        arg
        for arg in graph.arguments(reader).values()
        if isinstance(arg, Node) and graph.owner(arg) is result
    ]
    multiplied = [arg for arg in _multiplied(reader, context) if graph.owner(arg) is result]
    return reader in context.multiplied_as and len(uses) == len(multiplied)
