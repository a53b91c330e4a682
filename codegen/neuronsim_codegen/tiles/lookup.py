"""Gathers on chip: each partition holds a row of the table, and GpSimd picks from it."""

import math
from collections.abc import Hashable

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine import patterns
from torch_neuronsim.machine.memory import View

from .indirect import run_ns
from .loops import Starts, ceil_div, pieces, shared, target
from .matrix import Matrix
from .selection import Selection, addressable, positions
from .transpose import LANES

_WIDEST_TILE = 2048
_TILES_PER_STEP = 16
_ROW_BYTES = 64 * 1024


def take(data: View, index: View) -> View:
    """result[p, j] = data[p, index[p, j]]. int64 goes as its two halves."""
    result = nl.ndarray(index.shape, data.dtype)
    if data.dtype is nl.int64:
        for half in range(2):
            nisa.nc_n_gather(result.view(nl.int32)[:, half::2], data.view(nl.int32)[:, half::2], index)
    else:
        nisa.nc_n_gather(result, data, index)
    return result


def gather_ns(selection: Selection) -> float:
    """A rough cost, by which to choose between this and indirect DMA."""
    selection = _over_idle_partitions(selection)
    table, height, length, width = selection.table, *_extent(selection)
    if length * table.dtype.itemsize > _ROW_BYTES:
        return math.inf
    picking = 2 * target().gpsimd_function_cycles * width
    return ceil_div(height, LANES) * (run_ns(length, table.dtype) + picking)


def gather(selection: Selection) -> None:
    selection = _joined(_over_idle_partitions(selection))
    height, length, width = _extent(selection)
    flat, wrap = selection.flat_index(patterns.dense_strides(selection.table.shape[selection.kept :]))
    table = Matrix.of(selection.table, length)
    index, values = Matrix.of(flat, width), Matrix.of(selection.values, width)
    parts = pieces(width, _WIDEST_TILE)

    def locate(step: range) -> tuple[Hashable, Starts]:
        places = [(each.tensor, *each.locate(step.start, 0)) for each in (table, index, values)]
        return (len(step), *(phase for _, phase, _ in places)), [(x, offset) for x, _, offset in places]

    for step in shared(pieces(height, LANES * ceil_div(_TILES_PER_STEP, len(parts))), locate):
        found = None
        for rows in pieces(step, LANES):
            data = table.load(rows, range(length))
            for part in parts:
                if found is None or index.varies_by_row or len(parts) > 1:
                    found = addressable(index.load(rows, part), length, wrap)
                values.store(rows, part, take(data, found[: len(rows)]))


def _extent(selection: Selection) -> tuple[int, int, int]:
    """The number of rows, and their length in the table and in the values."""
    table, values, kept = selection.table.shape, selection.values.shape, selection.kept
    return math.prod(table[:kept]), math.prod(table[kept:]), math.prod(values[kept:])


def _over_idle_partitions(selection: Selection) -> Selection:
    """Where rows are few, repeat them over the idle partitions, each with a share of the indices."""
    table, indices, values, wrap = selection
    kept, room = selection.kept, LANES // _extent(selection)[0]
    if room < 2 or values.ndim == kept:
        return selection
    size = values.shape[kept]
    times = _largest_divisor(size, room)
    shape = (*values.shape[:kept], times, size // times, *values.shape[kept + 1 :])
    table = table.expand_dim(kept).broadcast(kept, times)
    return Selection(table, [index.reshape(shape) for index in indices], values.reshape(shape), wrap)


def _joined(selection: Selection) -> Selection:
    """Where rows are many and short, and all are indexed alike, put several in each partition."""
    table, indices, values, wrap = selection
    height, length, width = _extent(selection)
    room, last = min(height // LANES, _WIDEST_TILE // max(length, width)), selection.kept - 1
    if room < 4 or len(selection.whole_axes) < selection.kept:
        return selection
    times = _largest_divisor(table.shape[last], room)
    table, values, *indices = (
        x.reshape((*x.shape[:last], x.shape[last] // times, times, *x.shape[last + 1 :]))
        for x in (table, values, *indices)
    )
    return Selection(table, [positions(values.shape, last + 1), *indices], values, wrap)


def _largest_divisor(size: int, limit: int) -> int:
    return max(n for n in range(1, limit + 1) if size % n == 0)
