"""Legalizes a graph after a vendor's pass: its new nodes become ATen ops, and the graph's contract is checked."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from .._torch import HigherOrderOperator, OpOverload, is_composite, schema, storage_identity, tree_leaves
from ..errors import PluginError
from . import graph
from .context import Context
from .metadata import Metadata, signature
from .retrace import add_constant, fake_execution, retrace
from .sizes import hint_of, size_of
from .strides import copy_in_order, memory_order, significant_strides

aten = torch.ops.aten


class Legalizer:
    """Records the graph before a pass. If it `decomposes`, no later pass will expand the new nodes."""

    def __init__(self, module: GraphModule, context: Context, metadata: Metadata, decomposes: bool) -> None:
        self._module, self._context, self._metadata, self._decomposes = module, context, metadata, decomposes
        self._nodes = {node: signature(node) for node in module.graph.nodes}
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._outputs = [
            (_value_of(x), _is_computed(x)) for x in tree_leaves(module.graph.output_node().args)
        ]
        self._addressed = {
            n: graph.value(graph.first_input(n)) for n in self._nodes if n.target in graph.BY_ADDRESS
        }

    def finish(self) -> None:
        module = self._module
        self._lift_constants()
        module.graph.lint()
        if [(n, signature(n)) for n in module.graph.nodes] == list(self._nodes.items()):
            return
        if self._context.placements:
            raise PluginError(
                "it edits the graph after 'partition' has placed every node; give it before='partition'"
            )
        self._check_inputs()
        self._metadata.refresh(self._expand)
        if self._check_outputs():
            self._metadata.refresh(self._expand)

    def _lift_constants(self) -> None:
        module = self._module

        def lifted(item: Any) -> Any:
            if not torch.is_tensor(item):
                return item
            return module.graph.create_node("get_attr", add_constant(module, item))

        for node in list(module.graph.nodes):
            if any(map(torch.is_tensor, tree_leaves((node.args, node.kwargs)))):
                with module.graph.inserting_before(node):
                    node.args, node.kwargs = map_aggregate((node.args, node.kwargs), lifted)
            elif node.op == "get_attr" and node not in self._nodes:
                val = graph.attribute(node)
                if torch.is_tensor(val):
                    node.target = add_constant(module, val)

    def _check_inputs(self) -> None:
        """A pass may have given the module a new graph, whose inputs then stand for the old ones."""
        inputs, context = self._module.graph.find_nodes(op="placeholder"), self._context
        if inputs == self._inputs:
            return
        if len(inputs) != len(self._inputs) or not set(inputs).isdisjoint(self._inputs):
            raise PluginError("it adds, removes or moves inputs of the graph; leave placeholders as they are")
        successors = dict(zip(self._inputs, inputs, strict=True))
        for old, new in successors.items():
            new.meta, new.name = old.meta, old.name
        context.static_inputs = {successors[node] for node in context.static_inputs}
        context.float_inputs = {successors[node] for node in context.float_inputs}

    def _expand(self, node: Node) -> bool:
        """Replace a changed node, whose inputs are up to date, unless it is fit to stay."""
        context = self._context
        if node in self._addressed and node.target in graph.BY_ADDRESS:
            self._keep_addresses(node)
        if node.target in graph.RESHAPES and not self._can_view(node):
            # The pass changed the strides under a view that it never saw.
            node.target = torch.reshape
        if self._is_plain(node):
            return False
        retrace(self._module, node, context.fake_mode, context.toolchain.tracing_decompositions)
        return True

    def _can_view(self, node: Node) -> bool:
        source = graph.value(graph.first_input(node))
        with fake_execution(self._context.fake_mode):
            result = source.reshape(map_arg(node.args[1], graph.value))
        return storage_identity(result) == storage_identity(source)

    def _is_plain(self, node: Node) -> bool:
        op, toolchain = node.target, self._context.toolchain
        if op is operator.getitem:
            source = node.args[0]
            return isinstance(source, Node) and isinstance(graph.value(source), list | tuple)
        if node.op == "get_attr" or isinstance(op, HigherOrderOperator) or graph.is_size_query(node):
            return True
        if node in self._nodes and self._nodes[node][0] is op:
            return True
        if not isinstance(op, OpOverload):
            return False
        if schema(op).is_mutable:
            return op is aten.copy_.default and graph.base_of(graph.first_input(node)).op == "placeholder"
        if op in toolchain.lowerings:
            return op not in toolchain.tracing_decompositions
        return not is_composite(op) and not (self._decomposes and op in toolchain.tracing_decompositions)

    def _keep_addresses(self, node: Node) -> None:
        before, source = self._addressed[node], graph.first_input(node)
        if _addresses(graph.value(source)) != _addresses(before):
            copy = self._laid_out_like(source, before, node)
            node.update_arg(0, copy)
            self._expand(copy)
            if _addresses(graph.value(graph.first_input(node))) != _addresses(before):
                raise PluginError(f"it changes the strides under {node.name}, which reads memory by address")

    def _check_outputs(self) -> bool:
        """Callers rely on each output's strides and on its having memory of its own. Says if it added copies."""
        output = self._module.graph.output_node()
        given: list[Any] = tree_leaves(output.args)
        results = list(given)
        if len(results) != len(self._outputs):
            raise PluginError(f"the graph had {len(self._outputs)} outputs, and now has {len(results)}")
        for position, (before, was_computed) in enumerate(self._outputs):
            after = _value_of(results[position])
            if not torch.is_tensor(before):
                continue
            if _summary(after) != _summary(before):
                raise PluginError(f"output {position} was {_summary(before)}, and is now {_summary(after)}")
            has_same_strides = significant_strides(after) == significant_strides(before)
            if was_computed and not (has_same_strides and _is_computed(results[position])):
                results[position] = self._laid_out_like(results[position], before, output)
        output.args = (tuple(results),)
        return results != given

    def _laid_out_like(self, source: Node, model: torch.Tensor, reader: Node) -> Node:
        with self._module.graph.inserting_before(reader):
            return self._module.graph.call_function(copy_in_order, (source, memory_order(model)))


def _value_of(item: Any) -> Any:
    return graph.value(item) if isinstance(item, Node) else item


def _is_computed(item: Any) -> bool:
    return isinstance(item, Node) and graph.base_of(item).op == "call_function"


def _summary(val: Any) -> str:
    return f"{val.dtype}{list(map(hint_of, val.shape))}" if torch.is_tensor(val) else "no tensor"


def _addresses(tensor: torch.Tensor) -> Any:
    return significant_strides(tensor), size_of(tensor.storage_offset())
