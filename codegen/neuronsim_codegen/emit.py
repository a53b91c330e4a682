"""Generates the kernel for a group: a call of its op's routine, or a loop that computes its expressions."""

from typing import Any

from torch.fx import Node

from torch_neuronsim.compiler import graph, primitives
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.iteration_space import IndexMap, IterationSpace, find_iteration_space
from torch_neuronsim.compiler.lowering import Kind
from torch_neuronsim.compiler.plan import Group, KernelCall
from torch_neuronsim.compiler.sizes import size_of
from torch_neuronsim.machine.dtypes import FLOAT8, FROM_TORCH, DType, float32

from . import tiles
from .expression import Value, constant, from_float8, to_float8
from .loops import Load, Store, write_function, write_loop
from .lowerings.registry import LoweringSite, parameters
from .source import Name, Source, sequence


def emit_kernel(group: Group, context: Context) -> KernelCall:
    source = Source(group, context)
    if context.options.saturate_infinity and any(node in context.multiplied_as for node in group.nodes):
        source.lines.append(f"{source.function(tiles.saturate_infinity)}()")
    if context.lowering(group.nodes[0]).kind is Kind.KERNEL:
        return _emit_routine(group, source, context)
    space = find_iteration_space(group.nodes, context)
    assert space is not None, f"{group.nodes} cannot share a kernel"
    values: dict[Node, Value] = {}
    for node in group.nodes:
        values.update(_lower(node, space, values, context))
    stores = [Store(result, space.writing(result), values[result]) for result in group.stored]
    write_loop(source, stores, space.columns, context)
    products = [node for node in group.nodes if context.lowering(node).kind is Kind.PRODUCT]
    return source.finish(_memories_read(group.nodes) - _memories_read(products))


def _memories_read(nodes: list[Node]) -> frozenset[Node]:
    return frozenset(graph.base_of(each) for node in nodes for each in node.all_input_nodes)


def _emit_routine(group: Group, source: Source, context: Context) -> KernelCall:
    (node,), lowering = group.nodes, context.lowering(group.nodes[0])
    positional, keywords = parameters(lowering.rule)
    given = list(graph.arguments(node).values())
    # A routine fills all the results that it is given, so one that nothing reads is passed as None.
    results = [
        source.literal(result if result in group.stored else None, "out") for result in graph.results(node)
    ]
    words = [sequence(results)] if isinstance(graph.value(node), list | tuple) else results
    if node.target is primitives.flex_attention:
        given[7] = _emit_score_mods(node, source, context)
    by_name = False
    for name, argument in zip(positional[len(words) :], given, strict=False):
        by_name = by_name or not (graph.is_tensor(argument) or isinstance(argument, list))
        words.append(f"{name}=" * by_name + source.literal(argument, name))
    if "dtype" in keywords and node in context.multiplied_as:
        words.append(f"dtype={source.literal(context.multiplied_as[node])}")
    source.lines.append(f"{source.function(lowering.rule)}({', '.join(words)})")
    memories = [graph.base_of(each) for each in graph.tensor_arguments(node) if lowering.in_place]
    count = len(given[0]) if memories and isinstance(given[0], list) else 1
    return source.finish(frozenset(memories[:count]).difference(memories[count:]))


def _emit_score_mods(node: Node, source: Source, context: Context) -> list[Name]:
    arguments, names = graph.arguments(node), []
    operands = iter(arguments["operands"])
    for number, attribute in enumerate(arguments["score_mods"]):
        *nodes, output = getattr(node.graph.owning_module, attribute).graph.nodes
        values = {nodes[0]: Value("product", (), float32)}
        for each in nodes[1:]:
            if each.op != "placeholder":
                values |= _lower(each, IterationSpace({each: IndexMap((), ())}, None), values, context)
            elif graph.is_tensor(each):
                load = Load(operand := next(operands), None, "operand")
                values[each] = Value(".load", (load,), context.storage_dtype(operand))
        names.append(Name(f"score_mod_{number}"))
        write_function(source, names[-1], values[output.args[0]])
    return names


def _lower(
    node: Node, space: IterationSpace, values: dict[Node, Value], context: Context
) -> dict[Node, Value]:
    """The value of each of the node's results, rounded to its dtype as eager rounds it."""

    def operand(argument: Any, hint: str) -> Any:
        if not graph.is_tensor(argument):
            if isinstance(argument, list | tuple):
                return [operand(each, hint) for each in argument]
            return size_of(graph.value(argument)) if isinstance(argument, Node) else argument
        kind = FLOAT8.get(graph.value(argument).dtype)
        stored = as_stored(argument, hint, kind)
        return from_float8(stored, kind) if kind and argument not in multiplied else stored

    def as_stored(argument: Node, hint: str, kind: DType | None) -> Value:
        memory, dtype = graph.base_of(argument), context.storage_dtype(argument)
        if memory in values:
            return values[memory]
        if graph.is_fill(memory) and argument not in multiplied:
            number = operand(memory.args[-1], hint)
            return to_float8(constant(number, float32), kind) if kind else constant(number, dtype)
        return Value(".load", (Load(argument, index_map, hint),), dtype, per_row=index_map.repeat != 1)

    lowering, index_map = context.lowering(node), space.index_maps[node]
    multiplied = [node.args[position] for position in lowering.multiplied]
    given = {name: operand(argument, name) for name, argument in graph.arguments(node).items()}
    computed = lowering.rule(LoweringSite(node, index_map, space.columns, context), given)
    results = {}
    in_order = computed if isinstance(computed, tuple) else (computed,)
    for result, value in zip(graph.results(node), in_order, strict=True):
        if result and graph.value(result).dtype in FLOAT8:
            results[result] = to_float8(value, FLOAT8[graph.value(result).dtype])
        elif result:
            dtype = context.stored_as.get(result) or FROM_TORCH[graph.value(result).dtype]
            is_operand = any(value is each for each in given.values())
            results[result] = value.to(dtype) if is_operand else value.rounded(dtype)
    return results
