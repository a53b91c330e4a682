"""Matrix products of any size, tile by tile.

A block of the left operand's rows stays in SBUF, transposed, while the right operand streams past it in
panels as wide as a PSUM bank. Each finished tile is yielded from PSUM, for the kernel's epilogue.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.dtypes import DType
from torch_neuronsim.machine.memory import View

from .loops import Starts, ceil_div, pieces, shared
from .matrix import Matrix
from .transpose import LANES
from .window import Sweep, Window

PANEL = nl.tile_size.gemm_moving_fmax
# The other banks serve transposes, and the next tiles' sums.
_OPEN_SUMS = 4
_MOST_ROW_TILES = 16
_MATMULS_PER_STEP = 2048


class _Blocking(NamedTuple):
    rows: int
    depth: int
    left_stays: bool


def _blocking(rows: int, depth: int, columns: int, itemsize: int, live: int) -> _Blocking:
    budget = nl.tile_size.total_available_sbuf_size - min(columns, PANEL) * 4 * (live + 4)
    # A panel takes a sixth of SBUF, and so does its double.
    chunk = LANES * max(1, budget // 6 // (max(LANES, min(columns, PANEL)) * itemsize))
    chunk = LANES * ceil_div(depth, LANES * ceil_div(depth, chunk))
    row_tile_bytes = ceil_div(depth, LANES) * min(rows, LANES) * itemsize
    fitting = budget // 2 // row_tile_bytes
    wanted = min(ceil_div(rows, LANES), _MOST_ROW_TILES if depth <= chunk else _OPEN_SUMS)
    stays = fitting >= min(wanted, 3) and columns > PANEL
    tiles = min(wanted, fitting) if stays else min(wanted, _MOST_ROW_TILES)
    return _Blocking(LANES * ceil_div(rows, LANES * ceil_div(rows, LANES * tiles)), chunk, stays)


def matmul(
    a: View, b: View, walked: Sequence[View], live: int = 1, dtype: DType | None = None
) -> Iterator[tuple[Window, View]]:
    """The tiles of a @ b, for [M, K] and [K, N] or for batches of them.

    The windows lie on the `walked` tensors, which have the product's shape. A `dtype` narrows the operands.
    """
    if a.ndim == 2:
        a, b = a.expand_dim(0), b.expand_dim(0)
    (batches, rows, depth), columns = a.shape, b.shape[2]
    if not batches * rows * columns:
        return
    sweep = Sweep(walked, columns)
    blocking = _blocking(rows, depth, columns, (dtype or a.dtype).itemsize, live)
    per_panel = ceil_div(blocking.rows, LANES) * (ceil_div(depth, LANES) + 8)
    panels = max(8, _MATMULS_PER_STEP // per_panel)
    together = max(1, 128 // (per_panel * ceil_div(columns, PANEL))) if rows <= blocking.rows else 1

    def locate(step: tuple[range, range, range]) -> tuple[Hashable, Starts]:
        batch, top, left = (span.start for span in step)
        first = batch * rows + top
        key, starts = sweep.locate(range(first, first + len(step[1])), step[2])
        corners = [
            (a, batch * a.strides[0] + top * a.strides[1]),
            (b, batch * b.strides[0] + left * b.strides[2]),
        ]
        return (len(step[0]), key), [*starts, *corners]

    steps = itertools.product(
        pieces(batches, together), pieces(rows, blocking.rows), pieces(columns, PANEL * panels)
    )
    for group, band, stripe in shared(list(steps), locate):
        for batch in group:
            left, right = Matrix.of(a[batch], depth).transposed, Matrix.of(b[batch], columns)
            for lanes, panel, sums in _multiply(left, right, band, stripe, depth, blocking, dtype):
                yield Window(sweep, range(batch * rows + lanes.start, batch * rows + lanes.stop), panel), sums


def _multiply(
    left: Matrix,
    right: Matrix,
    band: range,
    stripe: range,
    depth: int,
    blocking: _Blocking,
    dtype: DType | None,
) -> Iterator[tuple[range, range, View]]:
    """Both matrices have the summed axis as their rows."""
    kept: dict[tuple[range, range], View] = {}
    for panel in pieces(stripe, PANEL):
        sums = {
            lanes: nl.ndarray((len(lanes), len(panel)), nl.float32, nl.psum) for lanes in pieces(band, LANES)
        }
        for chunk in pieces(depth, blocking.depth):
            moving = right.load_folded(chunk, panel, dtype or right.tensor.dtype, exact=dtype is None)
            for lanes, total in sums.items():
                if not blocking.left_stays or (chunk, lanes) not in kept:
                    kept[chunk, lanes] = left.load_folded(
                        chunk, lanes, dtype or left.tensor.dtype, exact=dtype is None
                    )
                accumulate(total, kept[chunk, lanes], moving, len(chunk))
                if chunk.stop == depth:
                    yield lanes, panel, total


def accumulate(total: View, stationary: View, moving: View, depth: int) -> None:
    """total += stationary^T @ moving, for operands that are folded over `depth` rows."""
    for index, span in enumerate(pieces(depth, LANES)):
        nisa.nc_matmul(total, stationary[: len(span), index], moving[: len(span), index])
