"""How many turns an estimate assumes of a `while_loop`: those of its counter, if it has one, and else one."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.fx import Node

from torch_neuronsim._torch import tree_leaves, unset_fake_temporarily
from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.sizes import size_of
from torch_neuronsim.machine.control import Assumption

from .subgraphs import located

aten = torch.ops.aten

# By an op's name: which side of the bound the counter stays on, and whether it may reach it.
_COMPARISONS = {"lt": (1, False), "le": (1, True), "gt": (-1, False), "ge": (-1, True)}
_CONJUNCTIONS = ("and_", "bitwise_and", "logical_and")
_SAME_NUMBER = (
    "clone",
    "lift_fresh_copy",
    "_to_copy",
    "convert_element_type",
    "view",
    "alias",
    "_local_scalar_dense",
)


def assumed_turns(loop: Node, at_least: int = 0) -> Assumption:
    """A loop that may also stop for another reason is taken to run to its counter's end."""
    turns = size_of(torch.sym_max(at_least, _counted_turns(loop)))
    return Assumption((turns,), f"that the turns of the while_loop{located(loop)} number {{}}")


def _counted_turns(loop: Node) -> Any:
    condition, body, initial, shared = cast(tuple[Any, ...], loop.args)
    test, step = graph.attribute(condition).graph, graph.attribute(body).graph
    formals, carried = test.find_nodes(op="placeholder"), step.find_nodes(op="placeholder")
    given = dict(zip(formals[len(initial) :], shared, strict=True))
    for comparison in _conjuncts(tree_leaves(test.output_node().args)[0]):
        if _name(comparison) not in _COMPARISONS:
            continue
        side, is_reached = _COMPARISONS[_name(comparison)]
        for (counter, bound), sign in ((comparison.args, side), (comparison.args[::-1], -side)):
            if (counter := _source(counter)) in formals[: len(initial)]:
                position, bound = formals.index(counter), _source(bound)
                start, stop = _constant(initial[position]), _constant(given.get(bound, bound))
                stride = _stride(tree_leaves(step.output_node().args)[position], carried[position])
                if start is not None and stop is not None and stride * sign > 0:
                    return ((stop - start) * sign + is_reached - 1) // abs(stride) + 1
    return 1


def _name(node: Any) -> str:
    return (
        graph.op_name(node).rpartition(".")[2]
        if isinstance(node, Node) and node.op == "call_function"
        else ""
    )


def _source(node: Any) -> Any:
    return _source(node.args[0]) if _name(node) in _SAME_NUMBER else node


def _conjuncts(node: Any) -> Iterator[Any]:
    node = _source(node)
    for part in node.args if _name(node) in _CONJUNCTIONS else ():
        yield from _conjuncts(part)
    yield node


def _stride(result: Any, counter: Node) -> int:
    result = _source(result)
    if _name(result) in ("add", "sub") and _source(result.args[0]) is counter and not result.kwargs:
        amount = _constant(result.args[1])
        return amount * (1 if _name(result) == "add" else -1) if isinstance(amount, int) else 0
    return 0


def _constant(item: Any) -> Any:
    """The whole number or size that an argument is known to be, or None."""
    item = _source(item)
    if isinstance(item, Node) and graph.is_fill(item):
        return _constant(item.args[-1])
    if isinstance(item, Node) and item.op == "get_attr":
        with unset_fake_temporarily():
            held = graph.attribute(item)
            return _constant(held.item()) if held.numel() == 1 else None
    item = graph.value(item) if isinstance(item, Node) else item
    if isinstance(item, float) and item.is_integer():
        return int(item)
    return item if isinstance(item, int | torch.SymInt) else None
