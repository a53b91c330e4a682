"""The product of two MX matrices, which the array of NeuronCore-v4 multiplies as they are stored.

Both lie with the summed axis last. Four values make a word, and words are transposed as floats of their width.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.compiler.mx import BLOCK
from torch_neuronsim.machine.dtypes import MX_FLOAT8, DType
from torch_neuronsim.machine.isa.mx import SCALES_PER_QUADRANT
from torch_neuronsim.machine.memory import View
from torch_neuronsim.machine.targets import QUADRANT

from .loops import Starts, ceil_div, pieces, shared
from .matmul import PANEL, plan_steps
from .matrix import Matrix, folded_tile
from .transpose import LANES, transpose_to_folded
from .window import Tiling, Window

_PACKED = {element: packed for packed, element in MX_FLOAT8.items()}
_QUADRANTS = LANES // QUADRANT
# The scales of a chunk's folds share one tile, each in partitions of its own.
_FOLDS = 4
_CHUNK = _FOLDS * LANES * 4
_OPEN_SUMS = 4
# Room in SBUF for a chunk on its way to the array, in tiles of fp32.
_TRANSPOSING_TILES = 12


def mx_matmul(
    a: View,
    b: View,
    walked: Sequence[View],
    *,
    a_scale: View,
    b_scale: View,
    a_kind: DType | None = None,
    b_kind: DType | None = None,
    live: int = 1,
) -> Iterator[tuple[Window, View]]:
    """The tiles of `mx.mx_mm`. A `kind` is the fp8 type that an operand's bytes hold, if they are not e2m1."""
    rows, columns, depth = a.shape[0], b.shape[0], a_scale.shape[1] * BLOCK
    tiling, chunks = Tiling(walked, columns), pieces(depth, _CHUNK)
    # On chip an operand and its scales take no more room than bfloat16 of 17/32 of the depth.
    blocking, steps = plan_steps(1, rows, depth * 17 // 32, columns, nl.bfloat16, live + _TRANSPOSING_TILES)

    def locate(step: tuple[range, range, range]) -> tuple[Hashable, Starts]:
        _, band, stripe = step
        key, starts = tiling.locate(band, stripe)
        spans = ((a, band), (a_scale, band), (b, stripe), (b_scale, stripe))
        return key, [*starts, *((tensor, span.start * tensor.strides[0]) for tensor, span in spans)]

    for _, band, stripe in shared(steps, locate):
        left = functools.lru_cache(None if blocking.left_stays else 0)(
            functools.partial(_load, a, a_scale, a_kind)
        )
        for panel in pieces(stripe, PANEL):
            right = functools.lru_cache(None if blocking.right_stays else 0)(
                functools.partial(_load, b, b_scale, b_kind)
            )
            for group in pieces(band, LANES * (1 if blocking.right_stays else _OPEN_SUMS)):
                sums = {
                    lanes: nl.ndarray((_even(lanes), len(panel)), nl.float32, nl.psum)
                    for lanes in pieces(group, LANES)
                }
                for chunk in chunks:
                    moving = right(chunk, panel)
                    for lanes, total in sums.items():
                        _accumulate(total, left(chunk, lanes), moving, _words(chunk))
                        if chunk.stop == depth:
                            yield Window(tiling, lanes, panel), total[: len(lanes)]


def _even(rows: range) -> int:
    return len(rows) + len(rows) % 2


def _words(chunk: range) -> int:
    """The array takes whole quadrants."""
    return ceil_div(len(chunk), 4 * QUADRANT) * QUADRANT


def _accumulate(total: View, stationary: tuple[View, View], moving: tuple[View, View], words: int) -> None:
    (left, left_scales), (right, right_scales), width = stationary, moving, total.shape[1]
    for fold, span in enumerate(pieces(words, LANES)):
        own = slice(fold * SCALES_PER_QUADRANT, len(span))
        data = left[: len(span), fold], right[: len(span), fold, :width]
        nisa.nc_matmul_mx(total, *data, left_scales[own], right_scales[own, :width])


def _load(elements: View, scale: View, kind: DType | None, chunk: range, rows: range) -> tuple[View, View]:
    """A folded tile of words, and their scales. Both are padded with zeros to what the array takes."""
    dtype, words = _PACKED[kind] if kind else nl.float4_e2m1fn_x4, _words(chunk)
    carrier = nl.float32 if kind else nl.bfloat16
    stored, exponents = (
        Matrix(tensor, tensor.dims[:1], tensor.dims[1:]).load_folded(
            rows, range(chunk.start // each, chunk.stop // each), nl.uint8
        )
        for tensor, each in ((elements, 1 if kind else 2), (scale, BLOCK))
    )
    data, scales = folded_tile(words, _even(rows), dtype), folded_tile(LANES, _even(rows), nl.uint8)
    spread = nl.zeros(
        (min(_even(rows), LANES), _QUADRANTS, QUADRANT // SCALES_PER_QUADRANT, SCALES_PER_QUADRANT),
        nl.bfloat16,
    )
    for number, part in enumerate(pieces(len(rows), LANES)):
        height, place = _even(part), nl.ds(part.start, _even(part))
        own = _padded(stored[: len(part), number], height, words * dtype.itemsize)
        transpose_to_folded(data.view(carrier)[:, :, place], own.view(carrier))
        by_fold = _padded(exponents[: len(part), number], height, _CHUNK // BLOCK).reshape_dim(
            1, (_FOLDS, _QUADRANTS, -1)
        )
        nisa.tensor_copy(spread[:height, :, :_FOLDS], by_fold.permute((0, 2, 1, 3)))
        transpose_to_folded(scales[:, :, place], spread[:height].reshape((height, LANES)))
    return data, scales[:, 0]


def _padded(tile: View, *shape: int) -> View:
    if tile.shape == shape:
        return tile
    padded = nl.zeros(shape, tile.dtype)
    nisa.tensor_copy(padded[: tile.shape[0], : tile.shape[1]], tile)
    return padded
