"""Lets a pass write the nodes that it adds as a function of tensors."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.retrace import arguments_from, splice, trace


def inline(before: Node, context: Context, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Put the function's ATen ops ahead of a node, whose line they share, and return the node of its result."""
    with before.graph.inserting_before(before):
        call = before.graph.create_node("call_function", function, args, kwargs, name="inlined")
    call.meta = {name: item for name, item in before.meta.items() if name != "val"}

    def apply(*values: Any) -> Any:
        given, named = arguments_from(call, values)
        return function(*given, **named)

    values = list(map(graph.value, call.all_input_nodes))
    traced = trace(apply, values, context.fake_mode, context.toolchain.tracing_decompositions)
    module = before.graph.owning_module
    assert module is not None
    result, _ = splice(module, call, traced, context.fake_mode)
    before.graph.erase_node(call)
    return result
