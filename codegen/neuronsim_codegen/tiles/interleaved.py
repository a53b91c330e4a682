"""Columns that lie a few elements apart, as those of `x[..., ::2]` do.

DMA would move each by itself. So it moves what lies between them too, and an engine picks them out.
"""

from collections.abc import Iterator

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine import patterns
from torch_neuronsim.machine.memory import View

from .matrix import Matrix

# A kernel has room for two spare tiles of float32.
_FARTHEST_BYTES = 8
_SHORTEST_RUN = 8
_MOST_AXES = 3


def is_interleaved(matrix: Matrix) -> bool:
    if not 0 < len(matrix.column_dims) <= _MOST_AXES or matrix.is_column_major:
        return False
    size, stride = matrix.column_dims[-1]
    return size >= _SHORTEST_RUN and 1 < stride <= _FARTHEST_BYTES // matrix.tensor.dtype.itemsize


def load(matrix: Matrix, rows: range, columns: range) -> View:
    """As `Matrix.load`."""
    tile = nl.ndarray((len(rows), len(columns)), matrix.tensor.dtype)
    for part, picked, _, _ in _spans(matrix, tile, rows, columns):
        nisa.tensor_copy(part, picked)
    return tile


def store(matrix: Matrix, rows: range, columns: range, tile: View) -> None:
    """What lies between the columns is written back as it was, so nothing else in the kernel may write that."""
    for part, picked, whole, loaded in _spans(matrix, tile, rows, columns):
        nisa.tensor_copy(picked, part)
        whole.store(rows, range(loaded.shape[1]), loaded)


def _spans(
    matrix: Matrix, tile: View, rows: range, columns: range
) -> Iterator[tuple[View, View, Matrix, View]]:
    """Each part of the tile, and its elements within a span of HBM that was loaded. Then that span, and its tile."""
    apart, left = matrix.column_dims[-1][1], 0
    for width, offset, dims in patterns.boxes(matrix.column_dims, columns.start, columns.stop):
        *outer, (count, _) = dims if dims and dims[-1][1] == apart else (*dims, (1, apart))
        length, shape = (count - 1) * apart + 1, (len(rows), *(size for size, _ in outer))
        whole = Matrix(
            matrix.tensor.ap(matrix.tensor.get_pattern(), offset), matrix.row_dims, (*outer, (length, 1))
        )
        loaded = whole.load(rows, range(width // count * length))
        part = tile[:, nl.ds(left, width)].reshape((*shape, count))
        yield part, loaded.reshape((*shape, length))[..., ::apart], whole, loaded
        left += width
