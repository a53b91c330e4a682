"""Sorts, and the ops that read a sorted row.

An element's rank and its position make one int64 key, so every sort is stable and moves one tensor.
"""

from typing import Any

import torch
from torch import Tensor

from torch_neuronsim.compiler.primitives import bisect, sort_keys
from torch_neuronsim.compiler.sizes import size_of

from .registry import decomposition

aten = torch.ops.aten

_LOW_WORD = 2**32 - 1
_INT32_MAX = 2**31 - 1


def _order(x: Tensor, descending: bool = False) -> Tensor:
    """The positions that sort the last axis."""

    def by(word: Tensor) -> Tensor:
        position = torch.arange(x.shape[-1], device=x.device)
        return sort_keys(((~word if descending else word) << 32) | position) & _LOW_WORD

    if x.is_floating_point():
        # Sign and magnitude become two's complement, in which both zeros are one. NaN is the largest.
        size = x.float().abs().view(torch.int32)
        return by(torch.where(x.isnan(), _INT32_MAX, torch.where(x < 0, -size, size)).long())
    if x.dtype is not torch.int64:
        return by(x.long())
    first = by((x & _LOW_WORD) - 2**31)
    return first.gather(-1, by(x.gather(-1, first) >> 32))


def _rows(x: Tensor, dim: int) -> Tensor:
    return torch.atleast_1d(x).transpose(dim, -1)


def _picked(x: Tensor, dim: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The elements at positions in `_rows`, and the positions, both with their axis back at `dim`."""
    values, positions = (each.transpose(dim, -1) for each in (_rows(x, dim).gather(-1, positions), positions))
    return (values, positions) if x.dim() else (values[0], positions[0])


def _one_of_each_row(x: Tensor, dim: int, keepdim: bool, positions: Tensor) -> tuple[Tensor, ...]:
    picked = _picked(x, dim, positions.clone(memory_format=torch.contiguous_format))
    return picked if keepdim or not x.dim() else tuple(each.squeeze(dim) for each in picked)


@decomposition(aten.sort.default, aten.sort.stable)
def sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, ...]:
    return _picked(x, dim, _order(_rows(x, dim), descending))


@decomposition(aten.topk.default)
def topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    first = _order(_rows(x, dim), largest)[..., :k]
    return _picked(x, dim, first.clone(memory_format=torch.contiguous_format))


@decomposition(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return _one_of_each_row(x, dim, keepdim, _order(_rows(x, dim)).narrow(-1, k - 1, 1))


@decomposition(aten.median.dim)
def median(x: Tensor, dim: int, keepdim: bool = False, *, skip_nan: bool = False) -> tuple[Tensor, ...]:
    """The lower of two middles. Unless NaN is skipped, a row that has one gives its first."""
    rows = _rows(x, dim)
    length, count = rows.shape[-1], (~rows.isnan()).sum(-1, keepdim=True)
    if skip_nan:
        rank = (torch.where(count > 0, count, length) - 1) // 2
    else:
        rank = torch.where(count < length, count, (length - 1) // 2)
    return _one_of_each_row(x, dim, keepdim, _order(rows).gather(-1, rank))


@decomposition(aten.nanmedian.dim)
def nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    return median(x, dim, keepdim, skip_nan=True)


@decomposition(aten.median.default)
def median_of_all(x: Tensor, *, skip_nan: bool = False) -> Tensor:
    if size_of(x.numel()) == 0:
        return x.new_full((), torch.nan) if x.is_floating_point() else NotImplemented
    return median(x.reshape(-1), 0, skip_nan=skip_nan)[0]


@decomposition(aten.nanmedian.default)
def nanmedian_of_all(x: Tensor) -> Tensor:
    return median_of_all(x, skip_nan=True)


@decomposition(aten.mode.default)
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    """The least of the commonest values, at the last position that holds it."""
    order = _order(rows := _rows(x, dim))
    ordered, rank = rows.gather(-1, order), torch.arange(rows.shape[-1], device=x.device)
    starts = torch.where(ordered != ordered.index_select(-1, (rank - 1).clamp(min=0)), rank, 0)
    longest = (rank - starts.cummax(-1).values).argmax(-1, keepdim=True)
    return _one_of_each_row(x, dim, keepdim, order.gather(-1, longest))


@decomposition(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    rows: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    dtype = torch.result_type(rows, values)
    values = values.to(dtype) if isinstance(values, Tensor) else rows.new_full((), values, dtype=dtype)
    rows = (rows if sorter is None else rows.gather(-1, sorter)).to(dtype)
    found = bisect(rows, values.reshape(-1) if rows.dim() == 1 else values, right or side == "right")
    return found.view(values.shape).to(torch.int32 if out_int32 else torch.int64)


@decomposition(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return searchsorted(boundaries, values, **options)


@decomposition(aten.repeat_interleave.Tensor)
def repeat_positions(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    """Each position, as often as `repeats` says. Unless it is given, the size depends on their values."""
    if output_size is None:
        return NotImplemented
    is_valid = (repeats.sum() == output_size) & (repeats >= 0).all()
    aten._assert_async.msg(is_valid, "repeats must not be negative, and must add up to output_size")
    places = torch.arange(output_size, device=repeats.device)
    return searchsorted(repeats.cumsum(0), places, right=True).to(repeats.dtype)
