"""The functions of `nki.language` that work element by element.

Operands are tiles or constants. An axis of size 1 is broadcast, which costs a copy if it is the partitions'.
"""

import functools
import math
from collections.abc import Callable, Sequence

from ..machine import dtypes
from ..machine.dtypes import DType, bool_, float32
from ..machine.instruction import require
from ..machine.memory import View
from ..machine.operators import BITWISE
from . import isa
from ._tensors import _cast, _in_sbuf, broadcast_to, copy, ndarray, psum, sbuf

_Operand = View | float

_FLOATS = (dtypes.bfloat16, float32)
_INTEGERS = (dtypes.uint8, dtypes.int8, dtypes.uint16, dtypes.int16, dtypes.uint32, dtypes.int32)
_PREDICATES = (bool_, dtypes.uint8, dtypes.uint16, dtypes.uint32)
# From here on every float32 is a whole number.
_WHOLE = 2.0**23


def _holds(wide: DType, narrow: DType) -> bool:
    if wide.is_float:
        return wide.mantissa_bits >= narrow.mantissa_bits and wide.largest >= narrow.largest
    signed = [kind.storage.is_signed for kind in (wide, narrow)]
    return signed[0] >= signed[1] and wide.itemsize >= narrow.itemsize + (signed[0] > signed[1])


@functools.cache
def _promoted(*kinds: DType) -> DType:
    """A float beats an integer. Otherwise it is the narrowest dtype that holds both."""
    floats = [kind for kind in kinds if kind.is_float]
    given = floats or [kind for kind in kinds if kind is not bool_] or kinds
    wider = _FLOATS if floats else _INTEGERS
    return next((wide for wide in (*given, *wider) if all(_holds(wide, kind) for kind in given)), float32)


def _result(operands: Sequence[_Operand], dtype: DType | None) -> View:
    tiles = [x for x in operands if isinstance(x, View)]
    require(tiles, "all the operands are constants; give at least one tile")
    if dtype is None:
        dtype = _promoted(*[x.dtype for x in tiles])
        if not dtype.is_float and any(x % 1 for x in operands if not isinstance(x, View)):
            dtype = float32
    shape = tiles[0].shape
    for other in (x.shape for x in tiles[1:] if x.shape != shape):
        shape = _broadcast_shape(shape, other)
    return ndarray(shape, dtype)


def _broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    return tuple(map(max, *((shape[0], *[1] * (rank - len(shape)), *shape[1:]) for shape in shapes)))


def _named(function: Callable[..., View], name: str) -> Callable[..., View]:
    function.__name__ = function.__qualname__ = name
    return function


def _binary(name: str, default: DType | None = None) -> Callable[..., View]:
    def apply(x: _Operand, y: _Operand, dtype: DType | None = None) -> View:
        result = _result((x, y), dtype or default)
        if name == "power":
            x, y = (_in_sbuf(v) if isinstance(v, View) else v for v in (x, y))
        reverse = not isinstance(x, View) or x.free_size < result.free_size
        data, other = (y, x) if reverse else (x, y)
        assert isinstance(data, View)
        data = data if data.shape == result.shape else broadcast_to(data, result.shape)
        if isinstance(other, View) and other.free_size > 1:
            other = broadcast_to(_in_sbuf(other) if data.buffer is psum else other, result.shape)
            isa.tensor_tensor(result, *((other, data) if reverse else (data, other)), name)
            return result
        if isinstance(other, View):
            other = other if name in BITWISE else _cast(other, float32)
            other = other if other.shape[0] == result.shape[0] else broadcast_to(other, (result.shape[0], 1))
        isa.tensor_scalar(result, data, name, other, reverse)
        return result

    return _named(apply, name)


def _unary(name: str, default: DType | None = None) -> Callable[..., View]:
    def apply(x: View, dtype: DType | None = None) -> View:
        result = ndarray(x.shape, dtype or default or x.dtype)
        isa.tensor_scalar(result, x, name, None)
        return result

    return _named(apply, name)


def _activation(name: str) -> Callable[..., View]:
    def apply(x: View, dtype: DType | None = None) -> View:
        result = ndarray(x.shape, dtype or x.dtype)
        isa.activation(result, name, x)
        return result

    return _named(apply, name)


def _remainder(name: str, function: str) -> Callable[..., View]:
    """The chip has no modulo, and x - floor(x / y) * y through a reciprocal misses by y. So it is GpSimd's."""

    def apply(x: _Operand, y: _Operand, dtype: DType | None = None) -> View:
        result = _result((x, y), dtype)
        wide = float32 if _result((x, y), None).dtype.is_float else dtypes.int32
        x, y = (broadcast_to(copy(v, wide), result.shape) if isinstance(v, View) else v for v in (x, y))
        exact = ndarray(result.shape, wide)
        isa.gpsimd_function(exact, function, x, y)
        isa.tensor_copy(result, exact)
        return result

    return _named(apply, name)


