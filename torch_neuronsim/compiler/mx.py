"""The MX formats in a graph: fp8 or e2m1 elements, in blocks of 32 that share a power of two."""

import torch
from torch import Tensor

from .primitives import define

BLOCK = 32


def from_e8m0(scale: Tensor) -> Tensor:
    """The byte is a float32's exponent. The two ends, 2^-127 and NaN, also have its first fraction bit."""
    code = scale.view(torch.uint8).int()
    exponent = code << 23
    return torch.where((code == 0) | (code == 255), exponent | 1 << 22, exponent).view(torch.float32)


def from_e2m1(code: Tensor) -> Tensor:
    step = torch.where(code > 7, code.float() - 8, code.float())
    magnitude = torch.where(step < 4, step / 2, torch.where(step < 6, step - 2, 2 * step - 8))
    return torch.where(code > 7, -magnitude, magnitude)


def dequantize(elements: Tensor, scale: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """From [rows, depth] in fp8 or pairs of e2m1, the low nibble first, and [rows, depth / 32] exponents."""
    if elements.dtype in (torch.float4_e2m1fn_x2, torch.uint8):
        packed = elements.view(torch.uint8)
        elements = from_e2m1(torch.stack([packed & 15, packed >> 4], -1).flatten(1))
    blocks = elements.to(dtype).unflatten(1, (-1, BLOCK))
    return (blocks * from_e8m0(scale).to(dtype).unsqueeze(2)).flatten(1)


# a @ b.T in float32, where each operand and its scales are as `dequantize` takes them.
mx_mm = define(
    "mx_mm(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale) -> Tensor",
    lambda a, b, a_scale, b_scale: dequantize(a, a_scale) @ dequantize(b, b_scale).T,
    lambda a, b, a_scale, b_scale: a.new_empty(a.shape[0], b.shape[0], dtype=torch.float32),
)
