"""The functions of `nki.language` that make tensors and move them."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..kernel import builder
from ..machine import dtypes
from ..machine.dtypes import DType
from ..machine.errors import ProgramError
from ..machine.instruction import require
from ..machine.isa.dma import DevicePrint, SharedConstant
from ..machine.isa.tensor import transposed_dtype
from ..machine.memory import Memory, MemoryRegion, Rows, Tile, View, new_tile
from ..machine.targets import PARTITIONS, QUADRANT
from ..machine.verify import capacity, may_start_at, too_many_partitions
from . import isa

sbuf, psum, shared_hbm = MemoryRegion.sbuf, MemoryRegion.psum, MemoryRegion.shared_hbm
hbm = private_hbm = MemoryRegion.private_hbm

_MEMORIES: dict[str, Memory] = {"sbuf": Memory.SBUF, "psum": Memory.PSUM} | dict.fromkeys(
    ("hbm", hbm, shared_hbm), Memory.HBM
)

_FILL_ELEMENTS = 2048


def _memory(buffer: Any) -> Memory:
    if not isinstance(buffer, str) or buffer not in _MEMORIES:
        raise ProgramError(f"buffer is {buffer!r}; give nl.sbuf, nl.psum, nl.hbm or nl.shared_hbm")
    return _MEMORIES[buffer]


def _shape(given: Any) -> tuple[int, ...]:
    sizes = tuple(given) if hasattr(given, "__iter__") else (given,)
    shape = tuple(map(int, sizes))
    if shape != sizes or min(shape, default=0) < 0:
        raise ProgramError(f"the shape is {given}; give whole numbers of 0 or more")
    return shape


def is_sbuf(buffer: Any) -> bool:
    return _memory(buffer) is Memory.SBUF


def is_psum(buffer: Any) -> bool:
    return _memory(buffer) is Memory.PSUM


def is_hbm(buffer: Any) -> bool:
    return _memory(buffer) is Memory.HBM


def is_on_chip(buffer: Any) -> bool:
    return not is_hbm(buffer)


def ndarray(
    shape: Sequence[int],
    dtype: DType,
    buffer: Any = sbuf,
    name: str = "",
    address: tuple[int, int] | None = None,
) -> View:
    """A new tensor, which holds stale data until it is written. `address` is (partition, byte)."""
    memory = _memory(buffer)
    dtype = dtype if type(dtype) is DType else dtypes.named(dtype)
    shape = _shape(shape)
    if memory is Memory.HBM:
        return builder.current().new_scratch(shape, dtype, name, shared=buffer == shared_hbm)
    shape = shape or (1,)
    if shape[0] > PARTITIONS:
        raise too_many_partitions(f"a tile of shape {shape}", shape[0])
    tile = new_tile(shape, dtype, memory, name)
    return tile if address is None else _pinned(tile, *address)


def _pinned(view: View, partition: int, address: int) -> View:
    """The tile reaches down to partition 0, and the view starts further up."""
    tile, count, target = view.storage, view.shape[0], builder.current().target
    assert isinstance(tile, Tile)
    stop, limit = address + tile.partition_bytes, capacity(tile.memory, target)
    alignment = 4 if view.buffer is psum else view.dtype.itemsize
    require(
        address >= 0 and stop <= limit,
        f"{tile.memory.upper()} overflows: a tile at bytes {address} to {stop} is out of bounds, as "
        f"{target.name} has {limit} a partition; lower its address",
    )
    require(address % alignment == 0, f"a tile is at byte {address}; give a multiple of {alignment}")
    require(
        0 <= partition <= PARTITIONS - count and may_start_at(partition, count),
        f"{count} partitions cannot start at {partition} of {PARTITIONS}; start up to 32 at a multiple of 32, up "
        "to 64 at 0 or 64, and more at 0",
    )
    tile.address, tile.pinned, tile.partitions = address, True, partition + count
    return view.ap(view.get_pattern(), partition * view.pitch)


def full(shape: Sequence[int], fill_value: float, dtype: DType, buffer: Any = sbuf, name: str = "") -> View:
    tensor = ndarray(shape, dtype, buffer, name)
    if tensor.memory is Memory.HBM:
        _fill_hbm(tensor.reshape((tensor.size,)), fill_value)
    elif dtype is dtypes.int64:
        isa.gpsimd_function(tensor, "convert", fill_value)
    else:
        isa.memset(tensor, fill_value)
    return tensor


def _fill_hbm(flat: View, value: float) -> None:
    width = min(_FILL_ELEMENTS, flat.size // PARTITIONS + 1)
    tile = full((PARTITIONS, width), value, flat.dtype)
    whole = flat.size - flat.size % width
    for start in range(0, whole, tile.size):
        rows = min(tile.size, whole - start) // width
        isa.dma_copy(flat[start : start + rows * width], tile[:rows])
    if whole < flat.size:
        isa.dma_copy(flat[whole:], tile[:1, : flat.size - whole])


def zeros(shape: Sequence[int], dtype: DType, buffer: Any = sbuf, name: str = "") -> View:
    return full(shape, 0, dtype, buffer, name)


def ones(shape: Sequence[int], dtype: DType, buffer: Any = sbuf, name: str = "") -> View:
    return full(shape, 1, dtype, buffer, name)


def zeros_like(x: View, dtype: DType | None = None, buffer: Any = None, name: str = "") -> View:
    return zeros(x.shape, dtype or x.dtype, buffer or x.buffer, name)


def empty_like(x: View, dtype: DType | None = None, buffer: Any = None, name: str = "") -> View:
    return ndarray(x.shape, dtype or x.dtype, buffer or x.buffer, name)


def shared_constant(constant: np.ndarray | str | os.PathLike[str]) -> View:
    """A tensor in HBM that holds an array, or the array in a .npy file."""
    array = np.load(constant) if isinstance(constant, str | os.PathLike) else np.asarray(constant)
    tensor = ndarray(array.shape, dtypes.named(array.dtype), hbm)
    builder.current().emit(SharedConstant(tensor, array.tobytes()))
    return tensor


def shared_identity_matrix(n: int, dtype: DType = dtypes.uint8, dst: View | None = None) -> View:
    dst = dst or ndarray((n, n), dtype)
    isa.affine_select(dst, [(-1, n)], 1, ones((n, 1), dst.dtype).broadcast(1, n), 0.0)
    return dst


def device_print(print_prefix: str, tensor: View) -> None:
    builder.current().emit(DevicePrint(tensor, print_prefix))


def load(src: View | Rows, dtype: DType | None = None) -> View:
    tile = ndarray(src.shape, dtype or src.dtype)
    isa.dma_copy(tile, src)
    return tile


def load_transpose2d(src: View, dtype: DType | None = None) -> View:
    require(src.ndim == 2, f"src has shape {src.shape}; give it two axes")
    if src.dtype.itemsize not in (2, 4):
        return load(src.permute((1, 0)), dtype)
    tile = ndarray(src.shape[::-1], src.dtype)
    isa.dma_transpose(tile, src)
    return _cast(tile, dtype)


def store(dst: View | Rows, value: View) -> None:
    isa.dma_copy(dst, _in_sbuf(value))


def copy(x: View, dtype: DType | None = None) -> View:
    result = ndarray(x.shape, dtype or x.dtype)
    isa.tensor_copy(result, x)
    return result


def _in_sbuf(x: View) -> View:
    return copy(x) if x.buffer is psum else x


def _cast(x: View, dtype: DType | None) -> View:
    return x if dtype is None or dtype is x.dtype else copy(x, dtype)


def expand_dims(x: View, axis: int) -> View:
    return x.expand_dim(axis)


def broadcast_to(x: View, shape: Sequence[int], dtype: DType | None = None) -> View:
    """Along free axes it is a view. One partition is copied to the others, by shuffles or on Tensor."""
    x = _cast(x, dtype)
    first_free = 0 if x.memory is Memory.HBM else 1
    while x.ndim < len(shape):
        x = x.expand_dim(first_free)
    if first_free and x.shape[0] == 1 != shape[0]:
        x = _on_partitions(x, shape[0])
    for axis in range(first_free, len(shape)):
        x = x.broadcast(axis, shape[axis])
    return x


def _on_partitions(row: View, count: int) -> View:
    result = ndarray((count, *row.shape[1:]), row.dtype)
    if row.offset // row.pitch % QUADRANT:
        row = load(row)
    for start in range(0, count, QUADRANT):
        isa.nc_stream_shuffle(result[start : min(count, start + QUADRANT)], row, [0] * QUADRANT)
    return result


def transpose(x: View, dtype: DType | None = None) -> View:
    """The result is in PSUM, unless it has to be cast."""
    data = _in_sbuf(x) if x.dtype.is_float else copy(x, dtypes.float32)
    result = ndarray((x.free_size, x.shape[0]), transposed_dtype(data.dtype, builder.current().target), psum)
    isa.nc_transpose(result, data)
    return _cast(result, dtype or x.dtype)


def matmul(x: View, y: View, transpose_x: bool = False) -> View:
    """x @ y, or x^T @ y, in PSUM. The second needs no transpose."""
    stationary = _in_sbuf(x if transpose_x else transpose(x))
    result = ndarray((stationary.free_size, y.free_size), dtypes.float32, psum)
    isa.nc_matmul(result, stationary, _in_sbuf(y))
    return result


def gather_flattened(data: View, indices: View, axis: int = 0, dtype: DType | None = None) -> View:
    """Each partition picks from its own elements, counted as if its free axes were one."""
    result = ndarray(indices.shape, data.dtype)
    isa.nc_n_gather(result, _in_sbuf(data), _cast(indices, dtypes.uint32))
    return _cast(result, dtype)
