"""What optimizers are made of. An op on lists becomes one op for each tensor, which then fuse by parameter."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_neuronsim._torch import fma

from .registry import RULES, decomposition

aten = torch.ops.aten

_SAME_NAME = """abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac lerp
lgamma log log10 log1p log2 max mm mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"""

_ON_ONE_TENSOR: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "addcmul": lambda x, y, z, value=1: torch.addcmul(x, y, z, value=value),
    "addcdiv": lambda x, y, z, value=1: torch.addcdiv(x, y, z, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": lambda x, ord=2, dtype=None: x.to(dtype or x.dtype).abs().pow(ord).sum(),
    "copy": aten.copy.default,
    "zero": torch.zeros_like,
}


def _for_each(op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = (arg if isinstance(arg, list | tuple) else [arg] * count for arg in args)
    return [op(*row, **kwargs) for row in zip(*columns, strict=True)]


for _name, _op in _ON_ONE_TENSOR.items():
    _packet = getattr(aten, f"_foreach_{_name}")
    for _overload in (each for each in _packet.overloads() if not each.endswith("out")):
        RULES[getattr(_packet, _overload)] = functools.partial(_for_each, _op)


@decomposition(aten._foreach_addcmul.Tensor)
def add_products(xs: list[Tensor], ys: list[Tensor], zs: list[Tensor], values: Tensor) -> list[Tensor]:
    return _for_each(lambda x, y, z, value: x + value * y * z, xs, ys, zs, values.unbind())


@decomposition(aten._foreach_addcdiv.Tensor)
def add_quotients(xs: list[Tensor], ys: list[Tensor], zs: list[Tensor], values: Tensor) -> list[Tensor]:
    return _for_each(lambda x, y, z, value: x + value * y / z, xs, ys, zs, values.unbind())


@decomposition(fma)
def multiply_and_add(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return x * y + z
