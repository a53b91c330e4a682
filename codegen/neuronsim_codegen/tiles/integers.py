"""Exact arithmetic, which Vector's fp32 lanes cannot do, on GpSimd."""

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.dtypes import DType
from torch_neuronsim.machine.memory import View


def exact(op: str, *operands: View | float, dtype: DType | None = None) -> View:
    """A new tile from `gpsimd_function`. A [P, 1] operand is broadcast, and one in PSUM is copied out."""
    tiles = [x for x in operands if isinstance(x, View)]
    result = nl.ndarray(max(x.shape for x in tiles), dtype or tiles[0].dtype)

    def reachable(x: View) -> View:
        return nl.broadcast_to(nl.copy(x) if x.buffer is nl.psum else x, result.shape)

    nisa.gpsimd_function(result, op, *(reachable(x) if isinstance(x, View) else x for x in operands))
    return result


def reduce(op: str, x: View) -> View:
    """Reduce each row by halves."""
    while (count := x.shape[1]) > 1:
        half = count // 2
        reduced = exact(op, x[:, :half], x[:, count - half :])
        if count % 2:
            nisa.gpsimd_function(reduced[:, :1], op, reduced[:, :1], x[:, half : half + 1])
        x = reduced
    return x


def scan(op: str, x: View) -> View:
    """The running reduction of each row, in as many steps as its length has bits."""
    count, distance = x.shape[1], 1
    while distance < count:
        following = nl.ndarray(x.shape, x.dtype)
        nisa.gpsimd_function(following[:, :distance], "convert", x[:, :distance])
        nisa.gpsimd_function(following[:, distance:], op, x[:, distance:], x[:, : count - distance])
        x, distance = following, 2 * distance
    return x


def bitcast(x: View, dtype: DType | None = None) -> View:
    return (nl.copy(x) if x.buffer is nl.psum else x).view(dtype or x.dtype)
