"""Which nodes a pass may treat as weights."""

from torch.fx import GraphModule, Node

from . import graph
from .context import Context
from .sizes import size_of, symbols_in


def stored_weights(module: GraphModule, context: Context) -> set[Node]:
    """The inputs that a load program may read."""
    return context.static_inputs - context.shared_inputs - graph.mutated_inputs(module.graph)


def find_weights(module: GraphModule, context: Context) -> set[Node]:
    """The nodes of fixed size that depend only on parameters, constants and buffers that are not written.

    Work on these alone runs once, in the load program. In training weights change, so there are none.
    """
    if context.phase != "inference":
        return set()
    stored = stored_weights(module, context)
    weights: set[Node] = set()
    for node in module.graph.nodes:
        sources = node.all_input_nodes
        is_derived = sources and weights.issuperset(sources) and not node.is_impure()
        if (node in stored or node.op == "get_attr" or is_derived) and _has_fixed_size(node):
            weights.add(node)
    return weights


def _has_fixed_size(node: Node) -> bool:
    tensors = graph.tensors_of(node)
    return bool(tensors) and not symbols_in(size_of(size) for x in tensors for size in x.shape)
