"""Turns a graph, with the passes' decisions about it, into a plan."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import xxhash
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from . import graph
from .context import Context, Place
from .inline import Borrowed, Inliner
from .plan import (
    ControlFlow,
    Fallback,
    HostStep,
    LaunchSpec,
    Plan,
    Recipe,
    Region,
    Role,
    SizeRead,
    Slot,
    TensorSpec,
)
from .primitives import read_size
from .schedule import schedule, write_in_place
from .sizes import size_of, symbols_in
from .symbols import symbol_sources


def assemble(module: GraphModule, context: Context) -> Plan:
    return _Assembler(module, context).plan()


class _Assembler:
    def __init__(self, module: GraphModule, context: Context) -> None:
        self.module, self.context = module, context
        self.needs = graph.predecessors(module.graph)
        self.symbols = symbol_sources(module.graph)
        self.size_reads = graph.size_reads(module.graph)
        self.mutated = graph.mutated_inputs(module.graph)
        self.slots = {node: slot for slot, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self.new_slots = itertools.count(len(self.slots))
        self.constants: dict[int, Any] = {}
        self.steps: list[Region | HostStep | SizeRead] = []
        self.outputs = cast(Sequence[Any], module.graph.output_node().args[0])

    def plan(self) -> Plan:
        stages: dict[tuple[int, Place], list[Node]] = defaultdict(list)
        for node in self.needs:
            if node.op == "call_function":
                place, stage, _ = self.context.placements[node]
                # Other launch work is done when something asks for its result.
                if place is not Place.LAUNCH or not node.users or node.target is read_size:
                    stages[stage, place].append(node)
        for (_, place), nodes in sorted(stages.items()):
            if place in (Place.DEVICE, Place.LOAD):
                self._add_region(place, nodes)
            else:
                for node in nodes:
                    self._slot(node)
        outputs = map_arg(self.outputs, lambda x: self._reference(x, self.module.graph.output_node()))
        symbols = {symbol.name: source for symbol, source in self.symbols.items()}
        context = self.context
        return Plan(
            context.phase,
            self.steps,
            list(outputs),
            symbols,
            self.constants,
            context.guards,
            context.declined_fusions,
        )

    def _reference(self, node: Node, user: Node) -> Any:
        """A size as its expression, so that asking for it keeps no tensor alive; anything else by slot."""
        if not graph.is_scalar(node):
            return Slot(self._slot(node))
        size = size_of(graph.value(node))
        to_read = symbols_in([size]) - self.symbols.keys()
        if not all(symbol in self.size_reads and self.size_reads[symbol] < user for symbol in to_read):
            return Slot(self._slot(node))
        for symbol in sorted(to_read, key=str):
            self._slot(self.size_reads[symbol])
        return size

    def _slot(self, node: Node) -> int:
        """The slot that holds the node's value, after adding the host step that makes it, if need be."""
        if node in self.slots:
            return self.slots[node]
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._reference(x, node))
        slot = self.slots[node] = next(self.new_slots)
        if node.target is read_size:
            symbol, (source, axis) = size_of(graph.value(node)).name, cast(Any, args)
            self.steps.append(SizeRead(symbol, source.index, axis, node.meta.get("assumption")))
        elif node.op == "get_attr":
            self.constants[slot] = graph.attribute(node)
        else:
            assert callable(node.target)
            place, _, reason = self.context.placements.get(node, (None, 0, ""))
            assert place not in (Place.DEVICE, Place.LOAD), f"{node} is needed before its region has run"
            fallback = None
            if place is Place.HOST:
                fallback = Fallback(graph.op_name(node), reason, graph.origin(node).line)
            self.steps.append(HostStep(node.target, args, kwargs, slot, fallback))
        return slot

    def _add_region(self, place: Place, nodes: list[Node]) -> None:
        members = set(nodes)
        made = dict.fromkeys(result for node in nodes for result in graph.results(node) if result)
        live_after = {result for result in made if not members.issuperset(graph.readers(result))}
        kernels = schedule(nodes, self.needs, live_after, self.context)
        reused = write_in_place(kernels, live_after, self.context)
        # A tensor is the memory of a node, or else one of a subplan's own.
        numbers: dict[Node | Borrowed, int] = {}

        def number(memory: Any) -> int:
            return numbers.setdefault(reused.get(memory, memory), len(numbers))

        body: list[Any] = []
        for group, call in kernels:
            tensors = tuple((number(memory), layout) for memory, layout in call.tensors)
            if isinstance(call, ControlFlow):
                made |= dict.fromkeys(call.temporaries)
                inliner = Inliner(call, tensors, number, self._slot, self.new_slots)
                body += inliner.body()
                self.steps += inliner.hoisted
                self.constants |= inliner.constants
                continue
            lead = next((node for node in group.nodes if self.context.lowering(node).axes), group.nodes[-1])
            ops = tuple(map(graph.op_name, group.nodes))
            origin = graph.origin(lead, call.kernel.name)
            body.append(LaunchSpec(call.kernel, tensors, tuple(call.symbols), origin, ops))
        outputs = [number(result) for result in made if result in live_after]
        specs = [
            self._spec(x, x not in made, x in live_after) if isinstance(x, Node) else x.spec for x in numbers
        ]
        inputs = [n for n, spec in enumerate(specs) if spec.slot is not None and n not in outputs]
        self.steps.append(Region(place, specs, body, inputs, outputs))

    def _spec(self, node: Node, is_input: bool, is_output: bool) -> TensorSpec:
        context = self.context
        spec = TensorSpec(graph.layout(node), graph.value(node).dtype, context.storage_dtype(node))
        if is_output:
            self.slots[node] = next(self.new_slots)
        elif not is_input:
            return spec
        spec = spec._replace(slot=self._slot(node))
        made_at = context.placements.get(graph.producer(node))
        if node in self.mutated:
            return spec._replace(role=Role.STATE)
        if made_at and made_at.place is Place.LOAD:
            return spec._replace(role=Role.WEIGHT, recipe=self._recipe(node))
        if node in context.static_inputs or node.op == "get_attr":
            return spec._replace(role=Role.WEIGHT)
        return spec

    def _recipe(self, node: Node) -> Recipe:
        numbers, pending = {node: 0}, [node]
        weights, work = [], []
        for each in pending:
            for source in each.all_input_nodes:
                if source not in numbers:
                    numbers[source] = len(numbers)
                    pending.append(source)
            if each.op == "call_function":
                work.append(f"{each.target}{map_arg((each.args, each.kwargs), lambda x: [numbers[x]])}")
            else:
                weights.append(self._slot(each))
        return Recipe(tuple(weights), xxhash.xxh3_64_hexdigest("\n".join(work).encode()))
