"""Sorting networks on int64 keys, and the search of sorted rows.

A row that fits in a partition is sorted there by Batcher's merge exchange. A longer one is cut into pieces,
which are sorted alternately up and down and joined by bitonic merges. Their long-range steps go through HBM.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.memory import View

from .copies import along, copy, fill
from .indexing import gather
from .integers import exact
from .iteration import elements, paired_rows
from .transpose import LANES

_LONGEST_PIECE = 4096
# Below this, a step on chip costs less than one through HBM, however many partitions it leaves idle.
_SHORTEST_PIECE = 512


class _Exchange(NamedTuple):
    """Order the pairs (i, i + distance), for each i in runs of `run` that begin at `start` and skip as many."""

    start: int
    run: int
    distance: int


def sort_keys(out: View, keys: View) -> None:
    """Each row, along the last axis, in ascending order."""
    if not out.size:
        return
    length = out.shape[-1]
    height, padded = out.size // length, 1 << (length - 1).bit_length()
    width = _LONGEST_PIECE
    while width > _SHORTEST_PIECE and height * padded < width * LANES:
        width //= 2
    if length <= width:
        _on_chip(out, keys, _merge_exchange(length), descending=False)
        return
    data = nl.ndarray((*out.shape[:-1], padded), nl.int64, nl.hbm)
    copy(along(data, -1, slice(length)), keys)
    fill(along(data, -1, slice(length, None)), 2**63 - 1)
    span = width
    while span < padded:
        pairs = data.reshape((data.size // (2 * span), 2, span))
        for half in range(2):
            if span == width:
                _on_chip(pairs[:, half], pairs[:, half], _merge_exchange(width), descending=bool(half))
            else:
                _merge(pairs[:, half], width, descending=bool(half))
        span *= 2
    _merge(data, width, descending=False)
    copy(out, along(data, -1, slice(length)))


def _merge_exchange(length: int) -> list[_Exchange]:
    """Algorithm M of Knuth's section 5.2.2, which serves any length."""
    powers = _powers_below(length)
    return [
        step
        for run in powers
        for step in (_Exchange(0, run, run), *(_Exchange(run, run, far - run) for far in powers if far > run))
    ]


def _powers_below(length: int) -> list[int]:
    return [1 << n for n in reversed(range((length - 1).bit_length()))]


def _merge(rows: View, width: int, descending: bool) -> None:
    """Sort rows that rise and then fall, in place."""
    while rows.shape[-1] > width:
        rows = rows.reshape((*rows.shape[:-1], 2, rows.shape[-1] // 2))
        low, high = (along(rows, -2, nl.ds(int(half), 1)) for half in (descending, not descending))
        for tile in elements([low, high], live=8):
            x, y = tile.load(low), tile.load(high)
            tile.store(low, exact("minimum", x, y))
            tile.store(high, exact("maximum", x, y))
    _on_chip(rows, rows, [_Exchange(0, n, n) for n in _powers_below(width)], descending)


def _on_chip(out: View, keys: View, network: Sequence[_Exchange], descending: bool) -> None:
    first, second = ("maximum", "minimum") if descending else ("minimum", "maximum")
    for source, result in paired_rows([keys, out]):
        tile = nl.ndarray(source.shape, nl.int64)
        nisa.gpsimd_function(tile, "convert", nl.broadcast_to(source.load(keys), tile.shape))
        for low, high in (pair for step in network for pair in _pairs(tile, step)):
            kept = exact(first, low, high)
            nisa.gpsimd_function(high, second, low, high)
            nisa.tensor_copy(low.expand_dim(3).view(nl.int32), kept.expand_dim(3).view(nl.int32))
        result.store(out, tile)


def _pairs(tile: View, step: _Exchange) -> Iterator[tuple[View, View]]:
    """The two ends of the step's pairs: for the whole runs, and then for a short one."""
    start, run, distance = step
    whole, rest = divmod(tile.shape[1] - distance - start + run, 2 * run)
    for first, count, length in ((start, whole, run), (start + 2 * run * whole, 1, rest - run)):
        if count > 0 and length > 0:
            pattern = [(tile.strides[0], tile.shape[0]), (2 * run, count), (1, length)]
            yield tile.ap(pattern, first), tile.ap(pattern, first + distance)


def bisect(out: View, rows: View, values: View, right: bool) -> None:
    """Where each value would enter its sorted row: before its equals, or after them if `right`."""
    length = rows.shape[-1]
    start, stop, middle = (nl.ndarray(out.shape, nl.int32, nl.hbm) for _ in range(3))
    found = nl.ndarray(out.shape, rows.dtype, nl.hbm)
    for tensor, first in ((start, 0), (stop, length), (middle, length // 2)):
        fill(tensor, first)
    for _ in range(length.bit_length()):
        gather(found, rows, -1, middle)
        for tile in elements([values, found, middle, stop, start], live=10):
            low, high, probe = tile.load(start), tile.load(stop), tile.load(middle)
            op = "greater" if right else "greater_equal"
            is_before = exact(op, tile.load(found), tile.load(values), dtype=nl.bool_)
            low = nl.where(is_before, low, exact("minimum", exact("add", probe, 1), high))
            high = nl.where(is_before, exact("maximum", probe, low), high)
            probe = exact("right_shift", exact("add", low, high), 1)
            tile.store(start, low)
            tile.store(stop, high)
            tile.store(middle, exact("minimum", probe, length - 1))
    copy(out, start)
