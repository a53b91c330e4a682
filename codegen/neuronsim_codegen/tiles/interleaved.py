"""Columns that lie a few elements apart, as those of `x[..., ::2]` do.

DMA would move each by itself. So it moves what lies between them too, and an engine picks them out.
"""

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
    tile, left = nl.ndarray((len(rows), len(columns)), matrix.tensor.dtype), 0
    apart = matrix.column_dims[-1][1]
    for width, offset, dims in patterns.boxes(matrix.column_dims, columns.start, columns.stop):
        *outer, (count, _) = dims if dims and dims[-1][1] == apart else (*dims, (1, apart))
        span = (*outer, ((count - 1) * apart + 1, 1))
        shape = (len(rows), *(size for size, _ in span))
        whole = Matrix(matrix.tensor.ap(matrix.tensor.get_pattern(), offset), matrix.row_dims, span)
        loaded = whole.load(rows, range(width // count * shape[-1])).reshape(shape)
        part = tile[:, nl.ds(left, width)].reshape((*shape[:-1], count))
        nisa.tensor_copy(part, loaded[..., ::apart])
        left += width
    return tile
