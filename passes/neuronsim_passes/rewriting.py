"""What the passes share that replace a node with the ops of a Python function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.retrace import retrace
from torch_neuronsim.compiler.symbols import symbol_sources

from .support import is_forced_to_host, unsupported_operands


def may_rewrite(node: Node, context: Context) -> bool:
    """An op that must run on the host stays whole, so that it is reported by its name. So does a vendor's."""
    if node.target in context.toolchain.replaced_lowerings:
        return False
    known = symbol_sources(node.graph).keys()
    return not is_forced_to_host(node, context) and not unsupported_operands(node, known)


def replace_with_call(
    module: GraphModule, context: Context, old: Node, function: Callable[..., Tensor], *args: Any
) -> None:
    """Give the node's users the ATen ops of `function(*args)` instead."""
    with module.graph.inserting_before(old):
        new = module.graph.call_function(function, args)
    new.meta = {key: item for key, item in old.meta.items() if key != "neuronsim_layout"}
    old.replace_all_uses_with(new)
    retrace(module, new, context.fake_mode, context.toolchain.tracing_decompositions)
