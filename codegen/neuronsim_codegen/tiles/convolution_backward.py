"""The gradients of a convolution. They are composed at binding, where sizes are plain and need no guards."""

from collections.abc import Sequence
from math import prod

import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine import patterns
from torch_neuronsim.machine.dtypes import DType
from torch_neuronsim.machine.memory import View

from .bands import per_axis
from .convolution import convolution, with_margins
from .copies import copy, fill
from .iteration import rows
from .matmul import matmul

Ints = Sequence[int]


def convolution_backward(
    results: Sequence[View | None],
    gradient: View,
    x: View,
    weight: View,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *,
    dtype: DType | None = None,
) -> None:
    if not gradient.size:
        for result in filter(None, results):
            fill(result, 0)
        return
    for_x, for_weight, for_bias = results
    stride, padding, dilation = (per_axis(each, x.ndim - 2) for each in (stride, padding, dilation))
    if for_x is not None:
        out, geometry = _channels_first(for_x), (x.shape[2:], stride, padding, dilation)
        spread_back = convolution(gradient, weight, [out], *geometry, groups, not transposed, dtype=dtype)
        for tile, sums in spread_back:
            tile.store(out, sums)
    if for_weight is not None:
        wide, narrow = (gradient, x) if transposed else (x, gradient)
        windows = _windows(wide, weight.shape[2:], narrow.shape[2:], stride, padding, dilation, dtype)
        _correlate(for_weight, windows, _channels_first(narrow), groups, dtype)
    if for_bias is not None:
        _sum_products(for_bias, [_channels_first(gradient)])


def _channels_first(x: View) -> View:
    return x.permute((1, 0, *range(2, x.ndim)))


def _windows(
    x: View, kernel: Ints, size: Ints, stride: Ints, padding: Ints, dilation: Ints, dtype: DType | None
) -> View:
    """A view [channel, *tap, batch, *position] of the padded images."""
    x = with_margins(x, padding, dtype or x.dtype)
    batch, channel, *steps = zip(x.strides, x.shape, strict=True)
    taps, positions = (
        [(step * factor, count) for (step, _), factor, count in zip(steps, factors, counts, strict=True)]
        for factors, counts in ((dilation, kernel), (stride, size))
    )
    return x.ap([channel, *taps, batch, *positions])


def _correlate(out: View, windows: View, images: View, groups: int, dtype: DType | None) -> None:
    """out[filter, channel, *tap] = the sum of images[filter] * windows[channel, *tap], within each group."""
    out = out.reshape((groups, out.shape[0] // groups, *out.shape[1:]))
    _, filters, channels, *kernel = out.shape
    if groups > 1 and channels == 1:
        shape = (*out.shape, *images.shape[1:])
        windows = windows.reshape((groups, 1, 1, *windows.shape[1:]))
        images = images.reshape((groups, filters, 1, *[1] * len(kernel), *images.shape[1:]))
        _sum_products(out, [nl.broadcast_to(each, shape) for each in (windows, images)])
        return
    # The sum runs over positions, which must lie on the partitions, so here the windows are written out.
    depth = prod(images.shape[1:])
    left = _reshaped(images, (groups, filters, depth), dtype)
    right = _reshaped(windows, (groups, channels * prod(kernel), depth), dtype)
    for tile, sums in matmul(left, right.permute((0, 2, 1)), [out], dtype=dtype):
        tile.store(out, sums)


def _reshaped(x: View, shape: Ints, dtype: DType | None) -> View:
    if patterns.restride(x.dims, shape) is not None:
        return x.reshape(shape)
    dense = nl.ndarray(x.shape, dtype or x.dtype, nl.hbm)
    copy(dense, x)
    return dense.reshape(shape)


def _sum_products(out: View, factors: Sequence[View]) -> None:
    """Sum the product of equally shaped tensors over the axes that `out` lacks."""
    columns = factors[0].size // out.size
    out = out.expand_dim(out.ndim).broadcast(out.ndim, columns)
    for tile in rows([*factors, out], columns, live=3):
        total = None
        for part in tile.parts():
            first, *others = map(part.load, factors)
            total = part.reduce(nl.add, nl.multiply(first, *others, nl.float32) if others else first, total)
        assert total is not None
        tile.store(out, total)
