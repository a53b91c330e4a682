"""Gathers and scatters by indirect DMA, which moves one run of elements for each partition."""

import math
from collections.abc import Hashable, Iterator, Sequence

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine import patterns
from torch_neuronsim.machine.memory import Rows, View

from .copies import broadcast, copy
from .integers import exact
from .loops import Starts, ceil_div, pieces, shared
from .matrix import Matrix
from .transpose import LANES

_RUN_BYTES = 16 * 1024
_TILES_PER_STEP = 16

Indices = Sequence[View | None]


def _transfers(
    table: View, indices: Indices, values: View, wrap: bool
) -> Iterator[tuple[Matrix, range, range, list[tuple[slice, Rows]]]]:
    """Windows on `values`, which has the shape of table[indices], each with the parts of the table that match it."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    rank = max(index.ndim for index in given)
    # The indices' axes stand where the indexed ones did if those are neighbours, and otherwise first.
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    picked = range(first, first + rank)
    shape = values.shape[first : first + rank]
    values = values.permute([*picked, *(axis for axis in range(values.ndim) if axis not in picked)])
    run = patterns.coalesce(dim for axis, dim in enumerate(table.dims) if axis not in axes)
    width, unit = math.prod(size for size, _ in run), math.gcd(*(table.strides[axis] for axis in axes)) or 1
    steps = [table.strides[axis] // unit for axis in axes]
    reach = patterns.span([table.shape[axis] for axis in axes], steps)
    matrix, columns = Matrix.of(values, width), [Matrix.of(broadcast(index, shape), 1) for index in given]
    parts = pieces(width, _RUN_BYTES // table.dtype.itemsize)

    def locate(step: range) -> tuple[Hashable, Starts]:
        places = [(each.tensor, *each.locate(step.start, 0)) for each in (matrix, *columns)]
        return (len(step), *(phase for _, phase, _ in places)), [
            (table, 0),
            *((x, offset) for x, _, offset in places),
        ]

    for step in shared(pieces(math.prod(shape), LANES * ceil_div(_TILES_PER_STEP, len(parts))), locate):
        for rows in pieces(step, LANES):
            row = None
            for axis, column, stride in zip(axes, columns, steps, strict=True):
                size = table.shape[axis]
                term = exact("check_index", column.load(rows, range(1)), -size * wrap, size, dtype=nl.int32)
                term = term if stride == 1 else exact("multiply", term, stride)
                row = term if row is None else exact("add", row, term)
            assert row is not None
            for part in parts:
                found, left = [], 0
                for count, offset, box in patterns.boxes(run, part.start, part.stop):
                    pattern = [(unit, reach), *((stride, size) for size, stride in box)]
                    found.append((nl.ds(left, count), table.ap(pattern, offset).vector_select(0, row)))
                    left += count
                yield matrix, rows, part, found


def index(out: View, x: View, indices: Indices, *, wrap: bool = True) -> None:
    """out = x[indices]. Negative indices count from the end if `wrap`, and are otherwise out of range."""
    for matrix, rows, columns, found in _transfers(x, indices, out, wrap) if out.size else ():
        tile = nl.ndarray((len(rows), len(columns)), x.dtype)
        for part, source in found:
            nisa.dma_copy(tile[:, part], source)
        matrix.store(rows, columns, tile)


def embedding(out: View, weight: View, indices: View) -> None:
    index(out, weight, [indices], wrap=False)


def index_select(out: View, x: View, dim: int, indices: View) -> None:
    out, x, indices = (each if each.ndim else each.expand_dim(0) for each in (out, x, indices))
    index(out, x, [*[None] * (dim % x.ndim), indices], wrap=False)


def index_put(out: View, base: View, indices: Indices, values: View, accumulate: bool) -> None:
    """out = base with values at [indices]. If the two are the same memory, only those elements are written."""
    copy(out, base)
    shape = _indexed_shape(out.shape, indices)
    while values.ndim > len(shape):
        values = values[0]
    for matrix, rows, columns, found in (
        _transfers(out, indices, broadcast(values, shape), True) if math.prod(shape) else ()
    ):
        tile = matrix.load(rows, columns, out.dtype)
        for part, destination in found:
            if accumulate:
                nisa.dma_compute(destination, [destination, tile[:, part]], nl.add, unique_indices=False)
            else:
                nisa.dma_copy(destination, tile[:, part])


def _indexed_shape(shape: Sequence[int], indices: Indices) -> list[int]:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    shapes = [index.shape[::-1] for index in indices if index is not None]
    together = [
        next((s[n] for s in shapes if n < len(s) and s[n] != 1), 1) for n in range(max(map(len, shapes)))
    ]
    rest = [size for axis, size in enumerate(shape) if axis not in axes]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return [*rest[:first], *together[::-1], *rest[first:]]
