"""Convolution and its gradients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.iteration_space import IndexMap

from .. import expression
from ..expression import Value
from ..tiles.convolution import convolution
from ..tiles.convolution_backward import convolution_backward
from .products import not_floats
from .registry import LoweringSite, product, routine

aten = torch.ops.aten


def _all_but_channels(node: Node) -> Sequence[int]:
    return [0, *range(2, graph.value(node).dim())]


def _unfit_for_array(node: Node) -> str | None:
    has_no_channels = graph.layout(graph.first_input(node)).shape[1] == 0
    return not_floats(node) or ("it sums over nothing" if has_no_channels else None)


def _filters_last(rank: int) -> Sequence[int]:
    return [*range(1, rank), 0]


def _by_channel(vector: Value) -> Value:
    """A vector that is broadcast along axis 1 of the result, and not along its last."""
    if vector.op != ".load":
        return vector
    (load,) = vector.args
    batch, channels, *size = load.index_map.shape
    index_map = IndexMap((batch, *size, channels), (len(size) + 1, *range(len(size) + 1)))
    return replace(vector, args=(load._replace(index_map=index_map),))


def _unless(default: int, values: list[Any]) -> list[Any] | None:
    return None if all(value == default for value in values) else values


@product(
    aten.convolution.default,
    axes=_all_but_channels,
    refuse=_unfit_for_array,
    multiplied={0: None, 1: _filters_last},
)
def convolve(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[Any],
    padding: list[Any],
    dilation: list[Any],
    transposed: bool,
    output_padding: list[Any],
    groups: Any,
    *,
    site: LoweringSite,
) -> Value:
    total = expression.product(
        convolution,
        x,
        weight,
        size=list(site.index_map.shape[2:]),
        stride=_unless(1, stride),
        padding=_unless(0, padding),
        dilation=_unless(1, dilation),
        groups=None if groups == 1 else groups,
        transposed=transposed or None,
        dtype=site.narrowed,
    )
    return total if bias is None else total + _by_channel(bias)


routine(
    convolution_backward,
    aten.convolution_backward.default,
    refuse=_unfit_for_array,
    multiplied=dict.fromkeys(range(3)),
    any_storage=True,
)
