"""Convolutions of every kind, as a product whose rows are channels and whose columns are all else.

The batch is one more axis, with a window of one, so small images share a tile. Each tap is one accumulating
matmul on a strided view of the band. Groups of very few channels, as in a depthwise convolution, go to the
Vector engine: to share the array they would need zeros between them, which turn one group's Inf into
another's NaN.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine import patterns
from torch_neuronsim.machine.dtypes import DType
from torch_neuronsim.machine.memory import View

from .bands import (
    Axis,
    Box,
    Planes,
    cut,
    extent,
    first_part,
    per_axis,
    reach,
    stretch,
    tap_boxes,
    volume,
    whole,
    within,
)
from .copies import copy, fill
from .loops import Starts, ceil_div, pieces, shared, step_size, target
from .matmul import accumulate
from .transpose import LANES
from .window import Tiling, Window

_BANK = nl.tile_size.psum_bank_fmax
_WIDEST_TILE = 2048
_INSTRUCTIONS_PER_STEP = 2048
# Up to this many weights for each tap of a group, Vector's 128 lanes beat a corner of the array.
_MAX_VECTOR_WEIGHTS = 16
_MAX_PACKED_CHANNELS = 32
_ALL = slice(None)


class _Problem(NamedTuple):
    """x[group, channel, *position] and weight[group, channel, *tap, filter] give `shape` for each filter."""

    x: View
    weight: View
    axes: tuple[Axis, ...]
    shape: tuple[int, ...]
    dtype: DType
    # How many axes of both operands count as channels.
    channel_axes: int = 1

    @property
    def channels(self) -> int:
        return prod(self.x.shape[1 : 1 + self.channel_axes])

    @property
    def filters(self) -> int:
        return self.weight.shape[-1]

    @property
    def taps(self) -> Box:
        return whole([axis.taps for axis in self.axes])

    def planes(self, tensor: View, group: int) -> Planes:
        dims = tensor.dims[1:]
        return Planes(tensor[group], dims[: self.channel_axes], dims[self.channel_axes :])


class _Blocking(NamedTuple):
    """The most that SBUF holds at once of each."""

    columns: int
    channels: int
    taps: int
    filters: int


def convolution(
    x: View,
    weight: View,
    walked: Sequence[View],
    size: Sequence[int],
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    transposed: bool = False,
    live: int = 1,
    dtype: DType | None = None,
) -> Iterator[tuple[Window, View]]:
    """The tiles of a convolution whose images come out in the given `size`.

    The windows lie on the `walked` tensors, which have the channels first. A `dtype` narrows the operands.
    """
    shape, rank = (x.shape[0], *size), len(size)
    if not walked[-1].size:
        return
    options = (per_axis(each, rank) for each in (stride, padding, dilation))
    axes = (Axis(), *(axis._replace(transposed=transposed) for axis in map(Axis, weight.shape[2:], *options)))
    spatial = range(3, 3 + rank)
    x = x.reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])).permute((1, 2, 0, *spatial))
    weight = weight.reshape((groups, weight.shape[0] // groups, *weight.shape[1:]))
    weight = weight.permute((0, 1, *spatial, 2) if transposed else (0, 2, *spatial, 1)).expand_dim(2)
    problem, tiling = _Problem(x, weight, axes, shape, dtype or x.dtype), Tiling(walked, prod(shape))
    if groups > 1 and problem.channels * problem.filters <= _MAX_VECTOR_WEIGHTS:
        yield from _on_vector(problem, tiling, live)
    else:
        yield from _on_array(_with_packed_taps(_with_filters_innermost(problem)), tiling, live)


def _with_filters_innermost(problem: _Problem) -> _Problem:
    """Weights that no load program has packed, as in training, are transposed once and not at every step."""
    weight = problem.weight
    if 1 in (weight.strides[-1], weight.strides[1], problem.filters):
        return problem
    packed = nl.ndarray(weight.shape, problem.dtype, nl.hbm)
    copy(packed, weight)
    return problem._replace(weight=packed)


def _with_packed_taps(problem: _Problem) -> _Problem:
    """Few channels would leave the array idle, so the window's first axis joins them on the partitions."""
    x, (batch, first, *others) = problem.x, problem.axes
    in_runs = bool(others) or first.stride == 1
    most = min(_MAX_PACKED_CHANNELS, LANES // first.taps)
    if first.transposed or first.taps == 1 or problem.channels > most or not in_runs:
        return problem
    x = with_margins(x, [axis.padding for axis in problem.axes], problem.dtype)
    groups, channels, images, (down, _), *rest = zip(x.strides, x.shape, strict=True)
    taps, rows = (down * first.dilation, first.taps), (down * first.stride, problem.shape[1])
    return problem._replace(
        x=x.ap([groups, channels, taps, images, rows, *rest]),
        weight=problem.weight.expand_dim(4).permute((0, 1, 3, 2, *range(4, problem.weight.ndim + 1))),
        axes=(batch, Axis(), *(axis._replace(padding=0) for axis in others)),
        channel_axes=2,
    )


def with_margins(x: View, margins: Sequence[int], dtype: DType) -> View:
    """The tensor with zeros round its last axes, and with neighbours along the last one side by side."""
    if not any(margins) and x.strides[-1] == 1:
        return x
    pairs = list(zip([*[0] * (x.ndim - len(margins)), *margins], x.shape, strict=True))
    grown = nl.ndarray([size + 2 * margin for margin, size in pairs], dtype, nl.hbm)
    if any(margins):
        fill(grown, 0)
    copy(grown[tuple(nl.ds(*pair) for pair in pairs)], x)
    return grown


def _blocking(problem: _Problem, channels: int, filters: int, live: int) -> _Blocking:
    """Shrink what costs least first. A band takes a sixth of SBUF, and so does its copy before padding."""
    room, itemsize = nl.tile_size.total_available_sbuf_size, problem.dtype.itemsize
    columns = min(_WIDEST_TILE, room // 3 // (4 * (live + 3)))
    folds, taps = ceil_div(channels, LANES), volume(problem.taps)
    while True:
        box, window = first_part(whole(problem.shape), columns), first_part(problem.taps, taps)
        band_fits = folds * volume(reach(problem.axes, box, window)) * itemsize <= room // 6
        fitting = room // 4 // (folds * taps * itemsize)
        if band_fits and fitting >= min(filters, LANES):
            count = ceil_div(filters, max(LANES, fitting // LANES * LANES))
            return _Blocking(columns, folds * LANES, taps, LANES * ceil_div(filters, LANES * count))
        if not band_fits and (columns > _BANK // 2 or folds == taps == 1):
            columns = columns * 3 // 4
        elif folds > 1:
            folds = ceil_div(folds, 2)
        else:
            taps = ceil_div(taps, 2)


@dataclass(frozen=True)
class _ChannelWindow(Window):
    """Operands with one value for each channel, such as a bias, are loaded once for a step's channels."""

    channels: range
    cached: dict[int, View]

    def load(self, tensor: View) -> View:
        matrix = self.tiling.matrices[id(tensor)]
        if matrix.varies_by_column:
            return super().load(tensor)
        if id(tensor) not in self.cached:
            self.cached[id(tensor)] = matrix.load_folded(self.channels, range(1), tensor.dtype)
        return self.cached[id(tensor)][: len(self.rows), (self.rows.start - self.channels.start) // LANES]


def _steps(
    problem: _Problem, columns: int, instructions_per_tile: int, for_each_core: bool = True
) -> list[Box]:
    tiles = max(1, _INSTRUCTIONS_PER_STEP // instructions_per_tile)
    box, most = whole(problem.shape), columns * tiles
    if not for_each_core:
        return cut(box, most)
    # Steps hold whole images if they can, or else whole rows.
    units = (volume(box[axis:]) for axis in range(1, len(box) + 1))
    unit = next(n for n in units if n == 1 or n <= min(most, volume(box) // 2))
    return cut(box, step_size(volume(box), most, unit))


def _place(problem: _Problem, x: Planes, plane: int, box: Box) -> tuple[Hashable, int]:
    key, offset = x.locate(plane, reach(problem.axes, box, problem.taps))
    phases = [
        span.start % axis.stride for span, axis in zip(box, problem.axes, strict=True) if axis.transposed
    ]
    return (key, extent(box), *phases), offset


def _phases(problem: _Problem, box: Box) -> Iterator[Box]:
    return itertools.product(*map(Axis.phases, problem.axes, box))


def _on_array(problem: _Problem, tiling: Tiling, live: int) -> Iterator[tuple[Window, View]]:
    x, weight, dtype = problem.x, problem.weight, problem.dtype
    blocking = _blocking(problem, problem.channels, problem.filters, live)
    # Cores that share the positions each load all the weights, so they share the filters if the image is the smaller.
    has_small_image = volume(whole(problem.shape)) < problem.filters * volume(problem.taps)
    by_filters = target().cores > 1 and has_small_image and problem.filters > LANES
    if by_filters:
        blocking = blocking._replace(filters=step_size(problem.filters, blocking.filters, LANES))
    depths = pieces(problem.channels, blocking.channels)
    parts = list(itertools.product(depths, cut(problem.taps, blocking.taps)))
    per_bank = ceil_div(problem.channels, LANES) * volume(problem.taps) + 4
    per_tile = blocking.filters // LANES * ceil_div(blocking.columns, _BANK) * per_bank

    def rows_of(group: int, filters: range) -> range:
        return range(group * problem.filters + filters.start, group * problem.filters + filters.stop)

    def locate(step: tuple[int, range, Box]) -> tuple[Hashable, Starts]:
        group, filters, box = step
        key, starts = tiling.locate(rows_of(group, filters), stretch(box, problem.shape))
        place, offset = _place(problem, problem.planes(x, group), 0, box)
        corner = group * weight.strides[0] + filters.start * weight.strides[-1]
        return (key, place), [*starts, (x, offset), (weight, corner)]

    def keeping(load: Callable[..., View]) -> Callable[..., View]:
        return functools.cache(load) if len(parts) == 1 else load

    steps = itertools.product(
        range(x.shape[0]),
        pieces(problem.filters, blocking.filters),
        _steps(problem, blocking.columns, per_tile, not by_filters),
    )
    for group, filters, step in shared(list(steps), locate):
        bands, weights = (keeping(problem.planes(each, group).load) for each in (x, weight))
        cached: dict[int, View] = {}
        for box, lanes in itertools.product(cut(step, blocking.columns), pieces(filters, LANES)):
            sums = _Sums(len(lanes), box)
            for channels, taps in parts:
                inputs, loaded = reach(problem.axes, box, taps), filters if len(parts) == 1 else lanes
                stationary = weights(channels, (*taps, loaded), dtype)
                stationary = stationary[(_ALL,) * (2 + len(taps)) + within((lanes,), (loaded,))]
                band = bands(channels, inputs, dtype)
                for bank in (bank for phase in _phases(problem, box) for bank in cut(phase, _BANK)):
                    met = tap_boxes(problem.axes, bank, taps)
                    sums.add(bank, _multiply(stationary, taps, band, inputs, met, len(channels)))
            rows, columns = rows_of(group, lanes), stretch(box, problem.shape)
            yield _ChannelWindow(tiling, rows, columns, rows_of(group, filters), cached), sums.tile


def _multiply(
    weights: View, taps: Box, band: View, inputs: Box, met: list[tuple[tuple[int, ...], Box]], channels: int
) -> View | None:
    """The sum over some channels and taps, in a bank of PSUM."""
    if not met:
        return None
    total = nl.ndarray((weights.shape[-1], volume(met[0][1])), nl.float32, nl.psum)
    for tap, box in met:
        stationary = weights[(_ALL, _ALL, *(n - span.start for n, span in zip(tap, taps, strict=True)))]
        moving = band[(_ALL, _ALL, *within(box, inputs))]
        accumulate(total, stationary, _fewest_axes(moving, kept=2), channels)
    return total


def _fewest_axes(tile: View, kept: int = 1) -> View:
    rest = [size for size, _ in patterns.coalesce(tile.dims[kept:])] or [1]
    return tile.reshape((*tile.shape[:kept], *rest))


class _Sums:
    """A tile that gathers banks of PSUM, so that the epilogue and its DMAs work on long rows."""

    def __init__(self, lanes: int, box: Box) -> None:
        self.tile = nl.ndarray((lanes, volume(box)), nl.float32)
        self._box = box
        self._begun: set[Box] = set()

    def add(self, part: Box, bank: View | None) -> None:
        if bank is not None and volume(part) == volume(self._box) and not self._begun:
            self.tile = bank
        elif self.tile.buffer is nl.psum and bank is not None:
            self.tile = nl.add(self.tile, bank)
        else:
            into = self.tile.reshape((self.tile.shape[0], *extent(self._box)))
            into = _fewest_axes(into[(_ALL, *within(part, self._box))])
            if part in self._begun:
                if bank is not None:
                    nisa.tensor_tensor(into, into, bank, nl.add)
            elif bank is None:
                nisa.memset(into, 0)
            else:
                nisa.tensor_copy(into, bank, engine=nisa.engine.scalar)
        self._begun.add(part)


def _on_vector(problem: _Problem, tiling: Tiling, live: int) -> Iterator[tuple[Window, View]]:
    """Each lane makes one filter's image, from its own copy of its group's channels."""
    x, weight, dtype = problem.x, problem.weight, problem.dtype
    blocking = _blocking(problem, 1, 1, live)
    planes = [
        (
            Planes(x[:, channel], (x.dims[0], (problem.filters, 0)), x.dims[2:]),
            Planes(weight[:, channel], (weight.dims[0], weight.dims[-1]), weight.dims[2:-1]),
        )
        for channel in range(problem.channels)
    ]

    def locate(step: tuple[range, Box]) -> tuple[Hashable, Starts]:
        lanes, box = step
        key, starts = tiling.locate(lanes, stretch(box, problem.shape))
        place, offset = _place(problem, planes[0][0], lanes.start, box)
        phase, corner = planes[0][1].locate(lanes.start, problem.taps)
        return (key, place, phase), [*starts, (x, offset), (weight, corner)]

    steps = itertools.product(
        pieces(x.shape[0] * problem.filters, LANES),
        _steps(problem, blocking.columns, 8 * problem.channels * (volume(problem.taps) + 8)),
    )
    for lanes, step in shared(list(steps), locate):
        cached: dict[int, View] = {}
        for box in cut(step, blocking.columns):
            sums = nl.zeros((len(lanes), *extent(box)), nl.float32)
            for (images, weights), taps in itertools.product(planes, cut(problem.taps, blocking.taps)):
                inputs = reach(problem.axes, box, taps)
                band, factors = images.load(lanes, inputs, dtype), weights.load(lanes, taps, dtype)
                for phase in _phases(problem, box):
                    into = sums[(_ALL, *within(phase, box))]
                    for tap, met in tap_boxes(problem.axes, phase, taps):
                        factor = factors[(_ALL, _ALL, *(n - s.start for n, s in zip(tap, taps, strict=True)))]
                        moving = band[(_ALL, 0, *within(met, inputs))]
                        nisa.scalar_tensor_tensor(into, moving, nl.multiply, factor, nl.add, into)
            window = _ChannelWindow(tiling, lanes, stretch(box, problem.shape), lanes, cached)
            yield window, sums.reshape(window.shape)
