"""The graphs inside higher-order ops: queries on them, and copies that write their results into their inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from torch_neuronsim._torch import tree_leaves
from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.metadata import origin_of
from torch_neuronsim.compiler.retrace import fake_execution
from torch_neuronsim.compiler.sizes import Size

aten = torch.ops.aten


def located(node: Node) -> str:
    """Words to put after an op's name in an assumption."""
    return f" at {line}" if (line := graph.origin(node).line) else ""


def live_carries(condition: GraphModule, body: GraphModule, used: Sequence[int]) -> set[int]:
    """The positions of the carries that the condition, or a result that is `used`, depends on."""
    formals, results = body.graph.find_nodes(op="placeholder"), tree_leaves(body.graph.output_node().args)
    tested = condition.graph.find_nodes(op="placeholder")
    pending = [formal for n, formal in enumerate(formals) if n in used or tested[n].users]
    pending += [node for node in body.graph.nodes if node.op == "call_function" and node.is_impure()]
    updates, seen = dict(zip(formals, results, strict=False)), set()
    while pending:
        if isinstance(node := pending.pop(), Node) and node not in seen:
            seen.add(node)
            pending += [*node.all_input_nodes, updates.get(node)]
    return {n for n, formal in enumerate(formals) if formal in seen}


class Operand(NamedTuple):
    """A node's tensor, as `value` lays it out from `shift` elements on."""

    node: Node
    value: torch.Tensor
    shift: Size = 0

    @classmethod
    def of(cls, node: Node) -> Self:
        return cls(node, graph.value(node))


class Subgraph:
    """A graph in the making, with the operand that each of its tensor inputs stands for."""

    def __init__(self, op: Node, context: Context) -> None:
        self._context, self._origin = context, origin_of(op)
        self.graph = Graph()
        self.operands: dict[Node, Operand] = {}
        # Inputs that were traced as integers, and are tensors now.
        self.integers: list[Node] = []

    def copy_in(self, module: GraphModule, inputs: Sequence[Operand | None]) -> list[Any]:
        """Gives the module's results."""
        copies = {}
        for formal, operand in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            copy = copies[formal] = self.graph.node_copy(formal)
            if operand:
                self.operands[copy] = operand
            if operand and not graph.is_tensor(formal):
                copy.meta["val"] = operand.value
                self.integers.append(copy)
        results = tree_leaves([self.graph.graph_copy(module.graph, copies)])
        for node in self.graph.nodes:
            node.meta = self._origin | node.meta
        return results

    def input(self, operand: Operand) -> Node:
        known = next((node for node, each in self.operands.items() if each is operand), None)
        if known is None:
            known = self._placeholder(operand.value)
            self.operands[known] = operand
        return known

    def size(self, size: Node | int) -> Node | int:
        return self._placeholder(graph.value(size)) if isinstance(size, Node) else size

    def add(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(op, args, kwargs)
        with fake_execution(self._context.fake_mode):
            node.meta = self._origin | {"val": op(*map_arg(args, graph.value), **kwargs)}
        return node

    def computed(self, value: Any) -> Node:
        """The value as a tensor that shares no input's memory."""
        if not graph.is_tensor(value):
            return self.add(aten.scalar_tensor.default, value, dtype=torch.int64)
        return self.add(aten.clone.default, value) if graph.base_of(value).op == "placeholder" else value

    def _placeholder(self, value: Any) -> Node:
        node = self.graph.placeholder(f"operand_{len(self.graph.nodes)}")
        node.meta["val"] = value
        if first_op := next((each for each in self.graph.nodes if each.op != "placeholder"), None):
            first_op.prepend(node)
        return node
