"""Ops on tensors of one byte an element."""

from torch_neuronsim.compiler import quantization
from torch_neuronsim.machine.dtypes import DType, float8_e4m3fn, float8_e5m2, int8

from .. import expression
from ..expression import Value
from ..tiles import quantized
from .registry import product, routine

_LEVELS = {"int8": int8, "f8e4m3": float8_e4m3fn, "f8e5m2": float8_e5m2}


@product(quantization.scaled_mm, axes=lambda _: [-1], multiplied={0: None})
def scaled_mm(x: Value, levels: Value, scales: Value, kind: str, *, narrowed: DType | None) -> Value:
    return (
        expression.product(quantized.matmul_by_levels, x, levels, levels=_LEVELS[kind], dtype=narrowed)
        * scales
    )


routine(quantized.to_e4m3, quantization.to_e4m3)
routine(quantized.attend_to_e4m3, quantization.attend_to_e4m3)
