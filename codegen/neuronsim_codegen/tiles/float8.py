"""PyTorch's fp8 types, which lie in HBM as bytes.

Before v4 the chip's e4m3 ends at 240: it reads PyTorch's top binade, 256 to 448, as Inf and NaN.
"""

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.dtypes import DType, e4m3_of, float8_e4m3, float8_e4m3fn
from torch_neuronsim.machine.memory import View

from .loops import pieces, shared, step_size, target
from .matmul import PANEL, accumulate, even_chunks
from .matrix import Matrix
from .transpose import LANES

# Times this, float32 overflows for 1.875, which is where NaN's bits land, and not for 1.75, where 448's do.
_OVERFLOWS_NAN = 1.1 * 2.0**127
_SCANNED_COLUMNS = 4 * PANEL


def on_chip(kind: DType) -> DType:
    """The chip's type for such bytes."""
    return e4m3_of(target().generation) if kind is float8_e4m3fn else kind


def from_float8(stored: View, kind: DType, dtype: DType = nl.float32) -> View:
    """The values of a tile of bytes."""
    if on_chip(kind) is kind:
        return nl.copy(stored.view(kind), dtype)
    # Moved up by seven places, the bits are those of a float16 that is 256 times too small.
    extended, small = nl.copy(stored.view(nl.int8), nl.int16), nl.ndarray(stored.shape, nl.float16)
    word, mask = (nl.int16, 0xBF80) if stored.shape[-1] % 2 else (nl.int32, 0xBF80BF80)
    nisa.tensor_scalar(
        small.view(word), extended.view(word), nl.left_shift, 7, op1=nl.bitwise_and, operand1=mask
    )
    nan_or_zero = nl.ndarray(stored.shape, nl.float16)
    nisa.tensor_scalar(nan_or_zero, small, nl.multiply, _OVERFLOWS_NAN, op1=nl.multiply, operand1=0.0)
    return nl.multiply(nl.add(small, nan_or_zero), 256, dtype)


def from_e8m0(codes: View) -> View:
    """Moved up by seven places, a code is a bfloat16. Only the ends need more: 0 is 2^-127, and 255 is NaN."""
    bits, powers = nl.ndarray(codes.shape, nl.int16), nl.ndarray(codes.shape, nl.bfloat16)
    nisa.tensor_scalar(bits, codes, nl.multiply, 128, op1=nl.maximum, operand1=64)
    nisa.scalar_tensor_tensor(
        powers, bits.view(nl.bfloat16), nl.multiply, 0.0, nl.add, bits.view(nl.bfloat16)
    )
    return powers


def to_float8(x: View, kind: DType, dtype: DType = nl.uint8) -> View:
    """The bytes of the nearest values. As in PyTorch, e4m3fn saturates and e5m2 overflows to Inf."""
    if kind is not float8_e4m3fn:
        return nl.copy(x, kind).view(dtype)
    clamped = nl.ndarray(x.shape, kind if on_chip(kind) is kind else nl.float32)
    nisa.tensor_scalar(clamped, x, nl.minimum, kind.largest, op1=nl.maximum, operand1=-kind.largest)
    if clamped.dtype is kind:
        return clamped.view(dtype)
    # From 1 up, half of the value is rounded, and the exponent of that is raised by one.
    raised, factor = (nl.ndarray(x.shape, nl.bfloat16) for _ in range(2))
    nisa.tensor_scalar(raised, nl.abs(clamped), nl.greater_equal, 1.0, op1=nl.multiply, operand1=8.0)
    nisa.tensor_scalar(factor, raised, nl.multiply, -1 / 16, op1=nl.add, operand1=1.0)
    return nl.add(nl.multiply(clamped, factor, float8_e4m3).view(nl.uint8), raised, dtype)


def exceeds_e4m3(out: View, x: View) -> None:
    """The Tensor engine sums each column as the older e4m3, in which a byte of the top binade is not finite."""
    columns = x.shape[-1]
    matrix, out = Matrix.of(x.view(float8_e4m3), columns), out.expand_dim(0)

    def locate(stripe: range) -> tuple[int, list[tuple[View, int]]]:
        return len(stripe), [(x, stripe.start * x.strides[-1]), (out, stripe.start)]

    for stripe in shared(pieces(columns, step_size(columns, _SCANNED_COLUMNS, LANES)), locate):
        ones = nl.ones((LANES, 4, 1), float8_e4m3)
        sums = {part: nl.ndarray((1, len(part)), nl.float32, nl.psum) for part in pieces(len(stripe), PANEL)}
        for chunk in even_chunks(x.size // columns, 4 * LANES):
            tile = matrix.load_folded(chunk, stripe, float8_e4m3)
            for part, total in sums.items():
                accumulate(total, ones, tile[:, :, part.start : part.stop], len(chunk), rearranges=True)
        flags = nl.ndarray((1, len(stripe)), nl.float32)
        for part, total in sums.items():
            into = flags[:, part.start : part.stop]
            nisa.tensor_scalar(into, total, nl.multiply, 0.0, op1=nl.not_equal, operand1=0.0)
        nl.store(out[:, stripe.start : stripe.stop], flags)
