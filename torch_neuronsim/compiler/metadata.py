"""Incremental fake tensor propagation, after a pass has edited the graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._torch import FakeTensorMode, tree_map
from . import graph
from .primitives import CONTROL_FLOW, read_size
from .retrace import fake_execution
from .sizes import size_of

_INHERITED = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack")


class Metadata:
    """Remembers what each node was, and works out again the values of those that changed."""

    def __init__(self, module: GraphModule, fake_mode: FakeTensorMode) -> None:
        self._module, self._fake_mode = module, fake_mode
        self._seen = {
            node: signature(node) for node in module.graph.nodes if "val" in node.meta or not node.users
        }

    def refresh(self, replace: Callable[[Node], bool] = lambda _: False) -> None:
        """`replace` may put other nodes, with their values, in the place of one that changed, and says if it did."""
        changed: set[Node] = set()
        for node in self._module.graph.nodes:
            before, now = self._seen.get(node), signature(node)
            has_same_inputs = changed.isdisjoint(node.all_input_nodes)
            if node.op in ("placeholder", "output") or (before == now and has_same_inputs):
                continue
            if before is None:
                _inherit_origin(node)
            elif has_same_inputs and _described(before) == _described(now):
                node.meta.pop("neuronsim_layout", None)
                continue
            try:
                if replace(node):
                    continue
                old, new = graph.value(node), self._evaluate(node)
            except Exception as error:
                error.add_note(f"in {node.format_node()}")
                raise
            if _described(old) != _described(new):
                node.meta["val"] = new
                changed.add(node)
        self._seen = {node: signature(node) for node in self._module.graph.nodes}

    def _evaluate(self, node: Node) -> Any:
        if node.op == "get_attr":
            val = graph.attribute(node)
            return self._fake_mode.from_tensor(val, static_shapes=True) if torch.is_tensor(val) else val
        # Running these again would give new symbols, and their results do not follow their inputs' strides.
        if "val" in node.meta and (node.target is read_size or node.target in CONTROL_FLOW):
            return graph.value(node)
        if not callable(node.target):
            raise TypeError(f"node {node.name} is a {node.op}; an ATen graph takes only call_function")
        args, kwargs = map_arg((node.args, node.kwargs), graph.value)
        with fake_execution(self._fake_mode):
            return node.target(*args, **kwargs)


def _inherit_origin(node: Node) -> None:
    """A new node is reported at the module and line of a neighbour."""
    neighbour = next((n for n in (*node.all_input_nodes, *node.users) if "stack_trace" in n.meta), node)
    node.meta = origin_of(neighbour) | node.meta


def origin_of(node: Node) -> dict[str, Any]:
    """The part of its meta that says where in the model it came from."""
    return {key: node.meta[key] for key in _INHERITED if key in node.meta}


def signature(node: Node) -> Any:
    """Differs once the node is edited. The types tell 1 from 1.0, which promote differently."""
    return node.target, node.args, node.kwargs, tuple(map(type, node.args))


def _described(val: Any) -> Any:
    """Equal for values that no later node can tell apart, and free of guards."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Node):
            return _described(graph.value(leaf))
        if isinstance(leaf, torch.Tensor):
            return leaf.dtype, graph.layout_of(leaf), size_of(leaf.storage_offset())
        return size_of(leaf)

    return tree_map(describe, val)
