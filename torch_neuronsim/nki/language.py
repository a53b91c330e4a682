"""`nki.language`: each call returns a new tile, and is built from `nki.isa` instructions.

Operands are tiles with the same partitions, or constants. A [P, 1] tile is broadcast along the free axis.
"""

import builtins
from collections.abc import Callable, Sequence

from ..machine import builder, dtypes
from ..machine.dtypes import DType
from ..machine.memory import Memory, View, new_tile
from ..machine.targets import PARTITIONS, PSUM_BANK_BYTES, PSUM_BANKS
from . import isa

float32, tfloat32, bfloat16, float16 = dtypes.float32, dtypes.tfloat32, dtypes.bfloat16, dtypes.float16
float8_e4m3, float8_e5m2 = dtypes.float8_e4m3, dtypes.float8_e5m2
bool_, uint8, uint16, uint32 = dtypes.bool_, dtypes.uint8, dtypes.uint16, dtypes.uint32
int8, int16, int32, int64 = dtypes.int8, dtypes.int16, dtypes.int32, dtypes.int64

NkiTensor = View
sbuf, psum = Memory.SBUF, Memory.PSUM
hbm = private_hbm = shared_hbm = Memory.HBM
affine_range = sequential_range = static_range = range

Operand = View | float


class _TileSize:
    pmax = gemm_stationary_fmax = PARTITIONS
    gemm_moving_fmax = psum_bank_fmax = PSUM_BANK_BYTES // 4
    psum_bank_fmax_bytes = PSUM_BANK_BYTES
    psum_num_banks = PSUM_BANKS

    @property
    def total_available_sbuf_size(self) -> int:
        """Bytes in one partition of the target being compiled for."""
        return builder.current().target.sbuf_partition_bytes


tile_size = _TileSize()


def ds(start: int, size: int) -> slice:
    return slice(start, start + size)


def ndarray(shape: Sequence[int], dtype: DType, buffer: Memory = sbuf, name: str = "") -> View:
    """A new tensor, which holds stale data until it is written."""
    return builder.current().new_scratch(shape, dtype) if buffer is hbm else new_tile(shape, dtype, buffer)


def full(
    shape: Sequence[int], fill_value: float, dtype: DType, buffer: Memory = sbuf, name: str = ""
) -> View:
    tile = ndarray(shape, dtype, buffer)
    if dtype is int64:
        isa.gpsimd_function(tile, "convert", fill_value)
    else:
        isa.memset(tile, fill_value)
    return tile


def zeros(shape: Sequence[int], dtype: DType, buffer: Memory = sbuf, name: str = "") -> View:
    return full(shape, 0, dtype, buffer)


def load(src: View, dtype: DType | None = None) -> View:
    tile = ndarray(src.shape, dtype or src.dtype)
    isa.dma_copy(tile, src)
    return tile


def store(dst: View, value: View) -> None:
    isa.dma_copy(dst, copy(value) if value.memory is psum else value)


def copy(x: View, dtype: DType | None = None) -> View:
    result = ndarray(x.shape, dtype or x.dtype)
    isa.tensor_copy(result, x)
    return result


def broadcast_to(x: View, shape: Sequence[int]) -> View:
    """A view that repeats x along free axes of size 1."""
    for axis in range(1, len(shape)):
        x = x.broadcast(axis, shape[axis])
    return x


def _result(operands: Sequence[Operand], dtype: DType | None) -> View:
    tiles = [x for x in operands if isinstance(x, View)]
    if dtype is None:
        kinds = {x.dtype for x in tiles if x.dtype.is_float} or {x.dtype for x in tiles}
        dtype = kinds.pop() if len(kinds) == 1 else float32
    return ndarray(builtins.max((x.shape for x in tiles), key=lambda shape: shape[1:]), dtype)


def _named(function: Callable[..., View], name: str) -> Callable[..., View]:
    function.__name__ = function.__qualname__ = name
    return function


