"""The decorators that enter a rule in the lowering table.

A rule takes as many of its op's arguments as it names, with tensors as `Value`s. By keyword it may also ask
for any attribute of `LoweringSite`, or for `site` itself.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch.fx import Node

from torch_neuronsim._torch import schema
from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.context import Context
from torch_neuronsim.compiler.iteration_space import IndexMap
from torch_neuronsim.compiler.lowering import Kind, Lowering
from torch_neuronsim.compiler.sizes import Size
from torch_neuronsim.machine.dtypes import FLOAT8, FROM_TORCH, DType, float32

from ..expression import Value, constant

LOWERINGS: list[Lowering] = []

_Rule = TypeVar("_Rule", bound=Callable[..., Any])
Promotion = Literal["result", "common", "none"]


@dataclass(frozen=True)
class LoweringSite:
    """The node that a rule is lowering, and its place in the kernel. `columns` is the length of a row."""

    node: Node
    index_map: IndexMap
    columns: Size
    context: Context

    @property
    def site(self) -> "LoweringSite":
        return self

    @property
    def dtype(self) -> DType:
        """That of the first result. An fp8 one is computed as float32, and the emitter rounds it."""
        dtype = graph.tensors_of(self.node)[0].dtype
        return float32 if dtype in FLOAT8 else FROM_TORCH[dtype]

    @property
    def narrowed(self) -> DType | None:
        """The dtype in which auto-cast has the Tensor engine multiply."""
        return self.context.multiplied_as.get(self.node)


@functools.cache
def parameters(rule: Callable[..., Any]) -> tuple[list[str], list[str]]:
    """The names of a rule's positional parameters, and of its keyword-only ones."""
    every = inspect.signature(rule).parameters.values()
    positional = [p.name for p in every if p.kind is p.POSITIONAL_OR_KEYWORD]
    return positional, [p.name for p in every if p.kind is p.KEYWORD_ONLY]


def _fusible(kind: Kind, ops: Sequence[Any], promote: Promotion, **fields: Any) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        @functools.wraps(rule)
        def lower(site: LoweringSite, given: dict[str, Any]) -> Any:
            positional, keywords = parameters(rule)
            operands = _promoted(site, given, promote)[: len(positional)]
            return rule(*operands, **{name: getattr(site, name) for name in keywords})

        LOWERINGS.extend(Lowering(op, lower, kind, **fields) for op in ops)
        return rule

    return register


def _promoted(site: LoweringSite, given: dict[str, Any], promote: Promotion) -> list[Any]:
    """Tensors and Scalars in the dtype that the op computes in. Floats need no cast: the lanes widen them."""
    if promote == "none":
        return list(given.values())
    dtype = site.dtype
    if promote == "common":
        operands = (graph.value(x) if isinstance(x, Node) else x for x in site.node.args[:2])
        dtype = FROM_TORCH[torch.result_type(*(_plain(x) for x in operands))]
    widened = dtype is float32 or (dtype.is_float and promote == "result")

    def convert(item: Any, formal: Any) -> Any:
        is_numeric = any(kind in str(formal.type) for kind in ("Tensor", "number"))
        if item is None or formal.name == "condition" or not is_numeric:
            return item
        if not isinstance(item, Value):
            return constant(item, float32 if widened else dtype)
        return item if widened and item.dtype.is_float else item.to(dtype)

    return [convert(*pair) for pair in zip(given.values(), schema(site.node.target).arguments, strict=True)]  # type: ignore[arg-type]


def _plain(operand: Any) -> Any:
    """A number of the same type, for a symbolic one: asking about its dtype must not guard on its value."""
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(operand), operand)


def pointwise(*ops: Any, promote: Promotion = "result", **fields: Any) -> Callable[[_Rule], _Rule]:
    """Operands come in the result's dtype, in their `common` one as for a comparison, or as they are.

    Only `common` rounds a scalar to a 16-bit float, as eager does for a sum and does not for a product.
    """
    return _fusible(Kind.POINTWISE, ops, promote, **fields)


def reduction(*ops: Any, axes: Callable[[Node], Sequence[int]], **fields: Any) -> Callable[[_Rule], _Rule]:
    return _fusible(Kind.REDUCTION, ops, "none", axes=axes, **{"refuse": over_nothing} | fields)


def product(*ops: Any, axes: Callable[[Node], Sequence[int]], **fields: Any) -> Callable[[_Rule], _Rule]:
    return _fusible(Kind.PRODUCT, ops, "none", axes=axes, **fields)


def routine(rule: Callable[..., None], *ops: Any, **fields: Any) -> None:
    """Ops that are one call of a tile routine. See `Lowering`."""
    LOWERINGS.extend(Lowering(op, rule, **fields) for op in ops)


def over_nothing(node: Node) -> str | None:
    is_empty = graph.is_empty(graph.value(graph.first_input(node)))
    has_results = not all(map(graph.is_empty, graph.tensors_of(node)))
    return "it reduces an empty tensor" if is_empty and has_results else None
