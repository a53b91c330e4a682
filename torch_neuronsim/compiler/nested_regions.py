"""Inlines the calls of a `nested_compile_region`, so that passes see through them and ops fuse across them."""

import itertools
from typing import Any, cast

from torch.fx import GraphModule, Node

from . import graph


def inline_call(module: GraphModule, call: Node) -> None:
    """`call` is an `invoke_subgraph` in a graph that AOTAutograd is yet to trace."""
    holder, _, *operands = cast(tuple[Any, ...], call.args)
    callee = graph.attribute(holder)
    copies = dict(zip(callee.graph.find_nodes(op="placeholder"), operands, strict=True))
    with module.graph.inserting_before(call):
        results: Any = module.graph.graph_copy(callee.graph, copies)
    for original, copy in copies.items():
        if original.op in ("get_attr", "call_module"):
            names = (f"{holder.target}_{n}" for n in itertools.count())
            copy.target = next(name for name in names if not hasattr(module, name))
            setattr(module, copy.target, graph.attribute(original))
        if original.op != "placeholder":
            _move_to_caller(copy, call)
    for item in list(call.users):
        item.replace_all_uses_with(results[item.args[1]])
        module.graph.erase_node(item)
    module.graph.erase_node(call)
    if not holder.users:
        module.graph.erase_node(holder)


def _move_to_caller(node: Node, call: Node) -> None:
    """The callee was traced once, and its nodes name the modules of that first call."""
    callers, stack = call.meta.get("nn_module_stack") or {}, node.meta.get("nn_module_stack") or {}
    if callers and len(stack) >= len(callers):
        (first, _), (this, _) = list(stack.values())[len(callers) - 1], list(callers.values())[-1]
        inner = list(stack.items())[len(callers) :]
        node.meta["nn_module_stack"] = callers | {
            key: (path.replace(first, this, 1), kind) for key, (path, kind) in inner
        }
