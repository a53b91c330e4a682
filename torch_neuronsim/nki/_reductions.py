"""The functions of `nki.language` that reduce the last free axes of a tile."""

import math
from collections.abc import Callable, Sequence

from ..machine.dtypes import DType, bool_, float32
from ..machine.instruction import require
from ..machine.memory import View
from . import isa
from ._elementwise import _named, add, exp, multiply, reciprocal, rsqrt, square, subtract
from ._tensors import ndarray

_Axes = int | Sequence[int]


def _axes(x: View, axis: _Axes) -> list[int]:
    axes = [each + x.ndim * (each < 0) for each in (axis if isinstance(axis, Sequence) else [axis])]
    require(
        axes and set(axes) <= set(range(1, x.ndim)),
        f"axis {axis} is no free axis of shape {x.shape}; to reduce across partitions, use nisa.nc_matmul or "
        "nisa.tensor_partition_reduce",
    )
    return axes


def _reduction(name: str, op: str) -> Callable[..., View]:
    def apply(x: View, axis: _Axes, dtype: DType | None = None, keepdims: bool = False) -> View:
        axes = _axes(x, axis)
        shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes]
        result = ndarray(shape, dtype or x.dtype)
        isa.tensor_reduce(result, op, x, axes)
        return result

    return _named(apply, name)


sum = _reduction("sum", "add")
prod = _reduction("prod", "multiply")
max = _reduction("max", "maximum")
min = _reduction("min", "minimum")
_all = _reduction("all", "logical_and")


def all(x: View, axis: _Axes, dtype: DType | None = None) -> View:
    return _all(x, axis, dtype or bool_)


def mean(x: View, axis: _Axes, dtype: DType | None = None, keepdims: bool = False) -> View:
    count = math.prod(x.shape[each] for each in _axes(x, axis))
    return multiply(sum(x, axis, float32, keepdims), 1 / count, dtype or x.dtype)


average = _named(lambda *args, **kwargs: mean(*args, **kwargs), "average")


def var(x: View, axis: _Axes, dtype: DType | None = None, keepdims: bool = False) -> View:
    deviation = subtract(x, mean(x, axis, float32, keepdims=True), float32)
    return mean(square(deviation), axis, dtype or x.dtype, keepdims)


def softmax(x: View, axis: _Axes = -1, dtype: DType | None = None) -> View:
    weights = exp(subtract(x, max(x, axis, float32, keepdims=True), float32))
    return multiply(weights, reciprocal(sum(weights, axis, keepdims=True)), dtype or x.dtype)


def rms_norm(
    x: View,
    w: View,
    axis: _Axes,
    n: int,
    epsilon: float = 1e-06,
    dtype: DType | None = None,
    compute_dtype: DType | None = None,
) -> View:
    squares = sum(square(x, compute_dtype or float32), axis, float32, keepdims=True)
    scaled = multiply(x, rsqrt(add(multiply(squares, 1 / n), epsilon)), compute_dtype or float32)
    return multiply(scaled, w, dtype or x.dtype)
