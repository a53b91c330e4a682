"""Ops on the Tensor engine."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from torch_neuronsim._torch import schema
from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.lowering import Kind, Lowering
from torch_neuronsim.machine.dtypes import DType

from .. import expression, tiles
from ..expression import Value
from .registry import LoweringSite, product

aten = torch.ops.aten


def _as_right(rank: int) -> Sequence[int]:
    return range(rank)


def _as_left(rank: int) -> Sequence[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def not_floats(node: Node) -> str | None:
    is_float = graph.value(graph.first_input(node)).is_floating_point()
    return None if is_float else "the Tensor engine takes no integers"


def _unfit_for_array(node: Node) -> str | None:
    is_empty = any(graph.is_empty(graph.value(x)) for x in graph.tensor_arguments(node))
    return not_floats(node) or ("it sums over nothing" if is_empty else None)


def _last(_: Node) -> Sequence[int]:
    return [-1]


@product(
    aten.mm.default,
    aten.bmm.default,
    axes=_last,
    refuse=_unfit_for_array,
    multiplied={0: _as_left, 1: _as_right},
)
def mm(a: Value, b: Value, *, narrowed: DType | None) -> Value:
    return expression.product(tiles.matmul, a, b, dtype=narrowed)


@product(aten.addmm.default, axes=_last, refuse=_unfit_for_array, multiplied={1: _as_left, 2: _as_right})
def addmm(bias: Value, a: Value, b: Value, beta: Any, alpha: Any, *, narrowed: DType | None) -> Value:
    total = mm(a, b, narrowed=narrowed)
    total = total if alpha == 1 else total * alpha
    return total if beta == 0 else total + (bias if beta == 1 else bias * beta)


def product_lowering(op: Any, routine: Callable[..., Any]) -> Lowering:
    """For an op that takes only tensors, and whose routine yields its result as `tiles.matmul` does.

    The pointwise ops that follow it join its kernel.
    """

    def rule(site: LoweringSite, given: dict[str, Any]) -> Value:
        return expression.product(routine, *given.values(), dtype=site.narrowed)

    return Lowering(
        op, rule, Kind.PRODUCT, axes=_last, multiplied=dict.fromkeys(range(len(schema(op).arguments)))
    )
