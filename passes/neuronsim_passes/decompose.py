"""Expands the nodes that the lowering table does not take, if they have a decomposition.

Most ops are decomposed while AOTAutograd traces. This pass serves those that a lowering refuses, such as
an integer matmul, and those that an earlier pass added. It also splits long reductions in two.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from torch_neuronsim._torch import NEEDS_VALUES, OpOverload, is_composite
from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.retrace import arguments_from, fake_execution, splice
from torch_neuronsim.compiler.symbols import known_symbols

from .empty_sizes import padding_rule
from .split_reductions import split_reduction
from .support import MAY_BE_EMPTY, is_forced_to_host, refusal, unsupported_operands


def decompose(module: GraphModule, context: Context) -> None:
    known = known_symbols(module.graph)
    pending = [node for node in module.graph.nodes if node.op == "call_function"]
    for node in pending:
        if not graph.results(node) or graph.is_item(node) or graph.is_view(node):
            continue
        rule = _rule(node, context)
        if rule and not is_forced_to_host(node, context) and not unsupported_operands(node, known(node)):
            # A rule may ask about a size that depends on data.
            with contextlib.suppress(*NEEDS_VALUES):
                pending += [new for new in expand(module, node, rule, context) if new.op == "call_function"]


def _rule(node: Node, context: Context) -> Callable[..., Any] | None:
    op, reason = node.target, refusal(node, context)
    if not reason:
        return split_reduction(node)
    if reason == MAY_BE_EMPTY:
        return padding_rule(node, context)
    if not isinstance(op, OpOverload):
        return None
    return context.toolchain.decompositions.get(op, op.decompose if is_composite(op) else None)


def expand(module: GraphModule, node: Node, rule: Callable[..., Any], context: Context) -> list[Node]:
    """Put the rule's ops in the node's place, and return them. A rule may decline with NotImplemented."""

    def apply(*values: Any) -> Any:
        args, kwargs = arguments_from(node, values)
        result = rule(*args, **kwargs)
        return None if result is NotImplemented else result

    with fake_execution(context.fake_mode):
        traced = make_fx(apply, context.toolchain.tracing_decompositions)(
            *map(graph.value, node.all_input_nodes)
        )
    if traced.graph.output_node().args[0] is None:
        return []
    result, added = splice(module, node, traced, context.fake_mode)
    replacements = [result] if isinstance(result, Node) else result
    for item, replacement in zip(graph.results(node), replacements, strict=True):
        if item:
            item.replace_all_uses_with(replacement)
    for stale in (*node.users, node):
        module.graph.erase_node(stale)
    return [new for new in added if new.target is not node.target or len(added) > 1]