add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
maximum = _binary("maximum")
minimum = _binary("minimum")
abs_max = _binary("abs_max")
abs_min = _binary("abs_min")
power = _binary("power")
bitwise_and = _binary("bitwise_and")
bitwise_or = _binary("bitwise_or")
bitwise_xor = _binary("bitwise_xor")
left_shift = _binary("left_shift")
right_shift = _binary("right_shift")
equal = _binary("equal", bool_)
not_equal = _binary("not_equal", bool_)
less = _binary("less", bool_)
less_equal = _binary("less_equal", bool_)
greater = _binary("greater", bool_)
greater_equal = _binary("greater_equal", bool_)
logical_and = _binary("logical_and", bool_)
logical_or = _binary("logical_or", bool_)
logical_xor = _binary("logical_xor", bool_)
logical_not = _unary("logical_not", bool_)
invert = _unary("invert")
bypass = _unary("bypass")
fmod = _remainder("fmod", "fmod")
mod = _remainder("mod", "remainder")

abs = _activation("abs")
square = _activation("square")
sign = _activation("sign")
relu = _activation("relu")
exp = _activation("exp")
log = _activation("log")
sqrt = _activation("sqrt")
tanh = _activation("tanh")
sigmoid = _activation("sigmoid")
erf = _activation("erf")
erf_dx = _activation("erf_dx")
gelu = _activation("gelu")
gelu_dx = _activation("gelu_dx")
gelu_apprx_tanh = _activation("gelu_apprx_tanh")
gelu_apprx_sigmoid = _activation("gelu_apprx_sigmoid")
gelu_apprx_sigmoid_dx = _activation("gelu_apprx_sigmoid_dx")
silu = _activation("silu")
silu_dx = _activation("silu_dx")
softplus = _activation("softplus")
mish = _activation("mish")
sin = _activation("sin")
arctan = _activation("arctan")
prelu = _activation("prelu")


def negative(x: View, dtype: DType | None = None) -> View:
    return multiply(x, -1, dtype)


def reciprocal(x: View, dtype: DType | None = None) -> View:
    result = ndarray(x.shape, dtype or x.dtype)
    isa.reciprocal(result, x)
    return result


def rsqrt(x: View, dtype: DType | None = None) -> View:
    """On GpSimd, whose form has no limit of range."""
    result = ndarray(x.shape, dtype or x.dtype)
    isa.tensor_scalar(result, _in_sbuf(x), "rsqrt", None)
    return result


def divide(x: _Operand, y: _Operand, dtype: DType | None = None) -> View:
    """x times the reciprocal of y, as the chip has no divide."""
    common = _result((x, y), None).dtype
    inverse = reciprocal(y, float32) if isinstance(y, View) else 1 / y if y else math.inf
    return multiply(x, inverse, dtype or (common if common.is_float else float32))


def cos(x: View, dtype: DType | None = None) -> View:
    """Valid up to a magnitude of 3 pi / 2."""
    return sin(subtract(math.pi / 2, abs(x, float32)), dtype or x.dtype)


def tan(x: View, dtype: DType | None = None) -> View:
    return divide(sin(x, float32), cos(x, float32), dtype or x.dtype)


def _nearest(x: View) -> View:
    """The nearest whole number. Adding 2^23 away from zero leaves no bits for a fraction."""
    shift = multiply(sign(x, float32), multiply(less(abs(x, float32), _WHOLE), _WHOLE, float32))
    return subtract(add(x, shift, float32), shift)


def floor(x: View, dtype: DType | None = None) -> View:
    nearest = _nearest(x)
    return subtract(nearest, greater(nearest, x), dtype or x.dtype)


def ceil(x: View, dtype: DType | None = None) -> View:
    nearest = _nearest(x)
    return add(nearest, less(nearest, x), dtype or x.dtype)


def trunc(x: View, dtype: DType | None = None) -> View:
    return multiply(floor(abs(x, float32)), sign(x), dtype or x.dtype)


def where(condition: View, x: _Operand, y: _Operand, dtype: DType | None = None) -> View:
    tiles = [v for v in (x, y) if isinstance(v, View)]
    result = _result((condition, x, y), dtype or (tiles[0].dtype if tiles else float32))
    if isinstance(y, View):
        isa.tensor_copy(result, broadcast_to(y, result.shape))
    else:
        isa.memset(result, y)
    if isinstance(x, View):
        x = broadcast_to(x, result.shape, result.dtype)
    predicate = condition if condition.dtype in _PREDICATES else not_equal(condition, 0)
    isa.tensor_copy_predicated(result, x, broadcast_to(predicate, result.shape))
    return result


def dropout(x: View, rate: _Operand, dtype: DType | None = None) -> View:
    result = ndarray(x.shape, dtype or x.dtype)
    isa.dropout(result, x, rate)
    return result


def random_seed(seed: View) -> None:
    isa.set_rng_seed(seed)


def rand(shape: Sequence[int], dtype: DType, buffer: object = sbuf, name: str = "") -> View:
    """Uniform in [0, 1), with as many random bits as the dtype holds."""
    result, words = ndarray(shape, dtype, buffer, name), ndarray(shape, dtypes.uint32)
    isa.rng(words)
    kept = result.dtype.mantissa_bits + 1
    result[...] = multiply(right_shift(words, 32 - kept), 2.0**-kept, float32)
    return result
