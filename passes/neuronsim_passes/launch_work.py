"""Finds the arithmetic on sizes and Python scalars, which prepares a launch's arguments and is no host op."""

import torch
from torch.fx import GraphModule, Node

from torch_neuronsim._torch import HigherOrderOperator
from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.primitives import CONTROL_FLOW, draw_seed

from .support import COMPLEX_VIEWS, unsupported_tensor

prims = torch.ops.prims


def find_launch_work(module: GraphModule, context: Context) -> set[Node]:
    """Python floats arrive as float64 tensors. One that an op on real tensors takes is narrowed first."""
    constants = module.graph.find_nodes(op="get_attr")
    # NumPy's numbers, as in `x / np.sqrt(d)`, are constants of the graph.
    floats = context.float_inputs | {x for x in constants if graph.is_lone_double(x) or _feeds_doubles(x)}
    work, mutated = set(), graph.mutated_inputs(module.graph)
    for node in list(module.graph.nodes):
        has_subgraphs = isinstance(node.target, HigherOrderOperator) or node.target in CONTROL_FLOW
        if node.op != "call_function" or graph.is_item(node) or has_subgraphs:
            continue
        tensors = [source for source in node.all_input_nodes if graph.tensors_of(source)]
        results = graph.tensors_of(node)
        has_axes = any(x.dim() for x in results)
        from_scalars = not has_axes and floats.issuperset(map(graph.base_of, tensors))
        is_double = _is_double(node) or (from_scalars and _feeds_doubles(node))
        is_free = graph.is_size_query(node) or node.target is draw_seed or _only_reinterprets(node, mutated)
        if is_free or (from_scalars and not results):
            work.add(node)
        elif from_scalars and (tensors or (is_double and not node.is_impure())):
            work.add(node)
            floats.update([node] if is_double else [])
        elif not is_double:
            work.update(_narrowed(node, source) for source in _scalar_operands(node, tensors, floats))
    return work


def _only_reinterprets(node: Node, mutated: set[Node]) -> bool:
    """A view between complex numbers and their pairs. The order of its readers and of a write is not followed."""
    return node.target in COMPLEX_VIEWS and graph.base_of(graph.first_input(node)) not in mutated


def _scalar_operands(node: Node, tensors: list[Node], floats: set[Node]) -> list[Node]:
    """The float64 operands that eager narrows too: Python floats, and NumPy's or any other lone number."""
    has_floats = any(x.dim() and x.is_floating_point() for each in tensors for x in graph.tensors_of(each))
    is_float_op = has_floats and torch.Tag.pointwise in getattr(node.target, "tags", ())
    scalars = [x for x in tensors if graph.base_of(x) in floats or (is_float_op and graph.is_lone_double(x))]
    others = (x for each in (node, *tensors) if each not in scalars for x in graph.tensors_of(each))
    return [] if any(map(unsupported_tensor, others)) else scalars


def _is_double(node: Node) -> bool:
    return node.op != "output" and any(x.dtype is torch.float64 for x in graph.tensors_of(node))


def _feeds_doubles(node: Node) -> bool:
    """Sizes on their way to float arithmetic are wrapped as float32 first, and may be combined as such."""
    is_lone = graph.is_tensor(node) and graph.value(node).dim() == 0 and bool(node.users)
    return is_lone and all(_is_double(user) or _feeds_doubles(user) for user in node.users)


def _narrowed(node: Node, source: Node) -> Node:
    with node.graph.inserting_before(node):
        narrow = node.graph.call_function(prims.convert_element_type.default, (source, torch.float32))
    narrow.meta["val"] = graph.value(source).float()
    node.replace_input_with(source, narrow)
    return narrow
