"""PyTorch's gathers and scatters, each as a `Selection`.

A scatter starts with out = base, which is free if they are the same memory: then only its own rows are written.
"""

from collections.abc import Sequence

import torch_neuronsim.nki.language as nl
from torch_neuronsim.kernel.builder import at_least_1d
from torch_neuronsim.machine.memory import View
from torch_neuronsim.machine.patterns import dense_strides

from . import indirect, lookup
from .copies import copy, fill
from .selection import Indices, Selection, positions, to_back

_OPS = {"sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


def _gather(selection: Selection) -> None:
    if selection.is_empty():
        return
    # For the estimate, the table stands in for the scratch between the stages.
    stages = selection.in_two_stages(
        lambda shape: selection.table.ap([*zip(dense_strides(shape), shape, strict=True)])
    )
    if stages and sum(map(_least_ns, stages)) < _least_ns(selection):
        for stage in selection.in_two_stages(lambda shape: nl.ndarray(shape, selection.table.dtype, nl.hbm)):
            _gather(stage)
    elif lookup.gather_ns(selection) < indirect.gather_ns(selection):
        lookup.gather(selection)
    else:
        indirect.gather(selection)


def _least_ns(selection: Selection) -> float:
    return min(lookup.gather_ns(selection), indirect.gather_ns(selection))


def _rows(table: View, dim: int, index: View, values: View, wrap: bool = False) -> Selection:
    """As in table[:, ..., index], with the index at `dim`."""
    table = at_least_1d(table)
    return Selection.subscript(table, [*[None] * (dim % table.ndim), at_least_1d(index)], values, wrap)


def _constant(value: float, like: View) -> View:
    """A tensor in HBM of one value. Its innermost axis is real, so that DMA moves it in runs."""
    line = nl.ndarray(like.shape[-1:], like.dtype, nl.hbm)
    fill(line, value)
    return nl.broadcast_to(line, like.shape)


def _reduce(selection: Selection, op: str, include_self: bool) -> None:
    if not include_self:
        neutral = _constant(indirect.identity(op, selection.table.dtype), selection.values)
        indirect.scatter(selection._replace(values=neutral))
    indirect.scatter(selection, op)


def index(out: View, x: View, indices: Indices) -> None:
    _gather(Selection.subscript(x, indices, out, wrap=True))


def embedding(out: View, weight: View, indices: View) -> None:
    _gather(Selection.subscript(weight, [indices], out, wrap=False))


def index_select(out: View, x: View, dim: int, indices: View) -> None:
    _gather(_rows(x, dim, indices, out))


def gather(out: View, x: View, dim: int, indices: View) -> None:
    _gather(Selection.along_axis(x, dim, indices, out))


def flip(out: View, x: View, dims: Sequence[int]) -> None:
    axes = [axis for axis in range(x.ndim) if x.shape[axis] > 1 and {axis, axis - x.ndim} & set(dims)]
    if not axes:
        copy(out, x)
        return
    out, x = to_back(out, axes), to_back(x, axes)
    indices = [positions(x.shape, axis, backwards=True) for axis in range(x.ndim - len(axes), x.ndim)]
    _gather(Selection(x, indices, out, wrap=False))


def index_put(out: View, base: View, indices: Indices, values: View, accumulate: bool) -> None:
    copy(out, base)
    indirect.scatter(Selection.subscript(out, indices, values, wrap=True), "add" if accumulate else None)


def index_copy(out: View, base: View, dim: int, indices: View, source: View) -> None:
    copy(out, base)
    indirect.scatter(_rows(out, dim, indices, source))


def index_reduce(
    out: View,
    base: View,
    dim: int,
    indices: View,
    source: View,
    reduce: str = "sum",
    include_self: bool = True,
) -> None:
    copy(out, base)
    _reduce(_rows(out, dim, indices, source), _OPS[reduce], include_self)


def index_add(out: View, base: View, dim: int, indices: View, source: View) -> None:
    index_reduce(out, base, dim, indices, source)


def scatter(out: View, base: View, dim: int, indices: View, src: View) -> None:
    copy(out, base)
    if indices.size:
        indirect.scatter(Selection.along_axis(out, dim, indices, src))


def scatter_reduce(
    out: View, base: View, dim: int, indices: View, src: View, reduce: str = "sum", include_self: bool = True
) -> None:
    copy(out, base)
    if indices.size:
        _reduce(Selection.along_axis(out, dim, indices, src), _OPS[reduce], include_self)


def index_put_(x: View, indices: Indices, values: View, accumulate: bool) -> None:
    index_put(x, x, indices, values, accumulate)


def index_copy_(x: View, dim: int, indices: View, source: View) -> None:
    index_copy(x, x, dim, indices, source)


def scatter_(x: View, dim: int, indices: View, src: View) -> None:
    scatter(x, x, dim, indices, src)
