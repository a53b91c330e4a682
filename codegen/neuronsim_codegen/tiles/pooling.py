"""Pooling, and its gradients."""

from collections.abc import Sequence

import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.memory import View

from . import separable, stencils
from .bands import Axis, per_axis
from .separable import Stencils

Ints = Sequence[int]
Pair = Sequence[View | None]


def _sliding(
    x: View, pooled: View, options: Sequence[Ints], divisor: int | None = 1, with_padding: bool = False
) -> Stencils:
    kernel, stride, *rest = options
    rank = len(kernel)
    axes = map(Axis, *(per_axis(each, rank) for each in (kernel, stride or kernel, *rest)))
    divisors = [divisor, *[divisor and 1] * (rank - 1)]
    return [
        stencils.windows(*each, with_padding)
        for each in zip(x.shape[-rank:], pooled.shape[-rank:], axes, divisors, strict=True)
    ]


def _adaptive(x: View, pooled: View, rank: int, averaged: bool) -> Stencils:
    sizes = zip(x.shape[-rank:], pooled.shape[-rank:], strict=True)
    return [stencils.adaptive(*each, averaged) for each in sizes]


def _maximum(results: Pair, x: View, windows: Stencils) -> None:
    out, indices = results
    if indices is not None:
        separable.select(out, indices, x, windows)
    elif out is not None:
        separable.apply(out, x, windows, nl.maximum)


def _either(results: Pair) -> View:
    return next(filter(None, results))


def max_pool(results: Pair, x: View, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> None:
    _maximum(results, x, _sliding(x, _either(results), (kernel, stride, padding, dilation)))


def adaptive_max_pool(results: Pair, x: View, size: Ints) -> None:
    _maximum(results, x, _adaptive(x, _either(results), len(size), averaged=False))


def max_pool_backward(
    out: View,
    gradient: View,
    x: View,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    indices: View,
) -> None:
    separable.select_backward(
        out, gradient, indices, _sliding(x, gradient, (kernel, stride, padding, dilation))
    )


def adaptive_max_pool2d_backward(out: View, gradient: View, x: View, indices: View) -> None:
    separable.select_backward(out, gradient, indices, _adaptive(x, gradient, 2, averaged=False))


def adaptive_max_pool3d_backward(out: View, gradient: View, x: View, indices: View) -> None:
    separable.select_backward(out, gradient, indices, _adaptive(x, gradient, 3, averaged=False))


def avg_pool(
    out: View,
    x: View,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    with_padding: bool,
    divisor: int | None,
) -> None:
    separable.apply(out, x, _sliding(x, out, (kernel, stride, padding), divisor, with_padding))


def avg_pool_backward(
    out: View,
    gradient: View,
    x: View,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    with_padding: bool,
    divisor: int | None,
) -> None:
    separable.apply_backward(
        out, gradient, _sliding(x, gradient, (kernel, stride, padding), divisor, with_padding)
    )


def adaptive_avg_pool(out: View, x: View, size: Ints) -> None:
    separable.apply(out, x, _adaptive(x, out, len(size), averaged=True))


def adaptive_avg_pool_backward(out: View, gradient: View) -> None:
    # Axes that keep their size need no pooling, whether or not they are among the pooled ones.
    kept = next((axis for axis, size in enumerate(out.shape) if size != gradient.shape[axis]), out.ndim - 1)
    separable.apply_backward(out, gradient, _adaptive(out, gradient, out.ndim - kept, averaged=True))
