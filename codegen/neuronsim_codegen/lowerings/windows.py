"""Ops that slide a window over images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.frames import Frame

from .. import expression
from ..expression import Value
from ..tiles import pooling, resampling
from ..tiles.convolution import convolution
from ..tiles.convolution_backward import convolution_backward
from .registry import Site, product, routine

aten = torch.ops.aten


def _all_but_channels(node: Node) -> Sequence[int]:
    return [0, *range(2, graph.value(node).dim())]


def _unfit_for_array(node: Node) -> str | None:
    if not graph.value(graph.first_input(node)).is_floating_point():
        return "the Tensor engine takes no integers"
    return "it sums over nothing" if graph.layout(graph.first_input(node)).shape[1] == 0 else None


def _filters_last(rank: int) -> Sequence[int]:
    return [*range(1, rank), 0]


def _by_channel(vector: Value) -> Value:
    """A vector that is broadcast along axis 1 of the result, and not along its last."""
    if vector.op != ".load":
        return vector
    (load,) = vector.args
    batch, channels, *size = load.frame.shape
    frame = Frame((batch, *size, channels), (len(size) + 1, *range(len(size) + 1)))
    return replace(vector, args=(load._replace(frame=frame),))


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
    site: Site,
) -> Value:
    total = expression.product(
        convolution,
        x,
        weight,
        size=list(site.frame.shape[2:]),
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


def _unfit_for_lanes(node: Node) -> str | None:
    """For ops that only pick elements. The lanes hold short integers exactly."""
    x = graph.value(graph.first_input(node))
    if not x.is_floating_point() and x.dtype.itemsize > 2:
        return f"Vector's fp32 lanes cannot hold every {x.dtype}"
    return _abbreviated(node)


def _unfit_for_sums(node: Node) -> str | None:
    if not graph.value(graph.first_input(node)).is_floating_point():
        return "it averages integers"
    return _abbreviated(node)


def _abbreviated(node: Node) -> str | None:
    kernel = graph.arguments(node).get("kernel_size")
    return "one size stands for all the window's axes" if kernel and len(kernel) == 1 else None


_PICKING = {
    pooling.max_pool: (aten.max_pool2d_with_indices, aten.max_pool3d_with_indices),
    pooling.adaptive_max_pool: (aten.adaptive_max_pool2d, aten.adaptive_max_pool3d),
    resampling.nearest: (aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d),
    resampling.nearest_exact: (
        aten._upsample_nearest_exact1d,
        aten._upsample_nearest_exact2d,
        aten._upsample_nearest_exact3d,
    ),
}
_SUMMING = {
    pooling.max_pool_backward: (aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward),
    pooling.adaptive_max_pool2d_backward: (aten.adaptive_max_pool2d_backward,),
    pooling.adaptive_max_pool3d_backward: (aten.adaptive_max_pool3d_backward,),
    pooling.avg_pool: (aten.avg_pool2d, aten.avg_pool3d),
    pooling.avg_pool_backward: (aten.avg_pool2d_backward, aten.avg_pool3d_backward),
    pooling.adaptive_avg_pool: (aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d),
    pooling.adaptive_avg_pool_backward: (
        aten._adaptive_avg_pool2d_backward,
        aten._adaptive_avg_pool3d_backward,
    ),
    resampling.nearest_backward: (
        aten.upsample_nearest1d_backward,
        aten.upsample_nearest2d_backward,
        aten.upsample_nearest3d_backward,
    ),
    resampling.nearest_exact_backward: (
        aten._upsample_nearest_exact1d_backward,
        aten._upsample_nearest_exact2d_backward,
        aten._upsample_nearest_exact3d_backward,
    ),
    resampling.linear: (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d),
    resampling.linear_backward: (
        aten.upsample_linear1d_backward,
        aten.upsample_bilinear2d_backward,
        aten.upsample_trilinear3d_backward,
    ),
    resampling.cubic: (aten.upsample_bicubic2d,),
    resampling.cubic_backward: (aten.upsample_bicubic2d_backward,),
    resampling.smooth_linear: (aten._upsample_bilinear2d_aa,),
    resampling.smooth_linear_backward: (aten._upsample_bilinear2d_aa_backward,),
    resampling.smooth_cubic: (aten._upsample_bicubic2d_aa,),
    resampling.smooth_cubic_backward: (aten._upsample_bicubic2d_aa_backward,),
}


def _register(table: dict[Any, Any], refuse: Callable[[Node], str | None]) -> None:
    for rule, ops in table.items():
        routine(rule, *(op.default for op in ops), refuse=refuse, any_storage=True)


_register(_PICKING, _unfit_for_lanes)
_register(_SUMMING, _unfit_for_sums)
