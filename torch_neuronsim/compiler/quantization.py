"""Tensors of one byte an element, and the ops that read them.

Before trn3 the chip's e4m3 ends at 240, and PyTorch's at 448, so no fp8 dtype enters a graph. These ops take the bytes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..machine.dtypes import float8_e4m3
from .primitives import define

LEVEL_DTYPES = {"int8": torch.int8, "f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2}
# Rounding a scale to bfloat16 must not take a level past any chip's largest.
_LARGEST_LEVEL = {"int8": 126.5, "f8e4m3": 239.0, "f8e5m2": 57000.0}


def quantize(weight: Tensor, kind: str = "int8", per_tensor: bool = False) -> tuple[Tensor, Tensor]:
    """Levels and scales of an [inputs, outputs] weight, such that it is close to `levels * scales`.

    Scales are bfloat16, which is cheap to repeat over the lanes. There is one for each output, or one in all.
    """
    weight = weight.float()
    largest = weight.abs().amax().unsqueeze(0) if per_tensor else weight.abs().amax(0)
    scales = (largest / _LARGEST_LEVEL[kind]).clamp(min=torch.finfo(torch.float32).tiny).bfloat16()
    levels = weight / scales
    return (levels.round() if kind == "int8" else levels).to(LEVEL_DTYPES[kind]).contiguous(), scales


def _scaled_mm(x: Tensor, levels: Tensor, scales: Tensor, kind: str) -> Tensor:
    return (x.float() @ levels.view(LEVEL_DTYPES[kind]).float() * scales).to(x.dtype)


def _attend_to_e4m3(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    key, value = (x.view(torch.float8_e4m3fn).to(query.dtype) for x in (key, value))
    return torch.empty_like(query).copy_(
        F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    )


scaled_mm = define(
    "scaled_mm(Tensor x, Tensor levels, Tensor scales, str kind) -> Tensor",
    _scaled_mm,
    lambda x, levels, scales, kind: x.new_empty(x.shape[0], levels.shape[1]),
)
# The bytes of the nearest finite e4m3. On the host, that is one which every chip can read.
to_e4m3 = define(
    "to_e4m3(Tensor x) -> Tensor",
    lambda x: x.clamp(-float8_e4m3.largest, float8_e4m3.largest).to(torch.float8_e4m3fn).view(torch.uint8),
)
attend_to_e4m3 = define(
    "attend_to_e4m3(Tensor query, Tensor key, Tensor value, Tensor mask) -> Tensor",
    _attend_to_e4m3,
    lambda query, key, value, mask: torch.empty_like(query),
)
