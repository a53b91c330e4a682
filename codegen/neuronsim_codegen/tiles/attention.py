"""Attention with an online softmax. Scores exist only as tiles on chip, and never go to HBM."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Self

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.dtypes import DType
from torch_neuronsim.machine.memory import View

from .loops import Starts, as_slice, ceil_div, pieces, shared, step_size, target
from .matmul import PANEL, accumulate
from .matrix import Matrix, folded_tile
from .transpose import LANES, transpose_to_folded

_SCORE_TILES_PER_STEP = 48


def attention(
    results: Sequence[View | None],
    query: View,
    key: View,
    value: View,
    dropout_p: float,
    is_causal: bool,
    mask: View | None,
    scale: float | None,
    *,
    dtype: DType | None = None,
) -> None:
    """Fill the output and the log of each row's sum. Tensors are [batch, head, position, feature]."""
    cores = target().cores
    if key.shape[:2] == (1, 1) and query.shape[1] % cores == 0 and query.shape[2] > LANES:
        # Cores share out key heads, so with only one, each takes it for some of the queries.
        key, value = key.broadcast(1, cores), value.broadcast(1, cores)
    for (k, v), (q, bias, out, log_sum) in key_heads(
        [key, value], [query, broadcast_mask(mask, query, key), *results]
    ):
        assert q and k and v
        attend = _Head(q, k, v, Scores.of(q, bias, scale), dtype)
        for rows, position in row_tiles(q, is_causal):
            attend.fill(out, log_sum, rows, position)


def broadcast_mask(mask: View | None, query: View, key: View) -> View | None:
    """The mask with an element for every score."""
    return mask and nl.broadcast_to(mask, (*query.shape[:3], key.shape[2]))


