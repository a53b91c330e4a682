"""What a copy establishes: that elements of one buffer can be read from another instead."""

from __future__ import annotations

from typing import NamedTuple

from . import patterns
from .memory import Argument, Tile, View


class Alias(NamedTuple):
    """Elements of one buffer that equal elements of another: axes are (size, stride here, stride there)."""

    offset: int
    source_offset: int
    axes: tuple[tuple[int, int, int], ...]

    @classmethod
    def of_copy(cls, dst: View, src: View) -> Alias | None:
        if (pair := same_shape(dst, src)) is None:
            return None
        dst, src = pair
        axes: list[tuple[int, int, int]] = []
        for stride, there, size in sorted(
            zip(dst.strides, src.strides, dst.shape, strict=True), reverse=True
        ):
            if axes and axes[-1][1:] == (size * stride, size * there):
                axes[-1] = (axes[-1][0] * size, stride, there)
            elif size > 1:
                axes.append((size, stride, there))
        return cls(dst.offset, src.offset, tuple(axes)) if all(axis[1] for axis in axes) else None

    def read(self, view: View, source: Tile | Argument) -> View | None:
        """The same elements in the source, if the alias covers them all and they form a pattern there."""
        reach = [0] * len(self.axes)
        mapped = []
        for count, distance in ((2, view.offset - self.offset), *zip(view.shape, view.strides, strict=True)):
            there = 0
            if count > 1:
                if distance < 0:
                    return None
                for axis, (_, stride, source_stride) in enumerate(self.axes):
                    steps, distance = divmod(distance, stride)
                    reach[axis] += steps * (count - 1)
                    there += steps * source_stride
                if distance:
                    return None
            mapped.append(there)
        if any(last >= axis[0] for last, axis in zip(reach, self.axes, strict=True)):
            return None
        return View(source, view.dtype, view.shape, tuple(mapped[1:]), self.source_offset + mapped[0])


def same_shape(dst: View, src: View) -> tuple[View, View] | None:
    """The two ends of a copy, with one given the other's shape."""
    if dst.shape == src.shape:
        return dst, src
    if (strides := patterns.restride(src.dims, dst.shape)) is not None:
        return dst, View(src.buffer, src.dtype, dst.shape, strides, src.offset)
    if (strides := patterns.restride(dst.dims, src.shape)) is not None:
        return View(dst.buffer, dst.dtype, src.shape, strides, dst.offset), src
    return None
