"""Pooling and interpolation, and their gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from torch_neuronsim.compiler import graph

from ..tiles import pooling, resampling
from .registry import routine

aten = torch.ops.aten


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