def key_heads(
    like_key: Sequence[View | None], like_query: Sequence[View | None]
) -> Iterator[tuple[list[View | None], list[View | None]]]:
    """The part of each tensor that belongs to one key head, with the query heads that share it stacked.

    The key and the query come first. Equal heads share a block, so only some are yielded.
    """
    key, query = like_key[0], like_query[0]
    assert key and query
    (batches, heads, key_length, _), length = key.shape, query.shape[2]
    group = query.shape[1] // heads

    def locate(step: tuple[range, range]) -> tuple[Hashable, Starts]:
        batch, head = (span.start for span in step)
        heads_in = [(x, head) for x in like_key] + [(x, head * group) for x in like_query]
        return tuple(map(len, step)), [
            (x, batch * x.strides[0] + first * x.strides[1]) for x, first in heads_in if x
        ]

    together = max(
        1, _SCORE_TILES_PER_STEP // (ceil_div(group * length, LANES) * ceil_div(key_length, PANEL))
    )
    steps = itertools.product(
        pieces(batches, step_size(batches, max(1, together // heads))),
        pieces(heads, together if batches > 1 else step_size(heads, together)),
    )
    for step in shared(list(steps), locate):
        for batch, head in itertools.product(*step):
            yield (
                [x and x[batch, head] for x in like_key],
                [x and x[batch, nl.ds(head * group, group)] for x in like_query],
            )


def row_tiles(stacked: View, is_causal: bool) -> Iterator[tuple[range, int | None]]:
    """The rows of stacked query heads, a tile at a time. If causal, each comes with its first row's position."""
    group, length, _ = stacked.shape
    for run in pieces(group * length, length if is_causal else group * length):
        for rows in pieces(run, LANES):
            yield rows, rows.start - run.start if is_causal else None


class Scores(NamedTuple):
    """How the scores of one key head are made."""

    width: int
    mask: Matrix | None
    scale: float

    @classmethod
    def of(cls, query: View, mask: View | None, scale: float | None) -> Self:
        width = query.shape[-1]
        bias = Matrix.of(mask, mask.shape[-1]) if mask else None
        return cls(width, bias, width**-0.5 if scale is None else scale)

    def tile(
        self, queries: View, keys: View, rows: range, seen: range, position: int | None
    ) -> tuple[View, float]:
        """The masked scores, and a positive factor that is still to be applied to them."""
        scores, factor = nl.ndarray((len(rows), len(seen)), nl.float32, nl.psum), self.scale
        accumulate(scores, queries, keys, self.width)
        on_diagonal = position is not None and seen.stop - 1 > position
        if self.mask:
            raw, scores = scores, nl.ndarray(scores.shape, nl.float32)
            nisa.scalar_tensor_tensor(scores, raw, nl.multiply, factor, nl.add, self.mask.load(rows, seen))
            factor = 1.0
        elif on_diagonal or factor <= 0:
            scores, factor = nl.multiply(scores, factor), 1.0
        if position is not None and on_diagonal:
            edge = scores[:, as_slice(range(max(0, position - seen.start), len(seen)))]
            offset = position - (seen.stop - edge.shape[1])
            nisa.affine_select(edge, [[-1, edge.shape[1]]], 1, edge, -math.inf, nl.greater_equal, offset)
        return scores, factor


class _Head:
    """One key head, and the queries that attend to it."""

    def __init__(self, query: View, key: View, value: View, scores: Scores, dtype: DType | None) -> None:
        (self.key_length, self.width), self.value_width = key.shape, value.shape[1]
        self.query, self.key = (Matrix.of(x, self.width).transposed for x in (query, key))
        self.value = Matrix.of(value, self.value_width)
        self.scores, self.exact, self.dtype = scores, dtype is None, dtype or query.dtype
        resident_bytes = 2 * self.key_length * ceil_div(self.width, LANES) * self.dtype.itemsize
        stays = resident_bytes <= nl.tile_size.total_available_sbuf_size // 2
        self.keys_and_values = functools.cache(self._load) if stays else self._load

    def _load(self, keys: range) -> tuple[View, View]:
        return (
            self.key.load_folded(range(self.width), keys, self.dtype, self.exact),
            self.value.load_folded(keys, range(self.value_width), self.dtype, self.exact),
        )

    def fill(self, out: View | None, log_sum: View | None, rows: range, position: int | None) -> None:
        """Finish some rows. If causal, the first is at `position`, and keys that none of them sees are skipped."""
        queries = self.query.load_folded(range(self.width), rows, self.dtype, self.exact)
        visible = self.key_length if position is None else min(self.key_length, position + len(rows))
        # A row with no key to attend to keeps this finite shift, so its weights are zero and not NaN.
        shift: View | float = nl.float32.largest
        total = result = None
        for chunk in pieces(self.key_length, PANEL)[: ceil_div(visible, PANEL)]:
            keys, values = self.keys_and_values(chunk)
            seen = range(chunk.start, min(chunk.stop, visible))
            scores, factor = self.scores.tile(queries, keys[:, :, : len(seen)], rows, seen, position)
            earlier, shift = shift, nl.ndarray((len(rows), 1), nl.float32)
            nisa.tensor_scalar(
                shift,
                nl.max(scores, 1, keepdims=True),
                nl.multiply,
                -factor,
                op1=nl.minimum,
                operand1=earlier,
            )
            weights, part = nl.ndarray(scores.shape, self.dtype), nl.ndarray(shift.shape, nl.float32)
            nisa.activation_reduce(weights, nl.exp, scores, nl.add, part, shift, factor)
            stationary = folded_tile(len(seen), len(rows), self.dtype)
            transpose_to_folded(stationary, weights, self.exact)
            mixed = nl.ndarray((len(rows), self.value_width), nl.float32, nl.psum)
            accumulate(mixed, stationary, values, len(seen))
            if total is None or result is None:
                total, result = part, mixed if visible <= PANEL else nl.copy(mixed)
            else:
                decay = nl.exp(nl.subtract(shift, earlier))
                nisa.tensor_scalar(total, total, nl.multiply, decay, op1=nl.add, operand1=part)
                nisa.scalar_tensor_tensor(result, result, nl.multiply, decay, nl.add, mixed)
        # The largest weight is 1, so a smaller total means that the row is fully masked.
        total = nl.maximum(total, 1.0)
        if out:
            normalised = nl.multiply(result, nl.reciprocal(total), dtype=out.dtype)
            Matrix.of(out, self.value_width).store(rows, range(self.value_width), normalised)
        if log_sum:
            Matrix.of(log_sum, 1).store(rows, range(1), nl.subtract(nl.log(total), shift))
