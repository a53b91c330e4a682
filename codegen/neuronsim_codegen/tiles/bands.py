"""What convolution and pooling share: the geometry of a sliding window, and the input under it.

Channels lie on the partitions. A box of outputs reads a *band* of the input, which is padded in SBUF, so that
each tap of the window is one strided view of it.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine import patterns
from torch_neuronsim.machine.dtypes import DType
from torch_neuronsim.machine.memory import View
from torch_neuronsim.machine.patterns import Dims

from .loops import ceil_div, pieces
from .matrix import Matrix

Box = tuple[range, ...]


class Axis(NamedTuple):
    """Output `o` meets input `o * stride - padding + tap * dilation`. If `transposed`, they trade places."""

    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    transposed: bool = False

    def reach(self, outputs: range, taps: range) -> range:
        """The inputs that some outputs read through some taps, padding included."""
        first, last = (tap * self.dilation - self.padding for tap in (taps[0], taps[-1]))
        if self.transposed:
            return range((outputs[0] - last) // self.stride, (outputs[-1] - first) // self.stride + 1)
        return range(outputs[0] * self.stride + first, outputs[-1] * self.stride + last + 1)

    def phases(self, outputs: range) -> list[range]:
        """The outputs in sets that use the same taps."""
        count = self.stride if self.transposed else 1
        return [outputs[phase::count] for phase in range(min(count, len(outputs)))]

    def reads(self, outputs: range, taps: range) -> list[tuple[int, range]]:
        """For outputs of one phase: each tap that they use, with the input that each meets through it."""
        step, found = 1 if self.transposed else self.stride, []
        for tap in taps:
            shift = tap * self.dilation - self.padding
            first, missed = outputs[0] * step + shift, 0
            if self.transposed:
                first, missed = divmod(outputs[0] - shift, self.stride)
            if not missed:
                found.append((tap, range(first, first + (len(outputs) - 1) * step + 1, step)))
        return found


def per_axis(values: Sequence[int], count: int) -> list[int]:
    """ATen lets one value stand for all the axes."""
    return list(values) * count if len(values) == 1 else list(values)


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def extent(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return prod(map(len, box))


def reach(axes: Sequence[Axis], outputs: Box, taps: Box) -> Box:
    return tuple(map(Axis.reach, axes, outputs, taps))


def cut(box: Box, most: int) -> list[Box]:
    """Even parts of at most so many elements, each of them one stretch of the box in row-major order."""
    if volume(box) <= most:
        return [box]
    outer, inner = box[0], box[1:]
    if volume(inner) > most:
        return [(each, *rest) for each in pieces(outer, 1) for rest in cut(inner, most)]
    count = ceil_div(len(outer), most // volume(inner))
    return [(each, *inner) for each in pieces(outer, ceil_div(len(outer), count))]


def first_part(box: Box, most: int) -> Box:
    """The largest part that `cut` can give, of the box or of any stretch of it."""
    part = []
    for span in reversed(box):
        part.append(span[: max(1, most)])
        most //= len(span)
    return tuple(reversed(part))


def stretch(box: Box, shape: Sequence[int]) -> range:
    """The flat positions of a part that `cut` gave."""
    start = sum(span.start * stride for span, stride in zip(box, patterns.dense_strides(shape), strict=True))
    return range(start, start + volume(box))


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """The index that picks one box from a tile that holds another."""
    return tuple(
        slice(span[0] - enclosing.start, span[-1] + 1 - enclosing.start, span.step)
        for span, enclosing in zip(inner, outer, strict=True)
    )


def tap_boxes(axes: Sequence[Axis], outputs: Box, taps: Box) -> list[tuple[tuple[int, ...], Box]]:
    """Each tap that outputs of one phase use, with the inputs that they meet through it."""
    pairs = itertools.product(*map(Axis.reads, axes, outputs, taps))
    return [(tuple(tap for tap, _ in each), tuple(span for _, span in each)) for each in pairs]


class Planes(NamedTuple):
    """An HBM tensor as a list of planes, which go to the partitions. `dims` are the axes of one plane."""

    tensor: View
    plane_dims: Dims
    dims: Dims

    @classmethod
    def of(cls, tensor: View, rank: int) -> Planes:
        return cls(tensor, tensor.dims[:-rank], tensor.dims[-rank:])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size, _ in self.dims)

    def present(self, box: Box) -> Box:
        """The part of a box that is not padding."""
        return tuple(
            range(max(0, span.start), min(size, span.stop))
            for span, size in zip(box, self.shape, strict=True)
        )

    def matrix(self, box: Box) -> Matrix:
        """Planes by the elements of a box."""
        strides = [stride for _, stride in self.dims]
        start = sum(span.start * stride for span, stride in zip(box, strides, strict=True))
        columns = patterns.coalesce(zip(extent(box), strides, strict=True))
        return Matrix(self.tensor.ap([], start), patterns.coalesce(self.plane_dims), columns)

    def locate(self, plane: int, box: Box) -> tuple[Hashable, int]:
        """For `shared`: bands with equal keys differ only by their offsets."""
        matrix = self.matrix(box)
        phase, offset = matrix.locate(plane, 0)
        margins = [
            (len(span), len(inside), inside.start - span.start)
            for span, inside in zip(box, self.present(box), strict=True)
        ]
        return (phase, *margins), matrix.tensor.offset + offset

    def load(self, planes: range, box: Box, dtype: DType, fill: float = 0) -> View:
        """band[p % 128, p // 128, *position], with `fill` outside the tensor."""
        inside = self.present(box)
        if not volume(inside):
            lanes = pieces(planes, nl.tile_size.pmax)
            return nl.full((len(lanes[0]), len(lanes), *extent(box)), fill, dtype)
        dense = self.matrix(inside).load_folded(planes, range(volume(inside)), dtype)
        return padded(dense.reshape((*dense.shape[:2], *extent(inside))), inside, box, fill)


def padded(tile: View, inside: Box, box: Box, fill: float) -> View:
    """A tile whose last axes hold `inside`, grown to `box`. A DMA would take a descriptor for every row."""
    if inside == box:
        return tile
    band = nl.full((*tile.shape[:2], *extent(box)), fill, tile.dtype)
    # An instruction takes four free axes at most.
    for index in range(tile.shape[1]) if len(box) > 3 else [slice(None)]:
        nisa.tensor_copy(band[(slice(None), index, *within(inside, box))], tile[:, index])
    return band
