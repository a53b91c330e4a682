"""Attention with an online softmax. Scores exist only as tiles on chip, and never go to HBM."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.dtypes import DType
from torch_neuronsim.machine.memory import View

from .copies import broadcast
from .loops import Starts, as_slice, ceil_div, pieces, shared
from .matmul import PANEL, accumulate
from .matrix import Matrix, folded_tile
from .transpose import LANES, fold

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
    (batches, heads, length, width), (_, key_heads, key_length, _) = query.shape, key.shape
    group = heads // key_heads
    mask = None if mask is None else broadcast(mask, (batches, heads, length, key_length))
    by_query_head = [x for x in (query, mask, *results) if x is not None]
    scale = 1 / math.sqrt(width) if scale is None else scale

    def locate(step: tuple[range, range]) -> tuple[Hashable, Starts]:
        batch, head = (span.start for span in step)
        heads_in = [(x, head) for x in (key, value)] + [(x, head * group) for x in by_query_head]
        return tuple(map(len, step)), [
            (x, batch * x.strides[0] + first * x.strides[1]) for x, first in heads_in
        ]

    together = max(
        1, _SCORE_TILES_PER_STEP // (ceil_div(group * length, LANES) * ceil_div(key_length, PANEL))
    )
    steps = itertools.product(pieces(batches, max(1, together // key_heads)), pieces(key_heads, together))
    for step in shared(list(steps), locate):
        for batch, head in itertools.product(*step):
            # The query heads that share a key head are stacked as the rows of one matrix.
            q, bias, out, log_sum = (
                x and x[batch, nl.ds(head * group, group)] for x in (query, mask, *results)
            )
            assert q is not None
            attend = _Head(q, key[batch, head], value[batch, head], bias, scale, dtype)
            runs = pieces(group * length, length if is_causal else group * length)
            for run in runs:
                for rows in pieces(run, LANES):
                    attend.fill(out, log_sum, rows, rows.start - run.start if is_causal else None)


class _Head:
    """One key head, and the queries that attend to it."""

    def __init__(
        self, query: View, key: View, value: View, mask: View | None, scale: float, dtype: DType | None
    ) -> None:
        (self.key_length, self.width), self.value_width = key.shape, value.shape[1]
        self.query, self.key = (Matrix.of(x, self.width).transposed for x in (query, key))
        self.value = Matrix.of(value, self.value_width)
        self.mask = mask and Matrix.of(mask, self.key_length)
        self.scale, self.exact, self.dtype = scale, dtype is None, dtype or query.dtype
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
            scores, factor = self._scores(queries, keys[:, :, : len(seen)], rows, seen, position)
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
            nisa.activation(weights, nl.exp, scores, shift, factor, nl.add, part)
            standing = folded_tile(len(seen), len(rows), self.dtype)
            fold(standing, weights, self.exact)
            mixed = nl.ndarray((len(rows), self.value_width), nl.float32, nl.psum)
            accumulate(mixed, standing, values, len(seen))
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

    def _scores(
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
