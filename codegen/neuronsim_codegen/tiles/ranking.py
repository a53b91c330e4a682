"""The k largest floats of each row, by `max8`. The pieces of a long row are ranked first, side by side."""

import math
from collections.abc import Sequence

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.kernel.builder import at_least_1d
from torch_neuronsim.machine.dtypes import DType
from torch_neuronsim.machine.isa.ranking import SLOTS
from torch_neuronsim.machine.memory import View

from .copies import along, copy, fill
from .indexing import gather
from .integers import exact
from .iteration import elements, paired_rows
from .lookup import take
from .loops import ceil_div
from .selection import positions, to_back
from .transpose import LANES

# The work grows with k, and past this a sort is faster.
MAX_K = 256
_LONGEST_PIECE = 8192
_SHORTEST_PIECE = 1024


def topk(results: Sequence[View | None], x: View, k: int, dim: int) -> None:
    x = at_least_1d(x)
    x = to_back(x, [dim % x.ndim])

    def as_rows(result: View | None, dtype: DType) -> View:
        if result is None:
            return nl.ndarray((*x.shape[:-1], min(k, x.shape[-1])), dtype, nl.hbm)
        return to_back(at_least_1d(result), [dim % x.ndim])

    values, places = as_rows(results[0], x.dtype), as_rows(results[1], nl.int32)
    if values.size:
        _rank(values, places, x)


def _rank(values: View, places: View, x: View) -> None:
    outer, length, k = x.shape[:-1], x.shape[-1], values.shape[-1]
    # Pieces are short enough to fill the partitions, and no shorter than the row of their winners will be.
    width = min(max(_SHORTEST_PIECE, math.isqrt(length * k), x.size // LANES), _LONGEST_PIECE)
    if length <= min(2 * width, _LONGEST_PIECE):
        for source, first, second in paired_rows([x, values, places]):
            best, found = _largest(nl.broadcast_to(source.load(x), source.shape), k)
            first.store(values, best)
            second.store(places, exact("convert", found, dtype=places.dtype))
        return
    count = ceil_div(length, width)
    padded = nl.ndarray((*outer, count * width), x.dtype, nl.hbm)
    copy(along(padded, -1, slice(length)), x)
    fill(along(padded, -1, slice(length, None)), -math.inf)
    winners, sources = (nl.ndarray((*outer, count, k), dtype, nl.hbm) for dtype in (x.dtype, nl.int32))
    _rank(winners, sources, padded.reshape((*outer, count, width)))
    piece = positions(sources.shape, len(outer))
    for tile in elements([piece, sources], live=3):
        tile.store(sources, exact("add", tile.load(sources), exact("multiply", tile.load(piece), width)))
    chosen, found = (nl.ndarray(values.shape, nl.int32, nl.hbm) for _ in range(2))
    _rank(values, chosen, winners.reshape((*outer, count * k)))
    gather(found, sources.reshape((*outer, count * k)), -1, chosen)
    copy(places, found)


def _largest(tile: View, k: int) -> tuple[View, View]:
    """The values and their positions, the earliest first among equals."""
    best, found = _extract(tile, k)
    # What was taken is marked with -inf, so a real -inf can get a position that is taken already. Those
    # come last, and the first k columns hold enough of them: their positions are found again there.
    _, spare = _extract(nl.equal(tile[:, :k], -math.inf), k)
    is_least = nl.equal(best, -math.inf)
    slot = nl.ndarray(best.shape, nl.float32)
    nisa.iota(slot, [[1, k]], -k)
    among_least = nl.maximum(nl.add(slot, nl.sum(is_least, 1, nl.float32)), 0, nl.int32)
    return best, nl.where(is_least, take(spare, among_least), found)


def _extract(tile: View, k: int) -> tuple[View, View]:
    height, length = tile.shape
    rest = nl.ndarray((height, max(length, SLOTS)), nl.float32)
    if length < SLOTS:
        nisa.memset(rest, -math.inf)
    nisa.tensor_copy(rest[:, :length], tile)
    shape = (height, ceil_div(k, SLOTS) * SLOTS)
    best, found = nl.ndarray(shape, nl.float32), nl.ndarray(shape, nl.uint32)
    for start in range(0, k, SLOTS):
        slots = nl.ds(start, SLOTS)
        nisa.max8(best[:, slots], rest)
        nisa.nc_find_index8(found[:, slots], rest, best[:, slots])
        if start + SLOTS < k:
            nisa.nc_match_replace8(rest, rest, best[:, slots], -math.inf)
    return best[:, :k], found[:, :k].view(nl.int32)
