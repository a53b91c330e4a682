"""Attention for a few queries on many keys, as in decoding.

With the queries on the partitions, most lanes would idle through the softmax. So here the keys lie on them, each lane
with a run of neighbours, which also makes the loads long. Scores are [lane, query, key of the run].
"""

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.memory import View

from .attention_softmax import NO_SHIFT, Softmax
from .loops import as_slice, pieces
from .matmul import PANEL
from .transpose import LANES, transpose_from_folded

_MAX_QUERIES = 32
_MIN_KEYS = 1024
_MAX_RUN = 16


def suits(stacked: View, key: View, value: View) -> bool:
    length, count = key.shape[0], stacked.shape[0] * stacked.shape[1]
    is_plain = all(x.strides[1] == 1 and x.shape[1] <= LANES for x in (key, value))
    return is_plain and count <= _MAX_QUERIES and length >= _MIN_KEYS and length % LANES == 0


def attend(queries: View, key: View, value: View, mask: View | None, scale: float) -> Softmax:
    """`queries` is folded, as the Tensor engine takes it. The mask is [head, position, key]."""
    count, ones = queries.shape[2], nl.ones((LANES, LANES), nl.float32)
    shift, so_far = nl.full((1, count), NO_SHIFT, nl.float32), None
    for span in pieces(key.shape[0], LANES * min(_MAX_RUN, PANEL // count)):
        keys, values = (nl.load(_in_runs(x, 0, span), queries.dtype) for x in (key, value))
        scores = _scores(queries[:, 0], keys, mask and _load_mask(mask, span), scale)
        largest = nl.ndarray(shift.shape, nl.float32)
        nisa.tensor_partition_reduce(largest, nl.maximum, nl.max(scores, 2))
        shift = nl.minimum(nl.negative(largest), shift)
        weights = nl.exp(nl.add(scores, _product(ones[:1], shift).expand_dim(2)))
        narrow, mixed = (
            nl.copy(weights, queries.dtype),
            nl.ndarray((count, value.shape[1]), nl.float32, nl.psum),
        )
        for index in range(values.shape[1]):
            nisa.nc_matmul(mixed, narrow[:, :, index], values[:, index])
        columns = _product(shift, ones[:1, :1]), _product(nl.sum(weights, 2), ones[:, :1])
        latest = Softmax(nl.copy(columns[0]), nl.copy(columns[1]), mixed)
        so_far = latest.after(so_far, is_last=span.stop == key.shape[0])
    assert so_far
    return so_far


def _in_runs(tensor: View, axis: int, span: range) -> View:
    return tensor[(slice(None),) * axis + (as_slice(span),)].reshape_dim(axis, (LANES, len(span) // LANES))


def _load_mask(mask: View, span: range) -> View:
    """What is the same for all heads, or all positions, is loaded once."""
    heads, positions = (slice(None if stride else 1) for stride in mask.strides[:2])
    tile = nl.load(_in_runs(mask[heads, positions], 2, span).permute((2, 0, 1, 3)))
    return nl.broadcast_to(tile, (LANES, *mask.shape[:2], tile.shape[3]))


def _scores(queries: View, keys: View, mask: View | None, scale: float) -> View:
    _, run, width = keys.shape
    transpose_from_folded(transposed := nl.ndarray((width, run * LANES), keys.dtype), keys)
    products = nl.ndarray((LANES, queries.shape[1], run), nl.float32, nl.psum)
    for index in range(run):
        nisa.nc_matmul(products[:, :, index], transposed[:, nl.ds(index * LANES, LANES)], queries)
    if mask is None:
        return nl.multiply(products, scale)
    scores = nl.ndarray(products.shape, nl.float32)
    nisa.scalar_tensor_tensor(scores, products, nl.multiply, scale, nl.add, mask)
    return scores


def _product(stationary: View, moving: View) -> View:
    """With an operand of ones, it repeats, transposes or sums the other across partitions."""
    result = nl.ndarray((stationary.free_size, moving.free_size), nl.float32, nl.psum)
    nisa.nc_matmul(result, stationary, moving, rearranges=True)
    return result
