"""Arithmetic on strided access patterns: lists of (size, stride), outermost first."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod

Dims = tuple[tuple[int, int], ...]


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first that a pattern touches to just past its last."""
    if 0 in shape:
        return 0
    return 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])


def coalesce(dims: Iterable[tuple[int, int]]) -> Dims:
    """The shortest pattern that visits the same elements in the same order."""
    merged: list[tuple[int, int]] = []
    for size, stride in dims:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        else:
            merged.append((size, stride))
    return tuple(merged)


def footprint(dims: Iterable[tuple[int, int]]) -> Dims:
    """A short pattern that visits the same elements, in any order. The rows of an indirect table often overlap."""
    merged: list[tuple[int, int]] = []
    for size, stride in sorted((dim for dim in dims if dim[0] != 1), key=lambda dim: dim[1]):
        extent, step = merged[-1] if merged else (0, 0)
        if size and extent and step and stride % step == 0 and stride <= extent * step:
            merged[-1] = (extent + (size - 1) * stride // step, step)
        else:
            merged.append((size, stride))
    return tuple(reversed(merged))


def restride(dims: Iterable[tuple[int, int]], shape: Sequence[int]) -> tuple[int, ...] | None:
    """Strides that give the pattern's elements a new shape, or None if there are none."""
    left = list(coalesce(dims))
    strides = []
    for size in reversed(shape):
        if size == 1:
            strides.append(0)
            continue
        if not left or left[-1][0] % size:
            return None
        extent, stride = left.pop()
        strides.append(stride)
        if extent > size:
            left.append((extent // size, stride * size))
    return None if left else tuple(reversed(strides))


def split(dims: Dims, inner: int) -> tuple[Dims, Dims] | None:
    """Cut a pattern into rows of `inner` elements: the dims across rows, and those within one.

    A cut through the outermost dim need not divide it, and then the last row is short.
    """
    outer, within = list(dims), []
    while inner > 1 and outer:
        size, stride = outer.pop()
        if inner % size == 0:
            within.append((size, stride))
            inner //= size
        elif size % inner == 0 or (not outer and size > inner):
            within.append((inner, stride))
            outer.append((-(-size // inner), stride * inner))
            inner = 1
        else:
            return None
    return (tuple(outer), tuple(reversed(within))) if inner == 1 else None


def boxes(dims: Dims, start: int, stop: int) -> Iterator[tuple[int, int, Dims]]:
    """Cover positions start..stop of a pattern with whole patterns: (count, offset, dims) each."""
    if len(dims) <= 1:
        stride = dims[0][1] if dims else 0
        yield stop - start, start * stride, ((stop - start, stride),)
        return
    stride, rest = dims[0][1], dims[1:]
    inner = prod(size for size, _ in rest)
    while start < stop:
        index, within = divmod(start, inner)
        if within == 0 and stop - start >= inner:
            whole = (stop - start) // inner
            yield whole * inner, index * stride, ((whole, stride), *rest)
            start += whole * inner
        else:
            end = min(inner, within + stop - start)
            for count, offset, box in boxes(rest, within, end):
                yield count, index * stride + offset, box
            start += end - within
