"""Ops along rows: reductions, arg-reductions, scans, softmax and layer norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from torch_neuronsim.compiler import graph
from torch_neuronsim.compiler.sizes import Size
from torch_neuronsim.machine.dtypes import DType, bool_, float32, int32, int64

from ..expression import Value, activation, call, column_index, exact, is_nan, lift, where
from ..tiles.scans import logcumsumexp
from .registry import reduction, routine

aten = torch.ops.aten


def _rank(node: Node) -> int:
    return graph.value(graph.first_input(node)).dim()


def _dims(node: Node) -> Sequence[int]:
    """The `dim` argument, where none or an empty list means all."""
    dims = graph.arguments(node).get("dim")
    return [dims] if isinstance(dims, int) else dims or range(_rank(node))


def _listed_dims(node: Node) -> Sequence[int]:
    """Where an empty list means none."""
    dims = list(graph.arguments(node).values())[1]
    return range(_rank(node)) if dims is None else dims


def _accumulating(x: Value, dtype: DType) -> Value:
    """x as the result's dtype, as a sum takes it. Floats that only widen are left to the lanes."""
    return x if dtype is float32 and x.dtype.is_float else x.to(dtype)


def _reduce_by(op: str) -> Any:
    def rule(x: Value, *, dtype: DType) -> Value:
        on_bools = {"add": "maximum", "multiply": "minimum"}.get(op, op)
        return _accumulating(x, dtype).reduce(on_bools if dtype is bool_ else op)

    return rule


reduction(aten.sum.default, aten.sum.dim_IntList, axes=_dims)(_reduce_by("add"))
reduction(aten.prod.default, aten.prod.dim_int, axes=_dims)(_reduce_by("multiply"))
reduction(aten.amax.default, aten.max.default, axes=_dims)(_reduce_by("maximum"))
reduction(aten.amin.default, aten.min.default, axes=_dims)(_reduce_by("minimum"))
reduction(aten.any.default, aten.any.dim, axes=_dims)(lambda x: x.to(bool_).reduce("maximum"))
reduction(aten.any.dims, axes=_listed_dims)(lambda x: x.to(bool_).reduce("maximum"))


def _mean(x: Value, count: Size) -> Value:
    return exact("divide", x.reduce("add"), count)


@reduction(aten.mean.default, aten.mean.dim, axes=_dims)
def mean(x: Value, *, dtype: DType, columns: Size) -> Value:
    return _mean(_accumulating(x, dtype), columns)


@reduction(aten.var_mean.correction, axes=_dims)
def var_mean(x: Value, _: Any, correction: float | None, *, columns: Size) -> tuple[Value, Value]:
    """In two passes, so that a large mean does not cancel the spread away."""
    centre = _mean(x, columns)
    freedom = lift(columns - (1 if correction is None else correction), float32).maximum(0.0)
    return exact("divide", activation("square", x - centre).reduce("add"), freedom), centre


@reduction(aten.var.correction, axes=_dims)
def var(x: Value, dim: Any, correction: float | None, *, columns: Size) -> Value:
    return var_mean(x, dim, correction, columns=columns)[0]


def _positions_of(best: Value, x: Value, columns: Size, elsewhere: Size) -> Value:
    """Each element's column where it is the extreme, which a NaN always is."""
    found = x.eq(best) | is_nan(x) if x.dtype.is_float else x.eq(best)
    # Vector's lanes hold whole numbers up to 2**24.
    position = column_index(float32 if isinstance(columns, int) and columns < 2**24 else int32)
    return where(found, position, elsewhere)


def _extreme(op: str, x: Value, columns: Size) -> tuple[Value, Value]:
    """The extreme of each row, and the first position that holds it."""
    best = x.reduce(op)
    return best, _positions_of(best, x, columns, elsewhere=columns).reduce("minimum").to(int64)


reduction(aten.max.dim, axes=_dims)(lambda x, *, columns: _extreme("maximum", x, columns))
reduction(aten.min.dim, axes=_dims)(lambda x, *, columns: _extreme("minimum", x, columns))
reduction(aten.argmax.default, axes=_dims)(lambda x, *, columns: _extreme("maximum", x, columns)[1])
reduction(aten.argmin.default, axes=_dims)(lambda x, *, columns: _extreme("minimum", x, columns)[1])

reduction(aten.cumsum.default, axes=_dims)(lambda x, *, dtype: _accumulating(x, dtype).scan("add"))
reduction(aten.cumprod.default, axes=_dims)(lambda x, *, dtype: _accumulating(x, dtype).scan("multiply"))


def _running_extreme(op: str, x: Value, columns: Size) -> tuple[Value, Value]:
    """The extreme so far, and the last position that holds it."""
    best = x.scan(op)
    return best, _positions_of(best, x, columns, elsewhere=0).scan("maximum").to(int64)


reduction(aten.cummax.default, axes=_dims)(lambda x, *, columns: _running_extreme("maximum", x, columns))
reduction(aten.cummin.default, axes=_dims)(lambda x, *, columns: _running_extreme("minimum", x, columns))
routine(logcumsumexp, aten.logcumsumexp.default)


@reduction(aten._softmax.default, axes=_dims)
def softmax(x: Value) -> Value:
    weights = activation("exp", x - x.reduce("maximum"))
    return weights / weights.reduce("add")


@reduction(aten._safe_softmax.default, axes=_dims)
def safe_softmax(x: Value, *, dtype: DType) -> Value:
    """Zeros for a row of -inf."""
    x = _accumulating(x, dtype)
    largest = x.reduce("maximum")
    weights = activation("exp", x - where(largest.eq(-math.inf), 0.0, largest))
    return weights / weights.reduce("add").maximum(1.0)


@reduction(aten._log_softmax.default, axes=_dims)
def log_softmax(x: Value) -> Value:
    shifted = x - x.reduce("maximum")
    # The sum lies between 1 and the row's length, well inside the range of the engine's log.
    return shifted - activation("log", activation("exp", shifted).reduce("add"))


def _normalized_dims(node: Node) -> range:
    return range(_rank(node) - len(graph.arguments(node)["normalized_shape"]), _rank(node))


@reduction(aten.native_layer_norm.default, axes=_normalized_dims)
def layer_norm(
    x: Value, _: Any, weight: Value | None, bias: Value | None, eps: float, *, columns: Size
) -> tuple[Value, Value, Value]:
    centre = x.reduce("add") / columns
    deviation = x - centre
    inverse = call("nl.rsqrt", activation("square", deviation).reduce("add") / columns + eps, dtype=float32)
    y = deviation * inverse
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, centre, inverse
