"""Fusion patterns: a function that shows which ops to find, and one that says what takes their place."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._torch import FakeTensorMode, OpOverload
from . import graph
from .context import Context
from .passes import GraphPass
from .retrace import trace
from .sizes import size_of

aten = torch.ops.aten

_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor, aten.maximum.default, aten.minimum.default)

# What each node of the pattern, or each number that stands for any, was matched with.
_Match = dict[Any, Any]


@dataclass(frozen=True)
class Pattern:
    """Where the graph computes `pattern(*args)` and `when(*args)` holds, compute `replacement(*args)`.

    `examples` are arguments to trace the pattern with, by default float32 matrices. Their sizes do not
    matter, and a number among them stands for any number.
    """

    name: str
    pattern: Callable[..., torch.Tensor]
    replacement: Callable[..., torch.Tensor]
    _: KW_ONLY
    examples: Sequence[Any] | None = None
    when: Callable[..., object] | None = None
    after: Sequence[str] = ()
    before: Sequence[str] = ()

    def _apply(self, module: GraphModule, context: Context) -> None:
        rough = self._traced_on_examples(context)
        for root in reversed(module.graph.find_nodes(op="call_function", target=rough.result.target)):
            if root.users and (found := self._find(rough, root, context)):
                arguments, inside = found
                with module.graph.inserting_before(root):
                    new = module.graph.call_function(_caller(self.replacement), arguments)
                root.replace_all_uses_with(new)
                for node in sorted(inside, reverse=True):
                    module.graph.erase_node(node)

    def _traced_on_examples(self, context: Context) -> _Traced:
        with (mode := FakeTensorMode()):
            if self.examples is None:
                examples = [torch.empty(8, 8) for _ in inspect.signature(self.pattern).parameters]
            else:
                examples = [
                    torch.empty(x.shape, dtype=x.dtype) if torch.is_tensor(x) else x for x in self.examples
                ]
        return _Traced(self.pattern, examples, mode, context)

    def _find(self, rough: _Traced, root: Node, context: Context) -> tuple[tuple[Any, ...], set[Node]] | None:
        """The ops alone suggest arguments. The pattern, traced with those, must then match in every detail."""
        for guess in _matches(rough.result, root, {}, rough.numbers):
            if not all(parameter in guess for parameter in rough.parameters):
                raise ValueError("the pattern does not use one of its arguments")
            arguments = tuple(guess[parameter] for parameter in rough.parameters)
            values: Any = map_arg(arguments, graph.value)
            if self.when and not self.when(*values):
                continue
            try:
                exact = _Traced(self.pattern, values, context.fake_mode, context)
            except (RuntimeError, IndexError, ValueError):  # The pattern does not take such arguments.
                continue
            given = {p: x for p, x in zip(exact.parameters, arguments, strict=True) if isinstance(p, Node)}
            for match in _matches(exact.result, root, given, None):
                inside = {node for key, node in match.items() if key not in given}
                if inside.isdisjoint(given.values()) and all(
                    inside.issuperset(n.users) for n in inside - {root}
                ):
                    return arguments, inside
        return None


def as_pass(pattern: Pattern) -> GraphPass:
    return GraphPass(pattern.name, pattern._apply, pattern.after, pattern.before)


def _caller(function: Callable[..., Any]) -> Callable[..., Any]:
    """FX wants a named function, which a custom op or a partial is not."""

    def replacement(*args: Any) -> Any:
        return function(*args)

    return replacement


class _Traced:
    """A pattern's graph. Each parameter is a placeholder, or the number that it was traced with."""

    def __init__(
        self, pattern: Callable[..., Any], values: Sequence[Any], mode: FakeTensorMode, context: Context
    ) -> None:
        def apply(*tensors: torch.Tensor) -> Any:
            remaining = iter(tensors)
            return pattern(*(next(remaining) if torch.is_tensor(x) else x for x in values))

        tensors = list(filter(torch.is_tensor, values))
        traced = trace(apply, tensors, mode, context.toolchain.tracing_decompositions).graph
        placeholders = iter(traced.find_nodes(op="placeholder"))
        self.parameters = [next(placeholders) if torch.is_tensor(x) else x for x in values]
        self.numbers = [x for x in values if not torch.is_tensor(x)]
        result = traced.output_node().args[0]
        if not isinstance(result, Node) or result.op != "call_function":
            raise ValueError("a pattern must compute and return one tensor")
        self.result = result


def _matches(wanted: Any, found: Any, match: _Match, numbers: Sequence[Any] | None) -> Iterator[_Match]:
    """Each way to extend `match`. Given `numbers`, those stand for any, and other constants are not compared."""
    if isinstance(wanted, Node) and not graph.is_scalar(wanted):
        if wanted in match:
            yield from [match] if match[wanted] is found else []
        elif wanted.op == "placeholder":
            yield from [match | {wanted: found}] if graph.is_tensor(found) else []
        elif (
            isinstance(found, Node)
            and wanted.op == found.op == "call_function"
            and wanted.target is found.target
        ):
            ours, theirs = _operands(wanted), _operands(found)
            yield from _all_match(ours, theirs, match | {wanted: found}, numbers)
            if wanted.target in _COMMUTATIVE and theirs[2:] in ([], [1]):
                swapped = [theirs[1], theirs[0], *theirs[2:]]
                yield from _all_match(ours, swapped, match | {wanted: found}, numbers)
    elif isinstance(wanted, list | tuple) and (numbers is None or any(map(graph.is_tensor, wanted))):
        if isinstance(found, list | tuple) and len(wanted) == len(found):
            yield from _all_match(wanted, found, match, numbers)
    elif graph.is_tensor(found):
        return
    elif numbers is not None:
        yield {wanted: found} | match if wanted in numbers else match
    elif _constant(wanted) == _constant(found):
        yield match


def _all_match(
    wanted: Sequence[Any], found: Sequence[Any], match: _Match, numbers: Sequence[Any] | None
) -> Iterator[_Match]:
    if not wanted:
        yield match
        return
    for extended in _matches(wanted[0], found[0], match, numbers):
        yield from _all_match(wanted[1:], found[1:], extended, numbers)


def _operands(node: Node) -> list[Any]:
    return list(graph.arguments(node).values() if isinstance(node.target, OpOverload) else node.args)


def _constant(item: Any) -> Any:
    return size_of(graph.value(item)) if isinstance(item, Node) else item
