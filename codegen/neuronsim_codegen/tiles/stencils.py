"""Which inputs each output of one axis draws on, and with what weights, as PyTorch's CPU kernels have it.

All of it follows from sizes, so it is worked out at binding and becomes strides and immediates.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .bands import Axis
from .loops import ceil_div

# Pairs of an input and its weight. An axis has one stencil for each output.
Stencil = tuple[tuple[int, float], ...]

_single = np.float32


def transposed(stencils: Sequence[Stencil], inputs: int) -> list[Stencil]:
    """The stencils of the gradient."""
    columns: list[list[tuple[int, float]]] = [[] for _ in range(inputs)]
    for output, stencil in enumerate(stencils):
        for source, weight in stencil:
            columns[source].append((output, weight))
    return list(map(tuple, columns))


def windows(inputs: int, outputs: int, axis: Axis, divisor: int | None, with_padding: bool) -> list[Stencil]:
    """Windows that slide. With no `divisor` each is averaged, counting the padding that it covers or not."""
    stencils = []
    for output in range(outputs):
        covered = axis.reach(range(output, output + 1), range(axis.taps))[:: axis.dilation]
        inside = [source for source in covered if 0 <= source < inputs]
        count = min(covered.stop, inputs + axis.padding) - covered.start if with_padding else len(inside)
        stencils.append(tuple((source, 1 / (divisor or count)) for source in inside))
    return stencils


def adaptive(inputs: int, outputs: int, averaged: bool) -> list[Stencil]:
    spans = (range(n * inputs // outputs, ceil_div((n + 1) * inputs, outputs)) for n in range(outputs))
    return [tuple((source, 1 / len(span) if averaged else 1.0) for source in span) for span in spans]


def _ratio(inputs: int, outputs: int, scale: float | None, align_corners: bool = False) -> np.float32:
    if align_corners:
        return _single(inputs - 1) / _single(outputs - 1) if outputs > 1 else _single(0)
    return _single(1 / scale) if scale else _single(inputs) / _single(outputs)


def _sources(inputs: int, outputs: int, scale: float | None, align_corners: bool) -> list[float]:
    """Where each output lies among the inputs, rounded as eager rounds it."""
    ratio, steps = float(_ratio(inputs, outputs, scale, align_corners)), np.arange(outputs)
    return (ratio * steps if align_corners else ratio * (steps + 0.5) - 0.5).astype(_single).tolist()


def nearest(inputs: int, outputs: int, scale: float | None, centred: bool, snaps: bool) -> list[Stencil]:
    """Some of eager's kernels ignore the scale where a size is kept or doubled: that is what `snaps` asks."""
    scale = None if snaps and not centred and outputs in (inputs, 2 * inputs) else scale
    places = (np.arange(outputs, dtype=_single) + _single(centred / 2)) * _ratio(inputs, outputs, scale)
    return [((min(int(place), inputs - 1), 1.0),) for place in places]


def linear(inputs: int, outputs: int, scale: float | None, align_corners: bool) -> list[Stencil]:
    if inputs == outputs:
        return [((n, 1.0), (n, 0.0)) for n in range(outputs)]
    stencils: list[Stencil] = []
    for place in _sources(inputs, outputs, scale, align_corners):
        left = min(int(max(place, 0)), inputs - 1)
        share = min(max(place - left, 0.0), 1.0)
        stencils.append(((left, 1 - share), (min(left + 1, inputs - 1), share)))
    return stencils


def triangle(distance: float) -> float:
    return max(0.0, 1 - abs(distance))


def keys(distance: float, slope: float = -0.5) -> float:
    """Keys' cubic, which has the given slope at a distance of one."""
    x = abs(distance)
    if x <= 1:
        return ((slope + 2) * x - (slope + 3)) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * slope if x < 2 else 0.0


def cubic(inputs: int, outputs: int, scale: float | None, align_corners: bool) -> list[Stencil]:
    stencils = []
    for place in _sources(inputs, outputs, scale, align_corners):
        left = min(math.floor(place), inputs - 1)
        share = min(place - left, 1.0)
        stencils.append(
            tuple((min(max(left + n, 0), inputs - 1), keys(n - share, -0.75)) for n in range(-1, 3))
        )
    return stencils


def antialiased(
    inputs: int,
    outputs: int,
    scale: float | None,
    align_corners: bool,
    shape: Callable[[float], float],
    radius: int,
) -> list[Stencil]:
    """The filter widens as the image shrinks."""
    ratio = float(_ratio(inputs, outputs, scale, align_corners))
    width, stencils = max(ratio, 1.0), []
    for output in range(outputs):
        centre = ratio * (output + 0.5)
        first, stop = (int(centre + side * radius * width + 0.5) for side in (-1, 1))
        weights = {n: shape((n + 0.5 - centre) / width) for n in range(max(first, 0), min(stop, inputs))}
        total = sum(weights.values()) or 1.0
        stencils.append(tuple((n, weight / total) for n, weight in weights.items()))
    return stencils
