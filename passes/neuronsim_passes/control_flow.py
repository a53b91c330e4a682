"""Lowers `cond`, `while_loop`, `scan` and `map` to branches and loops of the program.

    carry, ys = scan(body, init, xs)   ->   carry = init;  loop i < len(xs): body(carry, xs[i], ys[i])

Each subgraph is made to write its results into its inputs, and then goes through all the passes by itself.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_neuronsim._torch import is_dense
from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context, Place
from torch_neuronsim.compiler.driver import lower_graph
from torch_neuronsim.compiler.dump import Dump
from torch_neuronsim.compiler.plan import ControlFlow, HostStep, SizeRead, Subplan, register_symbol
from torch_neuronsim.compiler.primitives import draw_seed
from torch_neuronsim.compiler.retrace import fake_execution
from torch_neuronsim.compiler.sizes import Size, normalize, size_of
from torch_neuronsim.compiler.weights import stored_weights
from torch_neuronsim.machine.control import Assumption, If, Loop, Read

from .subgraphs import Operand, Subgraph, live_carries, located
from .tensorify import NotTensorifiable, tensorify
from .trip_count import assumed_turns

aten = torch.ops.aten


class _Refused(Exception):
    """The op must run on the host."""


def lower_control_flow(node: Node, context: Context) -> str | None:
    """Enter the node in `context.control_flow`, or say why it cannot run on the device."""
    lowerer = _Lowerer(node, context)
    try:
        if any(node.kwargs.values()):
            raise _Refused("it writes to its inputs")
        if not all(graph.is_tensor(result) for result in graph.results(node) if result):
            raise _Refused("a result is no tensor")
        steps = getattr(lowerer, graph.op_name(node))(*node.args)
    except (_Refused, NotTensorifiable) as refused:
        return str(refused)
    tensors = [(graph.base_of(each), graph.layout(each)) for each in lowerer.tensors]
    context.control_flow[node] = ControlFlow(steps, tensors, list(lowerer.temporaries.nodes))
    return None


class _Lowerer:
    """A method with an op's name takes that op's arguments, and gives its steps."""

    def __init__(self, node: Node, context: Context) -> None:
        self._node, self._context = node, context
        self.tensors: dict[Node, int] = {}
        self.temporaries = Graph()
        self._results = [Operand.of(result) if result else None for result in graph.results(node)]
        # Copies that are due before the op's own steps, and after them.
        self._before: list[tuple[Operand, Any]] = []
        self._after: list[tuple[Operand, Any]] = []

    def cond(self, predicate: Any, *arguments: Any) -> list[Any]:
        *branches, operands = arguments
        then, otherwise = (self._call(branch, operands, self._results) for branch in branches)
        if not graph.is_tensor(predicate):
            condition = size_of(graph.value(predicate)) if isinstance(predicate, Node) else predicate
            return [*self._copies(self._before), If(condition, then, otherwise)]
        flag = Operand.of(predicate)
        if flag.value.dtype is not torch.bool:
            flag = self._temporary(flag.value.shape, dtype=torch.bool)
            self._before.append((flag, Operand.of(predicate)))
        read = self._read(flag)
        assumption = Assumption((1,), f"that the cond{located(self._node)} takes its first branch")
        return [
            *self._copies(self._before),
            read,
            If(register_symbol(read.register), then, otherwise, assumption),
        ]

    def while_loop(
        self, condition: Node, body: Node, initial: Sequence[Any], shared: Sequence[Any]
    ) -> list[Any]:
        return self._while(condition, body, initial, shared, self._results)

    def count_turns(
        self, condition: Node, body: Node, initial: Sequence[Any], shared: Sequence[Any]
    ) -> list[Any]:
        count = Operand.of(self._node)
        self._before.append((count, 0))
        return self._while(condition, body, initial, shared, [None] * len(initial), count)

    def _while(
        self,
        condition: Node,
        body: Node,
        initial: Sequence[Any],
        shared: Sequence[Any],
        results: Sequence[Operand | None],
        count: Operand | None = None,
    ) -> list[Any]:
        counter, carries = next(self._context.registers), self._carries(body, initial, results)
        live = live_carries(
            graph.attribute(condition), graph.attribute(body), [n for n, x in enumerate(results) if x]
        )
        test, read = self._test(condition, carries, shared)
        updated = [carry if n in live else None for n, carry in enumerate(carries)]
        turn = self._call(body, [*carries, *shared], updated, counters=[count] if count else [])
        while_set = register_symbol(counter) + register_symbol(read.register)
        loop = Loop(counter, while_set, (*turn, *test, read), assumed_turns(self._node))
        return [*self._copies(self._before), *test, read, loop, *self._copies(self._after)]

    def while_loop_stack_output(
        self, condition: Node, body: Node, initial: Sequence[Any], shared: Sequence[Any]
    ) -> list[Any]:
        """Its turns have been counted before. If there are none, each stack holds the initial value."""
        counter, carries = next(self._context.registers), self._carries(body, initial, [None] * len(initial))
        test, read = self._test(condition, carries, shared)
        rows = [result and self._row(result, register_symbol(counter)) for result in self._results]
        turns = size_of(graph.tensors_of(self._node)[0].shape[0])
        loop = Loop(counter, turns, self._call(body, [*carries, *shared], carries, also=rows, counters=[]))
        unchanged = self._copies(
            [(row._replace(shift=0), x) for row, x in zip(rows, carries, strict=True) if row]
        )
        assumption = Assumption((1,), f"that the while_loop{located(self._node)} runs at least once")
        branch = If(register_symbol(read.register), (loop,), tuple(unchanged), assumption)
        return [*self._copies(self._before), *test, read, branch]

    def scan(
        self, body: Node, initial: Sequence[Any], stacks: Sequence[Node], shared: Sequence[Any]
    ) -> list[Any]:
        counter, carries = next(self._context.registers), self._carries(body, initial, self._results)
        formals = _formals(graph.attribute(body))[len(carries) :]
        turn_number = register_symbol(counter)
        rows = [
            self._row(self._stacked_as(x, formal), turn_number)
            for x, formal in zip(stacks, formals, strict=False)
        ]
        outputs = [result and self._row(result, turn_number) for result in self._results[len(carries) :]]
        turn = self._call(body, [*carries, *rows, *shared], [*carries, *outputs], counters=[])
        loop = Loop(counter, size_of(graph.value(stacks[0]).shape[0]), turn)
        return [*self._copies(self._before), loop, *self._copies(self._after)]

    def map_impl(self, body: Node, stacks: Sequence[Node], shared: Sequence[Any]) -> list[Any]:
        return self.scan(body, [], stacks, shared)

    def _carries(
        self, body: Node, initial: Sequence[Any], results: Sequence[Operand | None]
    ) -> list[Operand]:
        """A carry lives in its result, if the body lays it out likewise. An integer is carried as a tensor."""
        carries = []
        for start, formal, result in zip(initial, _formals(graph.attribute(body)), results, strict=False):
            if result and isinstance(formal, Tensor) and _same_strides(result.value, formal):
                carries.append(result)
            else:
                carries.append(self._like(formal))
                self._after += [(result, carries[-1])] if result else []
            self._before.append((carries[-1], Operand.of(start) if graph.is_tensor(start) else start))
        return carries

    def _test(
        self, condition: Node, carries: list[Operand], shared: Sequence[Any]
    ) -> tuple[Sequence[Subplan], Read]:
        flag = self._temporary((), dtype=torch.bool)
        return self._call(condition, [*carries, *shared], [flag], counters=[]), self._read(flag)

    def _inputs(self, module: GraphModule, operands: Sequence[Any]) -> list[Operand | None]:
        """Each tensor with the strides that the subgraph was traced for."""
        inputs: list[Operand | None] = []
        for given, formal in zip(operands, _formals(module), strict=True):
            given = Operand.of(given) if graph.is_tensor(given) else given
            operand = given if isinstance(given, Operand) else None
            if operand and isinstance(formal, Tensor) and not _same_strides(operand.value, formal):
                self._before.append((copy := self._like(formal), operand))
                operand = copy
            inputs.append(operand)
        return inputs

    def _stacked_as(self, stack: Node, formal: Tensor) -> Operand:
        whole = Operand.of(stack)
        if _same_strides(self._row(whole, 0).value, formal):
            return whole
        copy = self._temporary(
            whole.value.shape, (formal.numel(), *self._like(formal).value.stride()), formal.dtype
        )
        self._before.append((copy, whole))
        return copy

    def _row(self, stack: Operand, number: Size) -> Operand:
        whole = stack.value
        with fake_execution(self._context.fake_mode):
            row = torch.empty_strided(whole.shape[1:], whole.stride()[1:], dtype=whole.dtype)
        return Operand(stack.node, row, normalize(number * size_of(whole.stride(0))))

    def _like(self, formal: Any) -> Operand:
        if not isinstance(formal, Tensor):
            return self._temporary((), dtype=torch.int64)
        if not is_dense(formal):
            raise _Refused("its subgraph was traced for other strides")
        return self._temporary(formal.shape, formal.stride(), formal.dtype)

    def _temporary(self, shape: Any, strides: Any = None, dtype: Any = None) -> Operand:
        node = self.temporaries.placeholder("temporary")
        with fake_execution(self._context.fake_mode):
            node.meta["val"] = torch.empty_strided(shape, strides or [1] * len(shape), dtype=dtype)
        return Operand.of(node)

    def _read(self, flag: Operand) -> Read:
        return Read(next(self._context.registers), self._number(flag))

    def _number(self, operand: Operand) -> int:
        return self.tensors.setdefault(operand.node, len(self.tensors))

    def _copies(self, pairs: Sequence[tuple[Operand, Any]]) -> list[Subplan]:
        """A source is an operand, an integer or its node, or `draw_seed`."""
        writer = Subgraph(self._node, self._context)
        for destination, source in pairs:
            if isinstance(source, Operand):
                value = writer.input(source)
            elif source is draw_seed:
                value = writer.add(draw_seed)
            else:
                value = writer.add(aten.scalar_tensor.default, writer.size(source), dtype=torch.int64)
            writer.add(aten.copy_.default, writer.input(destination), value)
        return self._compile(writer, None)

    def _call(
        self,
        holder: Node,
        operands: Sequence[Any],
        results: Sequence[Operand | None],
        also: Sequence[Operand | None] = (),
        counters: list[Operand] | None = None,
    ) -> tuple[Subplan, ...]:
        """The subgraph's results go to `results`, and to `also`. In a loop, each call adds one to the `counters`."""
        module, writer = graph.attribute(holder), Subgraph(self._node, self._context)
        values = writer.copy_in(module, self._inputs(module, operands))
        written = [(to, x) for each in (also, results) for to, x in zip(each, values, strict=False) if to]
        if counters is not None:
            for draw in writer.graph.find_nodes(op="call_function", target=draw_seed):
                counters.append(seed := self._temporary((), dtype=torch.int32))
                self._before.append((seed, draw_seed))
                draw.replace_all_uses_with(writer.input(seed))
                writer.graph.erase_node(draw)
            written += [(each, writer.add(aten.add.Tensor, writer.input(each), 1)) for each in counters]
        # A result may be another carry, which is about to be overwritten.
        for destination, value in [(writer.input(to), writer.computed(x)) for to, x in written]:
            writer.add(aten.copy_.default, destination, value)
        subplans = self._compile(writer, module)
        hoisted = (
            step.function for each in subplans for step in each.plan.steps if isinstance(step, HostStep)
        )
        if counters is not None and draw_seed in hoisted:
            raise _Refused("it draws random numbers inside further control flow")
        return tuple(subplans)

    def _compile(self, writer: Subgraph, root: GraphModule | None) -> list[Subplan]:
        """`root` holds the graph's constants, unless it only copies. There is no subplan if there is nothing to do."""
        if not writer.graph.nodes:
            return []
        writer.graph.output(())
        outer, context = self._context, self._context.for_subgraph()
        module = GraphModule(root or {}, writer.graph)
        tensorify(module, writer.integers, context)
        weights = stored_weights(cast(GraphModule, self._node.graph.owning_module), outer)
        whole = {x: each.node for x, each in writer.operands.items() if each.value is graph.value(each.node)}
        context.static_inputs = {x for x, source in whole.items() if source in weights}
        context.float_inputs = {x for x, source in whole.items() if source in outer.float_inputs}
        operands = [writer.operands.get(x) for x in module.graph.find_nodes(op="placeholder")]
        plan = lower_graph(
            module, context, Dump(outer.options.dump_dir if root else None, graph.op_name(self._node))
        )
        outer.declined_fusions += plan.declined_fusions
        if plan.fallbacks:
            raise _Refused(f"{plan.fallbacks[0].op} in it must, as {plan.fallbacks[0].reason}")
        if any(isinstance(step, SizeRead) for step in plan.steps):
            raise _Refused("a size inside it depends on values in a tensor")
        if not any(region.place is Place.DEVICE for region in plan.regions):
            return []
        return [Subplan(plan, {n: (self._number(x), x.shift) for n, x in enumerate(operands) if x})]


def _formals(module: GraphModule) -> list[Any]:
    return [graph.value(node) for node in module.graph.find_nodes(op="placeholder")]


def _same_strides(x: Tensor, y: Tensor) -> bool:
    (shape, ours, _), (_, theirs, _) = graph.layout_of(x), graph.layout_of(y)
    return all(
        size == 1 or normalize(a) == normalize(b) for size, a, b in zip(shape, ours, theirs, strict=True)
    )
