"""Ops that only move elements: each is a few copies between views."""

from collections.abc import Sequence

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.memory import View

from . import interleaved
from .integers import exact
from .iteration import elements


def along(tensor: View, axis: int, index: slice) -> View:
    return tensor[(slice(None),) * (axis % tensor.ndim) + (index,)]


def _memory_order(tensor: View) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda axis: -tensor.strides[axis])


def copy(dst: View, src: View) -> None:
    """dst = src, broadcast and converted as PyTorch does. It is free if they are the same memory."""
    if dst is src:
        return
    order = _memory_order(dst)
    dst, src = dst.permute(order), nl.broadcast_to(src, dst.shape).permute(order)
    for tile in elements([src, dst], live=2 * max(1, dst.dtype.itemsize // 4, src.dtype.itemsize // 4)):
        values = tile.load(src)
        if dst.dtype is nl.bool_ and src.dtype is not nl.bool_:
            values = exact("not_equal", values, 0, dtype=nl.bool_)
        elif src.dtype is not dst.dtype and not (src.dtype.is_float and dst.dtype.is_float):
            values = exact("convert", values, dtype=dst.dtype)
        if interleaved.is_interleaved(matrix := tile.tiling.matrices[id(dst)]):
            interleaved.store(matrix, tile.rows, tile.columns, nl.broadcast_to(values, tile.shape))
        else:
            tile.store(dst, values)


def fill(dst: View, value: float) -> None:
    dst = dst.permute(_memory_order(dst))
    for tile in elements([dst], live=2):
        tile.store(dst, nl.full(tile.shape, value, dst.dtype))


def repack(out: View, weight: View) -> None:
    """One DMA, so that the runtime can tell from the stream that the result is a mere copy."""
    nisa.dma_copy(out, weight)


def concatenate(out: View, tensors: Sequence[View], dim: int) -> None:
    start = 0
    for tensor in (each for each in tensors if each.size):
        copy(along(out, dim, nl.ds(start, tensor.shape[dim])), tensor)
        start += tensor.shape[dim]


def replace_slice(
    out: View, base: View, src: View, dim: int, start: int | None, end: int | None, step: int
) -> None:
    copy(out, base)
    span = range(out.shape[dim])[start:end:step]
    if span:
        copy(along(out, dim, slice(span.start, span[-1] + 1, step)), src)


def replace_selected(out: View, base: View, src: View, dim: int, index: int) -> None:
    copy(out, base)
    copy(out[(slice(None),) * (dim % out.ndim) + (index % out.shape[dim],)], src)


def replace_diagonal(out: View, base: View, src: View, offset: int, dim1: int, dim2: int) -> None:
    copy(out, base)
    down, across = out.strides[dim1], out.strides[dim2]
    others = [
        stride for axis, stride in enumerate(out.strides) if axis not in (dim1 % out.ndim, dim2 % out.ndim)
    ]
    start = offset * across if offset >= 0 else -offset * down
    copy(out.ap(list(zip([*others, down + across], src.shape, strict=True)), start), src)


def replace_strided(
    out: View, base: View, src: View, size: Sequence[int], stride: Sequence[int], offset: int | None
) -> None:
    copy(out, base)
    copy(out.ap(list(zip(stride, size, strict=True)), offset or 0), src)


def pad(out: View, x: View, widths: Sequence[int], value: float) -> None:
    """Widths come in pairs, from the last axis back. A negative one crops."""
    pairs = list(enumerate(zip(widths[::2], widths[1::2], strict=True), 1))
    kept = (x.shape[-axis] + min(0, before) + min(0, after) for axis, (before, after) in pairs)
    if not x.size or any(size <= 0 for size in kept):
        fill(out, value)
        return
    for axis, (before, after) in pairs:
        x = along(x, -axis, slice(max(0, -before), x.shape[-axis] - max(0, -after)))
        start, stop = max(0, before), max(0, before) + x.shape[-axis]
        fill(along(out, -axis, slice(0, start)), value)
        fill(along(out, -axis, slice(stop, None)), value)
        out = along(out, -axis, slice(start, stop))
    copy(out, x)
