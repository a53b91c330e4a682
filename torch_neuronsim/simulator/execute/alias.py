"""Aliases: after a copy, elements of one buffer can be read from the other instead."""

from __future__ import annotations

from typing import NamedTuple

from ...machine import patterns
from ...machine.memory import Argument, Tile, View

_FAR = 1 << 40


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
    if reshaped := _reshaped(src, dst.shape):
        return dst, reshaped
    return (reshaped, src) if (reshaped := _reshaped(dst, src.shape)) else None


def _reshaped(view: View, shape: tuple[int, ...]) -> View | None:
    """A tile's partitions only seem to lie end to end, so no axis may run on from one into the next."""
    pitch, apart = (view.pitch, _FAR) if isinstance(view.storage, Tile) else (1, 1)
    strides = patterns.restride([(size, n // pitch * apart + n % pitch) for size, n in view.dims], shape)
    if strides is None:
        return None
    return View(
        view.storage, view.dtype, shape, tuple(n // apart * pitch + n % apart for n in strides), view.offset
    )
