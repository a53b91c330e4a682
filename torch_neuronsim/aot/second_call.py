"""Whether a model's second call does what its first did, though the first changed its Python objects."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from .. import _torch
from . import archive
from .aliasing import written_by


class TracedCall(NamedTuple):
    """One call in a graph: the nodes of its inputs and state, those that it made, and its outputs and next state."""

    given: Sequence[Node]
    made: Sequence[Node]
    results: Sequence[Node]


class WatchedInt(int):
    """An int that one call changed, which records whether the next call both increments and tests it.

    Such a model may take another path in any later call, as one with a warm-up does.
    """

    uses: set[str]

    def __new__(cls, value: int, uses: set[str] | None = None) -> "WatchedInt":
        counter = super().__new__(cls, value)
        counter.uses = set() if uses is None else uses
        return counter

    @property
    def is_counted_and_tested(self) -> bool:
        return self.uses == {"counted", "tested"}

    def _recording(use: str, method: Any) -> Any:  # type: ignore[misc]
        def recorded(self: "WatchedInt", *args: Any) -> Any:
            self.uses.add(use)
            result = method(self, *args)
            return WatchedInt(result, self.uses) if type(result) is int else result

        return recorded

    __add__, __sub__ = _recording("counted", int.__add__), _recording("counted", int.__sub__)
    __lt__, __le__ = _recording("tested", int.__lt__), _recording("tested", int.__le__)
    __gt__, __ge__ = _recording("tested", int.__gt__), _recording("tested", int.__ge__)
    __eq__, __ne__ = _recording("tested", int.__eq__), _recording("tested", int.__ne__)
    __mod__, __floordiv__ = _recording("tested", int.__mod__), _recording("tested", int.__floordiv__)
    __bool__ = _recording("tested", int.__bool__)
    __hash__ = int.__hash__


def is_repeated(module: GraphModule, first: TracedCall, second: TracedCall) -> bool:
    """Compares the calls by value numbering. The second may reuse what the first made from weights and sizes."""
    table: dict[Hashable, int] = {}

    def number_values(call: TracedCall, known: dict[Node, Hashable]) -> dict[Node, Hashable]:
        numbers = known | {node: ("given", position) for position, node in enumerate(call.given)}
        for node in call.made:
            form = map_arg(_form(module, node), lambda each: f"%{numbers.get(each, each)}")
            numbers[node] = table.setdefault(repr(form), len(table))
        return numbers

    earlier = number_values(first, {})
    varying = {*first.given, *(each for node in second.made for each in written_by(node))}
    for node in first.made:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_size = (
            isinstance(node.meta.get("val"), torch.SymInt) and node.target is not torch.ops.aten.item.default
        )
        if is_random or not (is_size or varying.isdisjoint(node.all_input_nodes)):
            varying.update([node, *written_by(node)])
    later = number_values(second, {node: number for node, number in earlier.items() if node not in varying})
    writes = {earlier[node]: written_by(node) for node in first.made if written_by(node)}
    lasting = {number for number, written in writes.items() if not set(written).isdisjoint(first.given)}
    results = zip(first.results, second.results, strict=True)
    return (
        len(first.results) == len(second.results)
        and all(earlier.get(one, one) == later.get(other, other) for one, other in results)
        and lasting <= {later[node] for node in second.made if written_by(node)} <= writes.keys()
    )


def _form(module: GraphModule, node: Node) -> Any:
    if node.op != "get_attr":
        return [str(node.target), node.args, dict(node.kwargs)]
    held = operator.attrgetter(str(node.target))(module)
    with _torch.unset_fake_temporarily():
        return held.code if isinstance(held, GraphModule) else archive.pack("constant", held)
