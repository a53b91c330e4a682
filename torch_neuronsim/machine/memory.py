"""Memories, the buffers in them, and the views by which instructions reach buffers."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from types import EllipsisType
from typing import Any, NoReturn

from . import dtypes, emission, indexing, patterns
from .dtypes import DType
from .errors import ProgramError


class Memory(enum.StrEnum):
    SBUF = "sbuf"
    PSUM = "psum"
    HBM = "hbm"


class MemoryRegion(enum.StrEnum):
    """A memory as kernels name it. Each program of a grid has its own tensors, but for those in `shared_hbm`."""

    sbuf = "sbuf"
    psum = "psum"
    private_hbm = "private_hbm"
    shared_hbm = "shared_hbm"


@dataclass(eq=False, slots=True)
class Tile:
    """The same `partition_bytes` in each of the first `partitions` of SBUF or PSUM.

    A `resident` tile belongs to the program, and keeps its address and its values from block to block.
    A `pinned` one has the address that its author gave it.
    """

    memory: Memory
    partitions: int
    partition_bytes: int
    address: int | None = None
    resident: bool = False
    pinned: bool = False
    name: str = ""


@dataclass(eq=False, slots=True)
class Argument:
    """A stretch of HBM. Each call of a block gives its base, by `position`."""

    position: int
    dtype: DType
    memory: Memory = Memory.HBM
    name: str = ""
    shared: bool = True


# `slice` is also the name of one of View's methods.
Span = slice
Index = int | Span | EllipsisType


@functools.lru_cache(maxsize=4096)
def _free_span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return patterns.span(shape[1:], strides[1:])


@dataclass(slots=True)
class View:
    """A strided pattern over a buffer, counted in elements of `dtype`.

    On chip the first axis runs over partitions, and offsets count as if the tile were dense.
    """

    storage: Tile | Argument
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def memory(self) -> Memory:
        return self.storage.memory

    @property
    def buffer(self) -> MemoryRegion:
        if isinstance(self.storage, Tile):
            return MemoryRegion(self.memory)
        return MemoryRegion.shared_hbm if self.storage.shared else MemoryRegion.private_hbm

    @property
    def name(self) -> str:
        return self.storage.name

    @property
    def base_tensor(self) -> View:
        """AWS's library asks this of its own views, and in its MX experts also of plain tensors."""
        return self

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
        assert isinstance(self.storage, Tile)
        return self.storage.partition_bytes // self.dtype.itemsize

    def is_indirect(self) -> bool:
        return False

    def get_pattern(self) -> list[list[int]]:
        return [[stride, size] for size, stride in self.dims]

    def is_contiguous(self) -> bool:
        """Whether the elements of one partition, or all of them in HBM, lie side by side."""
        merged = patterns.coalesce(self.dims[self.memory is not Memory.HBM :])
        return not merged or (len(merged) == 1 and merged[0][1] == 1)

    def repeats(self) -> bool:
        """Whether an axis of stride 0 comes to the same elements again."""
        return 0 in self.strides and any(size > 1 and not stride for size, stride in self.dims)

    def footprint(self) -> View:
        """The same elements of a tensor in HBM in another order, with overlapping axes joined."""
        return self.ap([(stride, size) for size, stride in patterns.footprint(self.dims)])

    def byte_range(self) -> tuple[int, int]:
        """Bounds of the bytes touched: from the argument's base, or within a partition of the tile."""
        buffer, itemsize = self.storage, self.dtype.itemsize
        if isinstance(buffer, Argument):
            start, length = self.offset, patterns.span(self.shape, self.strides)
        else:
            start, length = (
                self.offset % (buffer.partition_bytes // itemsize),
                _free_span(self.shape, self.strides),
            )
        return start * itemsize, (start + length) * itemsize

    def __getitem__(self, key: Index | tuple[Index, ...]) -> View:
        """A tile keeps at least two axes, and a tensor in HBM one."""
        view = self._indexed(key if isinstance(key, tuple) else (key,))
        if len(view.shape) < 2 and (not view.shape or isinstance(self.storage, Tile)):
            view.shape, view.strides = (*view.shape, 1), (*view.strides, 1)
        return view

    def _indexed(self, indices: tuple[Index, ...]) -> View:
        if len(indices) > len(self.shape):
            return self._normalized_index(indices)
        shape, strides, offset = [], [], self.offset
        for axis, index in enumerate(indices):
            size, stride = self.shape[axis], self.strides[axis]
            if isinstance(index, Span):
                start, stop, step = index.start or 0, size if index.stop is None else index.stop, index.step
            elif type(index) is int:
                start, stop, step = index, index + 1, None
            else:
                return self._normalized_index(indices)
            if not 0 <= start <= stop <= size or (step is not None and step < 1):
                return self._normalized_index(indices)
            offset += start * stride
            if step is not None:
                shape.append(-((start - stop) // step))
                strides.append(stride * step)
            elif isinstance(index, Span) or (axis == 0 and isinstance(self.storage, Tile)):
                shape.append(stop - start)
                strides.append(stride)
        rest = len(indices)
        return View(
            self.storage, self.dtype, (*shape, *self.shape[rest:]), (*strides, *self.strides[rest:]), offset
        )

    def _normalized_index(self, indices: tuple[Index, ...]) -> View:
        return self._indexed(indexing.plain_indices(indices, self.shape))

    def __setitem__(self, key: Index | tuple[Index, ...], value: View | float) -> None:
        emission.current().assign(self[key], value)

    def slice(self, dim: int, start: int, end: int, step: int = 1) -> View:
        return self[(Span(None),) * self._axis(dim) + (Span(start, end, step),)]

    def select(self, dim: int, index: int | View) -> Any:
        """One position along an axis, which goes. A [1, 1] tile gives the position at run time."""
        dim = self._axis(dim)
        if isinstance(index := getattr(index, "tile", index), View):
            rows = self.ap(self.select(dim, 0).get_pattern(), scalar_offset=index, indirect_dim=dim)
            return Rows(rows.table[: self.shape[dim]], index, None)
        return self._indexed((Span(None),) * dim + (index,))

    def vector_select(self, dim: int, vector_offset: View) -> Rows:
        """The rows of this HBM tensor that a [P, 1] tile names, for an indirect DMA."""
        if dim != 0:
            raise ProgramError(f"an indirect DMA selects along axis 0, not {dim}; permute the tensor first")
        return Rows(self, vector_offset, vector_offset.shape[0])

    def indirect(self, index: View, num_elem: int | None = None) -> NoReturn:
        raise ProgramError("indexed operands of compute instructions are not simulated; use nisa.nc_n_gather")

    def ap(
        self,
        pattern: Sequence[Sequence[int]],
        offset: int | None = None,
        scalar_offset: View | None = None,
        vector_offset: View | None = None,
        indirect_dim: int = 0,
        dtype: DType | None = None,
    ) -> Any:
        """An explicit access pattern of [stride, size] pairs, starting `offset` past this view.

        A tile of offsets moves it at run time by so many steps along `indirect_dim`: the whole of it
        (`scalar_offset`), or each row in place of the first pair's stride (`vector_offset`). It may pass the end
        of that axis, but not that of the tensor.
        """
        strides, shape = zip(*pattern, strict=True) if pattern else ((), ())
        dtype = dtype and dtypes.named(dtype)
        start = self.offset if dtype is None else self.offset * self.dtype.itemsize // dtype.itemsize
        view = View(self.storage, dtype or self.dtype, shape, strides, start + (offset or 0))
        if isinstance(self.storage, Tile) and shape and shape[0] > 1 and strides[0] != view.pitch:
            view = self._as_if_whole(view, offset or 0)
        # A register gives the tile that holds it.
        scalar_offset = getattr(scalar_offset, "tile", scalar_offset)
        if (index := scalar_offset or vector_offset) is None:
            return view
        if isinstance(self.storage, Tile) or not isinstance(index, View) or (scalar_offset and vector_offset):
            raise ProgramError(
                "a run-time offset is one SBUF tile, and moves a tensor in HBM; on chip, use nisa.nc_n_gather"
            )
        row = view.select(0, 0) if vector_offset else view
        step = self.strides[indirect_dim] * self.dtype.itemsize // view.dtype.itemsize
        room = (self.byte_range()[1] - row.byte_range()[1]) // view.dtype.itemsize
        count = max(1, room // step + 1) if step else self.shape[indirect_dim]
        return Rows(row.ap([[step, count], *row.get_pattern()]), index, None if scalar_offset else shape[0])

    def _as_if_whole(self, view: View, offset: int) -> View:
        """A pattern over some of a tile's columns may step between partitions as if those were all that it has."""
        width = self.free_size * self.dtype.itemsize // view.dtype.itemsize
        if view.strides[0] != width or not width or not self.is_contiguous():
            return view
        start = view.offset + offset // width * (view.pitch - width)
        return View(self.storage, view.dtype, view.shape, (view.pitch, *view.strides[1:]), start)

    def reshape(self, shape: Sequence[int]) -> View:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        shape = indexing.inferred(shape, self.size) if -1 in shape else shape
        kept = int(isinstance(self.storage, Tile))
        strides = patterns.restride(self.dims[kept:], shape[kept:])
        if strides is None or shape[:kept] != self.shape[:kept]:
            raise ProgramError(
                f"shape {self.shape} with strides {self.strides} cannot be viewed as {shape}; keep the number "
                "of elements and a tile's partitions, and copy what is not contiguous"
            )
        return View(self.storage, self.dtype, shape, self.strides[:kept] + strides, self.offset)

    def reshape_dim(self, dim: int, shape: Sequence[int]) -> View:
        dim = self._axis(dim)
        return self.reshape((*self.shape[:dim], *shape, *self.shape[dim + 1 :]))

    def flatten_dims(self, start_dim: int, end_dim: int) -> View:
        return self.reshape(
            (*self.shape[: self._axis(start_dim)], -1, *self.shape[self._axis(end_dim) + 1 :])
        )

    def squeeze_dim(self, dim: int) -> View:
        return self.reshape_dim(dim, ())

    def expand_dim(self, dim: int) -> View:
        shape, strides = self.shape, self.strides
        dim = dim if dim >= 0 else dim + self.ndim + 1
        return View(
            self.storage,
            self.dtype,
            (*shape[:dim], 1, *shape[dim:]),
            (*strides[:dim], 0, *strides[dim:]),
            self.offset,
        )

    def permute(self, dims: Sequence[int]) -> View:
        shape, strides = (tuple(each[axis] for axis in dims) for each in (self.shape, self.strides))
        return View(self.storage, self.dtype, shape, strides, self.offset)

    def rearrange(
        self,
        src_pattern: indexing.Named,
        dst_pattern: indexing.Named,
        fixed_sizes: Mapping[str, int] | None = None,
    ) -> View:
        """Split, reorder and merge axes by name: ("p", ("h", "w")) to ("p", "w", "h"), given h."""
        split, order, merged = indexing.rearrangement(self.shape, src_pattern, dst_pattern, fixed_sizes or {})
        return self.reshape(split).permute(order).reshape(merged)

    def broadcast(self, dim: int, size: int) -> View:
        if self.shape[dim] == size:
            return self
        if self.shape[dim] != 1:
            raise ProgramError(
                f"axis {dim} of shape {self.shape} is not 1, so it cannot be broadcast to {size}"
            )
        dim = self._axis(dim)
        return self.ap([(0, size) if axis == dim else (s, n) for axis, (n, s) in enumerate(self.dims)])

    def _axis(self, dim: int) -> int:
        if not -self.ndim <= dim < self.ndim:
            raise ProgramError(f"a tensor of shape {self.shape} has no axis {dim}")
        return dim % self.ndim

    def view(self, dtype: DType) -> View:
        """The same bytes as another dtype. The last axis grows or shrinks to match."""
        dtype = dtypes.named(dtype)
        old, new = self.dtype.itemsize, dtype.itemsize
        if old == new:
            return View(self.storage, dtype, self.shape, self.strides, self.offset)
        scaled = [n * old for n in (self.offset, self.shape[-1], *self.strides[:-1])]
        if (self.shape[-1] > 1 and self.strides[-1] != 1) or any(n % new for n in scaled):
            raise ProgramError(f"{self.dtype} with strides {self.strides} cannot be viewed as {dtype}")
        offset, last, *strides = (n // new for n in scaled)
        return View(self.storage, dtype, (*self.shape[:-1], last), (*strides, 1), offset)

    reinterpret_cast = view

    def __repr__(self) -> str:
        if isinstance(self.storage, Argument):
            place = f"hbm{self.storage.position}+{self.offset}"
        else:
            partition, address = self.offset // self.pitch, self.storage.address
            start = "?" if address is None else address + self.byte_range()[0]
            place = f"{self.memory}@{start}" + (f",p{partition}" if partition else "")
        strides = "" if self.is_contiguous() else f"/{list(self.strides)}"
        return f"{place}:{self.dtype}{list(self.shape)}{strides}"


@dataclass(frozen=True)
class Rows:
    """What an indirect DMA moves: `count` rows of a table, or with no count just one, which has no axis of its own.

    `index` names them, column by column.
    """

    table: View
    index: View
    count: int | None

    @property
    def selected(self) -> View:
        """A pattern as large and as scattered as the rows that are picked."""
        row = self.table.select(0, 0)
        return row.ap([(0, self.count), *row.get_pattern()]) if self.count else row

    @property
    def column(self) -> View:
        """The index as a copy takes it, with a partition for each row."""
        return self.index[: self.count] if (self.count or 1) < self.index.shape[0] else self.index

    def is_indirect(self) -> bool:
        return True

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Rows:
        return self._viewed_as(self.selected[key])

    def __getattr__(self, name: str) -> Any:
        """In all else it is the pattern that it selects."""
        found = getattr(self.selected, name)
        return (lambda *args, **kwargs: self._viewed_as(found(*args, **kwargs))) if callable(found) else found

    def _viewed_as(self, view: Any) -> Any:
        if not isinstance(view, View | Rows):
            return view
        if isinstance(view, Rows) or (self.count and view.shape[:1] != (self.count,)):
            raise ProgramError(
                "an axis that is indexed at run time cannot be cut again; slice the index instead"
            )
        row = view.select(0, 0) if self.count else view
        return Rows(row.ap([self.table.get_pattern()[0], *row.get_pattern()]), self.index, self.count)


def new_tile(shape: Sequence[int], dtype: DType, memory: Memory, name: str = "") -> View:
    shape = tuple(shape) if len(shape) > 1 else (shape[0], 1)
    tile = Tile(memory, shape[0], prod(shape[1:]) * dtype.itemsize, name=name)
    return View(tile, dtype, shape, patterns.dense_strides(shape))
