"""Memories, the buffers in them, and the views by which instructions reach buffers."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from . import patterns
from .dtypes import DType
from .errors import ProgramError


class Memory(enum.StrEnum):
    SBUF = "sbuf"
    PSUM = "psum"
    HBM = "hbm"


@dataclass(eq=False, slots=True)
class Tile:
    """The same `partition_bytes` in each of the first `partitions` of SBUF or PSUM.

    A `resident` tile belongs to the program, and keeps its address and its values from block to block.
    """

    memory: Memory
    partitions: int
    partition_bytes: int
    address: int | None = None
    resident: bool = False


@dataclass(eq=False, slots=True)
class Argument:
    """A stretch of HBM. Each call of a block gives its base, by `position`."""

    position: int
    dtype: DType
    memory: Memory = Memory.HBM


Index = int | slice


@dataclass(slots=True)
class View:
    """A strided pattern over a buffer, counted in elements of `dtype`.

    On chip the first axis runs over partitions, and offsets count as if the tile were dense.
    """

    buffer: Tile | Argument
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def memory(self) -> Memory:
        return self.buffer.memory

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def free_size(self) -> int:
        """Elements in each partition."""
        return prod(self.shape[1:])

    @property
    def dims(self) -> patterns.Dims:
        return tuple(zip(self.shape, self.strides, strict=True))

    @property
    def pitch(self) -> int:
        """Elements from one partition of the tile to the next."""
        assert isinstance(self.buffer, Tile)
        return self.buffer.partition_bytes // self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements of one partition, or all of them in HBM, lie side by side."""
        merged = patterns.coalesce(self.dims[self.memory is not Memory.HBM :])
        return not merged or (len(merged) == 1 and merged[0][1] == 1)

    def byte_range(self) -> tuple[int, int]:
        """Bounds of the bytes touched: from the argument's base, or within a partition of the tile."""
        if isinstance(self.buffer, Argument):
            start, length = self.offset, patterns.span(self.shape, self.strides)
        else:
            start, length = self.offset % self.pitch, patterns.span(self.shape[1:], self.strides[1:])
        return start * self.dtype.itemsize, (start + length) * self.dtype.itemsize

    def __getitem__(self, key: Index | tuple[Index, ...]) -> View:
        indices = key if isinstance(key, tuple) else (key,)
        if len(indices) > len(self.shape):
            raise ProgramError(f"{len(indices)} indices given for a tensor of shape {self.shape}")
        shape, strides, offset = [], [], self.offset
        for axis, index in enumerate(indices):
            size, stride = self.shape[axis], self.strides[axis]
            if isinstance(index, slice):
                start, stop, step = index.start or 0, size if index.stop is None else index.stop, index.step
            else:
                start, stop, step = index, index + 1, None
            if not 0 <= start <= stop <= size or (step is not None and step < 1):
                raise ProgramError(f"index {index} is out of bounds for axis {axis} of shape {self.shape}")
            offset += start * stride
            if step is not None:
                shape.append(-((start - stop) // step))
                strides.append(stride * step)
            elif isinstance(index, slice) or (axis == 0 and isinstance(self.buffer, Tile)):
                shape.append(stop - start)
                strides.append(stride)
        rest = len(indices)
        return View(
            self.buffer, self.dtype, (*shape, *self.shape[rest:]), (*strides, *self.strides[rest:]), offset
        )

    def ap(self, pattern: Sequence[Sequence[int]], offset: int = 0) -> View:
        """An explicit access pattern of [stride, size] pairs, starting `offset` past this view."""
        shape, strides = tuple(size for _, size in pattern), tuple(stride for stride, _ in pattern)
        return View(self.buffer, self.dtype, shape, strides, self.offset + offset)

    def reshape(self, shape: Sequence[int]) -> View:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        kept = int(isinstance(self.buffer, Tile))
        strides = patterns.restride(self.dims[kept:], shape[kept:])
        if strides is None or shape[:kept] != self.shape[:kept]:
            raise ProgramError(f"shape {self.shape} with strides {self.strides} cannot be viewed as {shape}")
        return View(self.buffer, self.dtype, shape, self.strides[:kept] + strides, self.offset)

    def permute(self, dims: Sequence[int]) -> View:
        return self.ap([(self.strides[axis], self.shape[axis]) for axis in dims])

    def expand_dim(self, dim: int) -> View:
        shape, strides = self.shape, self.strides
        return View(
            self.buffer,
            self.dtype,
            (*shape[:dim], 1, *shape[dim:]),
            (*strides[:dim], 0, *strides[dim:]),
            self.offset,
        )

    def broadcast(self, dim: int, size: int) -> View:
        if self.shape[dim] == size:
            return self
        if self.shape[dim] != 1:
            raise ProgramError(f"axis {dim} of shape {self.shape} cannot be broadcast to {size}")
        return self.ap([(0, size) if axis == dim else (s, n) for axis, (n, s) in enumerate(self.dims)])

    def view(self, dtype: DType) -> View:
        """The same bytes as another dtype. The last axis grows or shrinks to match."""
        old, new = self.dtype.itemsize, dtype.itemsize
        if old == new:
            return View(self.buffer, dtype, self.shape, self.strides, self.offset)
        scaled = [n * old for n in (self.offset, self.shape[-1], *self.strides[:-1])]
        if (self.shape[-1] > 1 and self.strides[-1] != 1) or any(n % new for n in scaled):
            raise ProgramError(f"{self.dtype} with strides {self.strides} cannot be viewed as {dtype}")
        offset, last, *strides = (n // new for n in scaled)
        return View(self.buffer, dtype, (*self.shape[:-1], last), (*strides, 1), offset)

    def vector_select(self, dim: int, index: View) -> Rows:
        """The rows of this HBM tensor that a [P, 1] tile names, for an indirect DMA."""
        if dim != 0:
            raise ProgramError(f"an indirect DMA selects along axis 0, not {dim}; permute the tensor first")
        return Rows(self, index)

    def __repr__(self) -> str:
        if isinstance(self.buffer, Argument):
            place = f"hbm{self.buffer.position}+{self.offset}"
        else:
            partition, address = self.offset // self.pitch, self.buffer.address
            start = "?" if address is None else address + self.byte_range()[0]
            place = f"{self.memory}@{start}" + (f",p{partition}" if partition else "")
        strides = "" if self.is_contiguous else f"/{list(self.strides)}"
        return f"{place}:{self.dtype}{list(self.shape)}{strides}"


@dataclass(frozen=True)
class Rows:
    table: View
    index: View


def new_tile(shape: Sequence[int], dtype: DType, memory: Memory) -> View:
    shape = tuple(shape) if len(shape) > 1 else (shape[0], 1)
    tile = Tile(memory, shape[0], prod(shape[1:]) * dtype.itemsize)
    return View(tile, dtype, shape, patterns.dense_strides(shape))
