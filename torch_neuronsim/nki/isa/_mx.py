"""The functions of `nki.isa` for the MX formats."""

from collections.abc import Sequence

from ...machine.instruction import Instruction
from ...machine.isa import mx
from ...machine.memory import View
from ._common import _emit, _Name


def nc_matmul_mx(
    dst: View,
    stationary: View,
    moving: View,
    stationary_scale: View,
    moving_scale: View,
    tile_position: Sequence[int] | None = None,
    tile_size: Sequence[int] | None = None,
    accumulate: bool | None = None,
    name: _Name = None,
) -> Instruction:
    matmul = mx.NcMatmulMx(
        dst, stationary, moving, stationary_scale=stationary_scale, moving_scale=moving_scale
    )
    matmul.tile_position, matmul.tile_size = tuple(tile_position or ()), tuple(tile_size or ())
    matmul.accumulate = accumulate
    return _emit(matmul)


def quantize_mx(dst: View, src: View, dst_scale: View, name: _Name = None) -> Instruction:
    return _emit(mx.QuantizeMx(dst, src, dst_scale))
