"""Removes work: identities, repeated subexpressions, chains of views and dead code.

    a = x.clone();  b = a * 1;  c = b.exp();  d = x.exp();  c + d   ->   c = x.exp();  c + c

A result that leaves the graph keeps memory of its own, as it has in eager.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_neuronsim._torch import OpOverload
from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.collectives import drop_idle_waits
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.sizes import size_of

from .support import COMPLEX_VIEWS

aten, prims = torch.ops.aten, torch.ops.prims

_COPIES = (
    aten.clone.default,
    aten._to_copy.default,
    aten.lift_fresh_copy.default,
    prims.convert_element_type.default,
)
_NEUTRAL_SECOND_OPERAND: dict[Any, int] = {
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.pow.Tensor_Scalar), 1),
    **dict.fromkeys((aten.sub.Tensor, aten.add.Tensor), 0),
}


def simplify(module: GraphModule, context: Context) -> None:
    drop_idle_waits(module)
    returned = {_owner(node) for node in module.graph.output_node().all_input_nodes}
    mutated = graph.mutated_inputs(module.graph)
    seen: dict[Hashable, Node] = {}
    for node in list(module.graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            module.graph.erase_node(node)
        elif node.target is aten.copy_.default:
            node.replace_all_uses_with(graph.first_input(node))
            node.update_arg(1, _copied_value(node, mutated))
        elif node.op == "call_function" and not node.is_impure():
            if node.target in graph.RESHAPES and graph.first_input(node).target in graph.RESHAPES:
                node.update_arg(0, graph.first_input(graph.first_input(node)))
            if node in returned and graph.tensors_of(node):
                continue
            same = _unchanged_input(node)
            if same is None or (graph.base_of(same) in mutated and not graph.is_view(node)):
                same = seen.setdefault(_key(node), node) if _is_repeatable(node) else node
            if same is not node:
                node.replace_all_uses_with(same)
    module.graph.eliminate_dead_code()


def _owner(node: Node) -> Node:
    node = graph.producer(node)
    return _owner(graph.first_input(node)) if node.target in COMPLEX_VIEWS else node


def _copied_value(write: Node, mutated: set[Node]) -> Any:
    """A traced `x.copy_(y)` is `copy_(x, copy(x, y))`. With y itself there, its kernel can write to x."""
    value = write.args[1]
    if not isinstance(value, Node) or value.target is not aten.copy.default:
        return value
    source = value.args[1]
    if not isinstance(source, Node) or not graph.is_tensor(source) or graph.base_of(source) in mutated:
        return value
    has_same_dtype = graph.value(source).dtype is graph.value(value).dtype
    return source if has_same_dtype and graph.layout(source) == graph.layout(value) else value


def _unchanged_input(node: Node) -> Node | None:
    """The input that the node equals, in values and in layout."""
    if not (graph.is_tensor(node) and node.args and graph.is_tensor(source := node.args[0])):
        return None
    assert isinstance(source, Node)
    before, after = graph.value(source), graph.value(node)
    if (before.dtype, before.device, before.layout) != (after.dtype, after.device, after.layout):
        return None
    if after.layout != torch.strided or before.is_conj() or before.is_neg():
        return None
    if graph.is_view(node):
        return source if graph.layout(node) == graph.layout(source) else None
    neutral = _NEUTRAL_SECOND_OPERAND.get(node.target)
    # Adding zero to a float is no identity: it turns -0.0 into 0.0.
    exact = node.target is not aten.add.Tensor or not after.is_floating_point()
    is_copy = node.target in _COPIES or (neutral is not None and exact and _constant(node.args[1]) == neutral)
    is_same = is_copy and graph.layout_of(before) == graph.layout_of(after)
    return source if is_same and not _is_read_by_address(node) else None


def _is_read_by_address(node: Node) -> bool:
    """Such a reader can tell a copy from its source, which may start anywhere in a larger storage."""
    return any(
        user.target in graph.BY_ADDRESS or (graph.is_view(user) and _is_read_by_address(user))
        for user in node.users
    )


def _constant(operand: Any) -> Any:
    if isinstance(operand, Node) and graph.is_fill(graph.base_of(operand)):
        return graph.base_of(operand).args[-1]
    return operand


def _is_repeatable(node: Node) -> bool:
    """Whether a second node with the same op and arguments holds the same values."""
    return graph.is_item(node) or (isinstance(node.target, OpOverload) and "empty" not in node.target.name())


def _key(node: Node) -> Hashable:
    def frozen(item: Any) -> Hashable:
        if isinstance(item, list | tuple):
            return tuple(map(frozen, item))
        if isinstance(item, Node):
            return size_of(graph.value(item)) if graph.is_scalar(item) else item
        # 1, 1.0 and True are equal in Python, and so are 0.0 and -0.0.
        return repr(item)

    return (
        node.target,
        frozen(node.args),
        tuple((name, frozen(item)) for name, item in sorted(node.kwargs.items())),
    )
