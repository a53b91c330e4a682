"""Sampling at places that a tensor gives. Channels go last, so that each index moves a whole row."""

import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .registry import decomposition

aten = torch.ops.aten

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SLOPE = -0.75


class _Tap(NamedTuple):
    """A neighbour along one axis: its place, its weight, and that weight's derivative by the grid."""

    place: Tensor
    weight: Tensor | float
    slope: Tensor | float


def _confined(place: Tensor, size: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor | float]:
    """A place brought inside the image, and the derivative of that."""
    slope: Tensor | float = 1.0
    if padding == _ZEROS:
        return place, slope
    if padding == _REFLECTION:
        edge, span = (0.0, torch.sym_max(size - 1, 1)) if align_corners else (-0.5, size)
        along = (place - edge).abs().fmod(2 * span)
        returning = along >= span
        slope = torch.where(returning != (place < edge), -1.0, 1.0)
        place = torch.where(returning, 2 * span - along, along) + edge
    return place.clamp(0, size - 1), slope * ((place > 0) & (place < size - 1))


def _cubic(distance: Tensor, is_near: bool) -> tuple[Tensor, Tensor]:
    a, x = _CUBIC_SLOPE, distance
    if is_near:
        return ((a + 2) * x - (a + 3)) * x * x + 1, (3 * (a + 2) * x - 2 * (a + 3)) * x
    return (((x - 5) * x + 8) * x - 4) * a, ((3 * x - 10) * x + 8) * a


def _taps(coordinate: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[_Tap]:
    scale = (size - 1 if align_corners else size) / 2
    place = (coordinate + 1) * scale - (0 if align_corners else 0.5)
    if mode == _CUBIC:
        left, taps = place.floor(), []
        for step in range(-1, 3):
            side = 1 if step <= 0 else -1
            weight, slope = _cubic((place - left - step) * side, step in (0, 1))
            taps.append(
                _Tap(_confined(left + step, size, padding, align_corners)[0], weight, slope * side * scale)
            )
        return taps
    place, gain = _confined(place, size, padding, align_corners)
    if mode == _NEAREST:
        return [_Tap(place.round(), 1.0, 0.0)]
    left = place.floor()
    return [_Tap(left, left + 1 - place, -gain * scale), _Tap(left + 1, place - left, gain * scale)]


def _neighbours(x: Tensor, grid: Tensor, *options: Any) -> Iterator[tuple[Tensor, Tensor, Sequence[_Tap]]]:
    """For each corner: its row among all the pixels, whether it is inside the image, and its taps."""
    batch, _, *sizes = x.shape
    coordinates = reversed(grid.float().unbind(-1))
    axes = [_taps(coordinate, size, *options) for coordinate, size in zip(coordinates, sizes, strict=True)]
    for taps in itertools.product(*axes):
        row = torch.arange(batch, device=x.device).view(-1, *[1] * len(sizes))
        inside = torch.ones((), dtype=torch.bool, device=x.device)
        for tap, size in zip(taps, sizes, strict=True):
            within = (tap.place >= 0) & (tap.place < size)
            row, inside = row * size + torch.where(within, tap.place, 0).long(), inside & within
        yield row, inside, taps


def _pixels(x: Tensor) -> Tensor:
    return x.movedim(1, -1).float().contiguous().flatten(0, -2)


def _picked(pixels: Tensor, row: Tensor, inside: Tensor) -> Tensor:
    return torch.where(inside[..., None], pixels[row], 0)


def _weighted(values: Tensor, taps: Sequence[_Tap]) -> Tensor:
    weight = prod(tap.weight for tap in taps)
    return values * weight[..., None] if isinstance(weight, Tensor) else values


@decomposition(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Tensor, grid: Tensor, *options: int) -> Tensor:
    pixels = _pixels(x)
    first, *others = (
        _weighted(_picked(pixels, row, inside), taps) for row, inside, taps in _neighbours(x, grid, *options)
    )
    return sum(others, first).to(x.dtype).movedim(-1, 1).contiguous()


@decomposition(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(
    gradient: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    align_corners: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor]:
    pixels, gradient = _pixels(x), gradient.movedim(1, -1).float().contiguous()
    for_x = torch.zeros_like(pixels)
    for_grid = [gradient.new_zeros(grid.shape[:-1])] * grid.shape[-1]
    for row, inside, taps in _neighbours(x, grid, mode, padding, align_corners):
        for_x = for_x.index_put([row], torch.where(inside[..., None], _weighted(gradient, taps), 0), True)
        pull = (_picked(pixels, row, inside) * gradient).sum(-1)
        for axis in range(len(taps) * (mode != _NEAREST)):
            slope = prod(tap.slope if n == axis else tap.weight for n, tap in enumerate(taps))
            for_grid[axis] = for_grid[axis] + pull * slope
    for_x = for_x.view(x.movedim(1, -1).shape).movedim(-1, 1).to(x.dtype).contiguous()
    return for_x if wanted[0] else None, torch.stack(for_grid[::-1], -1).to(grid.dtype)