def _binary(
    name: str, default: DType | None = None, engine: isa.Engine = isa.engine.unknown
) -> Callable[..., View]:
    def apply(x: Operand, y: Operand, dtype: DType | None = None) -> View:
        result = _result((x, y), dtype or default)
        reverse = not isinstance(x, View) or x.shape != result.shape
        if engine is isa.engine.gpsimd:
            x, y = (copy(v) if isinstance(v, View) and v.memory is psum else v for v in (x, y))
        data, other = (y, x) if reverse else (x, y)
        assert isinstance(data, View)
        if isinstance(other, View) and other.free_size > 1:
            other = copy(other) if other.memory is psum and data.memory is psum else other
            other = broadcast_to(other, result.shape)
            isa.tensor_tensor(result, *((other, data) if reverse else (data, other)), name, engine=engine)
        else:
            scalar = copy(other, float32) if isinstance(other, View) and other.dtype is not float32 else other
            isa.tensor_scalar(result, data, name, scalar, reverse, engine=engine)
        return result

    return _named(apply, name)


def _activation(name: str) -> Callable[..., View]:
    def apply(x: View, dtype: DType | None = None) -> View:
        result = ndarray(x.shape, dtype or x.dtype)
        isa.activation(result, name, x)
        return result

    return _named(apply, name)


def _reduction(name: str, op: str) -> Callable[..., View]:
    def apply(x: View, axis: int | Sequence[int], dtype: DType | None = None, keepdims: bool = False) -> View:
        axes = tuple(a % x.ndim for a in ([axis] if isinstance(axis, int) else axis))
        shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes]
        result = ndarray(shape, dtype or x.dtype)
        isa.tensor_reduce(result, op, x, axes)
        return result

    return _named(apply, name)


add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
maximum = _binary("maximum")
minimum = _binary("minimum")
power = _binary("power", engine=isa.engine.gpsimd)
equal = _binary("equal", bool_)
not_equal = _binary("not_equal", bool_)
less = _binary("less", bool_)
less_equal = _binary("less_equal", bool_)
greater = _binary("greater", bool_)
greater_equal = _binary("greater_equal", bool_)
logical_and = _binary("logical_and", bool_)
logical_or = _binary("logical_or", bool_)
logical_xor = _binary("logical_xor", bool_)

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
gelu = _activation("gelu")
gelu_apprx_tanh = _activation("gelu_apprx_tanh")
silu = _activation("silu")
softplus = _activation("softplus")
mish = _activation("mish")
sin = _activation("sin")
arctan = _activation("arctan")

sum = _reduction("sum", "add")
prod = _reduction("prod", "multiply")
max = _reduction("max", "maximum")
min = _reduction("min", "minimum")


def reciprocal(x: View, dtype: DType | None = None) -> View:
    result = ndarray(x.shape, dtype or x.dtype)
    isa.reciprocal(result, x)
    return result


def rsqrt(x: View, dtype: DType | None = None) -> View:
    """On GpSimd, whose form has no limit of range."""
    result = ndarray(x.shape, dtype or x.dtype)
    isa.tensor_scalar(result, copy(x) if x.memory is psum else x, "rsqrt", 0.0, engine=isa.engine.gpsimd)
    return result


def where(condition: View, x: Operand, y: Operand, dtype: DType | None = None) -> View:
    tiles = [v for v in (x, y) if isinstance(v, View)]
    result = _result((condition, x, y), dtype or (tiles[0].dtype if tiles else float32))
    if isinstance(y, View):
        isa.tensor_copy(result, broadcast_to(y, result.shape))
    else:
        isa.memset(result, y)
    if isinstance(x, View):
        x = broadcast_to(x if x.dtype is result.dtype else copy(x, result.dtype), result.shape)
    isa.tensor_copy_predicated(result, x, broadcast_to(condition, result.shape))
    return result
