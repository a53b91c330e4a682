"""The chip's element types, and the casts between them and its fp32 lanes."""

import functools
from typing import Any, Self

import ml_dtypes
import numpy as np
import torch

from .errors import ProgramError


class DType(str):
    """An element type. As in AWS's interface it is a string, its name.

    `storage` is the torch dtype that holds its bits in a simulated memory.
    """

    def __new__(cls, name: str, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls, name)

    def __init__(
        self,
        name: str,
        storage: torch.dtype,
        itemsize: int,
        mantissa_bits: int = 0,
        min_exponent: int = 0,
        largest: float = 0.0,
    ) -> None:
        self.name, self.storage, self.itemsize = name, storage, itemsize
        self.mantissa_bits, self.min_exponent, self.largest = mantissa_bits, min_exponent, largest

    @property
    def is_float(self) -> bool:
        return self.mantissa_bits > 0

    @property
    def dtype(self) -> np.dtype:
        """NumPy's own. It has no packed types, so each is a structure with one field of that name."""
        if self.endswith("_x4"):
            return np.dtype([(self.name, f"u{self.itemsize}")])
        name = "float32" if self is tfloat32 else self.name
        return np.dtype(getattr(ml_dtypes, name, name))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name


float32 = DType("float32", torch.float32, 4, 23, -126, torch.finfo(torch.float32).max)
tfloat32 = DType("tfloat32", torch.float32, 4, 10, -126, (2 - 2**-10) * 2.0**127)
bfloat16 = DType("bfloat16", torch.bfloat16, 2, 7, -126, torch.finfo(torch.bfloat16).max)
float16 = DType("float16", torch.float16, 2, 10, -14, 65504.0)
float8_e5m2 = DType("float8_e5m2", torch.float8_e5m2, 1, 2, -14, 57344.0)
# Not torch's float8_e4m3fn: the patterns that mean 256 to 448 there are Inf and NaN here.
float8_e4m3 = DType("float8_e4m3", torch.uint8, 1, 3, -6, 240.0)
float8_e4m3fn = DType("float8_e4m3fn", torch.float8_e4m3fn, 1, 3, -6, 448.0)
bool_ = DType("bool_", torch.uint8, 1)
uint8 = DType("uint8", torch.uint8, 1)
uint16 = DType("uint16", torch.uint16, 2)
uint32 = DType("uint32", torch.uint32, 4)
int8 = DType("int8", torch.int8, 1)
int16 = DType("int16", torch.int16, 2)
int32 = DType("int32", torch.int32, 4)
# The MX formats: four values in an element, the first in its lowest bits, and the exponents that scale them.
float8_e4m3fn_x4 = DType("float8_e4m3fn_x4", torch.uint32, 4)
float8_e5m2_x4 = DType("float8_e5m2_x4", torch.uint32, 4)
float4_e2m1fn_x4 = DType("float4_e2m1fn_x4", torch.uint16, 2)
float8_e8m0fnu = DType("float8_e8m0fnu", torch.uint8, 1)
# Our extension: only DMA and `gpsimd_function` take it.
int64 = DType("int64", torch.int64, 8)

FLOAT8 = {t.storage: t for t in (float8_e4m3fn, float8_e5m2)}
MX_FLOAT8 = {float8_e4m3fn_x4: float8_e4m3fn, float8_e5m2_x4: float8_e5m2}
MX = {*MX_FLOAT8, float4_e2m1fn_x4, float8_e8m0fnu}
E2M1_VALUES = tuple(sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
# PyTorch's MX types, which a graph can only move, view, or hand to a product.
TORCH_MX = (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)
# How a graph's tensors lie in HBM. Not every chip has PyTorch's fp8 types, so those are bytes.
FROM_TORCH = {
    torch.bool: bool_,
    **dict.fromkeys((*FLOAT8, *TORCH_MX), uint8),
    **{t.storage: t for t in (float32, bfloat16, float16, uint8, int8, int16, int32, int64)},
}
BY_NAME = {t.name: t for t in list(globals().values()) if isinstance(t, DType)}

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def e4m3_of(generation: int) -> DType:
    """How a NeuronCore reads the bytes of torch's float8_e4m3fn. Only from v4 on does it have that type."""
    return float8_e4m3fn if generation >= 4 else float8_e4m3


def named(given: Any) -> DType:
    """Ours, for one of NumPy's or torch's or a name."""
    name = given if isinstance(given, str) else getattr(given, "__name__", str(given)).removeprefix("torch.")
    if (found := BY_NAME.get("bool_" if name == "bool" else name)) is None:
        raise ProgramError(f"the chip has no dtype {name}; use one of {list(BY_NAME)}")
    return found


def bits(stored: torch.Tensor) -> torch.Tensor:
    """The same memory as signed integers, which torch can select and index whatever the width."""
    return stored.view(_SIGNED[stored.itemsize])


@functools.cache
def _e4m3_values() -> torch.Tensor:
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    values = torch.where(values.abs() > 256, torch.nan, values)
    return torch.where(values.abs() == 256, values * torch.inf, values)


def widen(stored: torch.Tensor, dtype: DType) -> torch.Tensor:
    """The fp32 values of stored elements."""
    return _e4m3_values().take(stored.long()) if dtype is float8_e4m3 else stored.float()


def narrow(
    stored: torch.Tensor, values: torch.Tensor, dtype: DType, noise: torch.Generator | None = None
) -> None:
    """Write fp32 values as `dtype`: to nearest even, or stochastically if given a source of noise."""
    if dtype is float32 or (noise is None and dtype in (bfloat16, float16)):
        stored.copy_(values)
    elif not dtype.is_float:
        limits = torch.iinfo(dtype.storage)
        exact = values.double() if dtype.itemsize > 2 else values
        stored.copy_(exact.round().nan_to_num_(0).clamp_(limits.min, limits.max))
    elif dtype is float8_e4m3:
        rounded = _round_mantissa(values, dtype, noise).clamp_(-256, 256)
        stored.copy_(rounded.to(torch.float8_e4m3fn).view(torch.uint8))
    else:
        stored.copy_(_round_mantissa(values, dtype, noise))


def _round_mantissa(values: torch.Tensor, dtype: DType, noise: torch.Generator | None) -> torch.Tensor:
    exponent_bits = values.view(torch.int32) & 0x7F800000
    binade = exponent_bits.view(torch.float32).clamp(2.0**dtype.min_exponent, 2.0**127)
    step = binade * 2.0**-dtype.mantissa_bits
    steps = values / step
    if noise is None:
        rounded = steps.round()
    else:
        below = steps.floor()
        rounded = below + (torch.rand(steps.shape, generator=noise, dtype=torch.float32) < steps - below)
    rounded *= step
    return torch.where(rounded.abs() > dtype.largest, rounded * torch.inf, rounded)
