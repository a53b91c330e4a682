"""Ops that order the elements of a row."""

import torch
from torch.fx import Node

from torch_neuronsim.compiler import graph, primitives
from torch_neuronsim.compiler.sizes import Size
from torch_neuronsim.machine.dtypes import float32, int32, int64

from ..expression import Value, column_index, is_nan, where
from ..tiles import ranking, sorting
from .registry import reduction, routine

aten = torch.ops.aten


def _needs_a_sort(node: Node) -> str | None:
    x, k, _, largest, _ = graph.arguments(node).values()
    is_few = isinstance(k, int) and k <= ranking.MOST
    return (
        None
        if is_few and largest and graph.value(x).is_floating_point()
        else "max8 finds a few largest floats"
    )


routine(sorting.sort_keys, primitives.sort_keys)
routine(sorting.bisect, primitives.bisect)
routine(ranking.topk, aten.topk.default, refuse=_needs_a_sort)


def _running_extreme(op: str, x: Value, columns: Size) -> tuple[Value, Value]:
    """With the last position that holds it. A NaN counts as the extreme."""
    best = x.scan(op)
    found = x.eq(best) | is_nan(x) if x.dtype.is_float else x.eq(best)
    position = column_index(float32 if isinstance(columns, int) and columns < 2**24 else int32)
    return best, where(found, position, 0).scan("maximum").to(int64)


def _dim(node: Node) -> list[int]:
    return [graph.arguments(node)["dim"]]


reduction(aten.cummax.default, axes=_dim)(lambda x, *, columns: _running_extreme("maximum", x, columns))
reduction(aten.cummin.default, axes=_dim)(lambda x, *, columns: _running_extreme("minimum", x, columns))
