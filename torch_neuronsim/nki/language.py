"""`nki.language`: each call returns a new tile, and is built from `nki.isa` instructions."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ..kernel import builder, limits
from ..machine import dtypes
from ..machine.dtypes import DType as DType
from ..machine.isa.reduction import BN_STATS_LONGEST
from ..machine.memory import MemoryRegion as MemoryRegion
from ..machine.memory import View
from ..machine.targets import PARTITIONS, PSUM_BANK_BYTES, PSUM_BANKS
from . import _context, _exports, _registers
from ._elementwise import *  # noqa: F403
from ._objects import NKIObject as NKIObject
from ._reductions import *  # noqa: F403
from ._tensors import *  # noqa: F403

NkiTensor = View
float32, tfloat32, bfloat16, float16 = dtypes.float32, dtypes.tfloat32, dtypes.bfloat16, dtypes.float16
float8_e4m3, float8_e4m3fn, float8_e5m2 = dtypes.float8_e4m3, dtypes.float8_e4m3fn, dtypes.float8_e5m2
float8_e4m3fn_x4, float8_e5m2_x4 = dtypes.float8_e4m3fn_x4, dtypes.float8_e5m2_x4
float4_e2m1fn_x4, float8_e8m0fnu = dtypes.float4_e2m1fn_x4, dtypes.float8_e8m0fnu
bool_, uint8, uint16, uint32 = dtypes.bool_, dtypes.uint8, dtypes.uint16, dtypes.uint32
int8, int16, int32, int64 = dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64


class _TileSize:
    pmax = gemm_stationary_fmax = PARTITIONS
    gemm_moving_fmax = psum_fmax = psum_bank_fmax = PSUM_BANK_BYTES // 4
    psum_bank_fmax_bytes = PSUM_BANK_BYTES
    psum_num_banks = PSUM_BANKS
    bn_stats_fmax = BN_STATS_LONGEST
    psum_min_align, sbuf_min_align = 4, 1

    @property
    def sbuf_fmax_bytes(self) -> int:
        """Usable bytes in one partition of the target being compiled for."""
        return _context.target().sbuf_partition_bytes

    total_available_sbuf_size = sbuf_fmax_bytes

    @property
    def sbuf_fmax(self) -> int:
        """The same in float32 elements."""
        return self.sbuf_fmax_bytes // 4

    @property
    def sbuf_size_bytes(self) -> int:
        return self.sbuf_fmax_bytes * PARTITIONS


tile_size = _TileSize()


def ds(start: int, size: int) -> slice:
    return slice(start, start + size)


def static_range(start: int, stop: int | None = None, step: int = 1) -> range:
    """Every loop is unrolled as it is traced, and the scheduler overlaps what is independent."""
    iterations = range(0, start, step) if stop is None else range(start, stop, step)
    if iterations[limits.MAX_INSTRUCTIONS :]:
        raise limits.too_large("this loop", limits.MAX_INSTRUCTIONS, "iterations")
    return iterations


affine_range = sequential_range = static_range


def dynamic_range(start: Any, stop: Any = None, step: int = 1) -> Iterator[_registers.VirtualRegister]:
    """A loop on the core, whose bounds may be registers. Its body is traced once, with the index in a register."""
    first, last = (0, start) if stop is None else (start, stop)
    with _registers.counted_loop(first, last, step, sys._getframe(1)) as index:
        yield index


def fori_loop(lower: Any, upper: Any, body_fun: Callable[[Any], object], step: int = 1) -> None:
    with _registers.counted_loop(lower, upper, step, sys._getframe(1)) as index:
        body_fun(index)


def while_loop(init: _registers.VirtualRegister, body_fun: Callable[[Any], Any]) -> None:
    """Go on while a register is not 0: first `init`, and then the one that the body returns."""
    _registers.repeat_while(init, body_fun, sys._getframe(1))


def no_reorder() -> AbstractContextManager[None]:
    return builder.current().in_order()


def program_id(axis: int = 0) -> int:
    place = builder.current().place
    return place[axis] if axis < len(place) else 0


def num_programs(axes: int | Sequence[int] | None = 0) -> int:
    grid = builder.current().grid
    chosen = range(len(grid)) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    return math.prod(grid[axis] for axis in chosen if axis < len(grid))


def program_ndim() -> int:
    return len(builder.current().grid)


__all__ = sorted([*_exports.exports(globals()), "MemoryRegion"])


def __getattr__(name: str) -> Any:
    """Names that AWS's library uses. They are not in `__all__`, where they would hide Python's own."""
    if name not in ("bool", "range"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return bool_ if name == "bool" else static_range


def __dir__() -> list[str]:
    return __all__
