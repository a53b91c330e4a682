"""Ops that make tensors, or copies of them."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_neuronsim._torch import tree_map

from .registry import RULES, decomposition, keep_whole, use_torch_rules

aten = torch.ops.aten

use_torch_rules(
    aten.as_strided_copy, aten.narrow_copy, aten.new_empty_strided, aten.permute_copy, aten.unbind_copy
)
use_torch_rules(aten.view_copy.dtype)
# Eager raises the base to a power in float64, and float32 would lose digits.
keep_whole(aten.logspace)


@decomposition(aten.full_like.default)
def full_like(
    x: Tensor, value: Any, *, memory_format: torch.memory_format | None = None, **options: Any
) -> Tensor:
    template = torch.empty_like(x, memory_format=memory_format or torch.preserve_format, **options)
    filled = torch.full(x.shape, value, dtype=template.dtype, device=template.device)
    return filled if template.is_contiguous() else aten.copy.default(template, filled)


@decomposition(aten.repeat.default)
def repeat(x: Tensor, repeats: list[int]) -> Tensor:
    shape = [1] * (len(repeats) - x.dim()) + list(x.shape)
    pairs = list(zip(repeats, shape, strict=True))
    spread = x.reshape([n for size in shape for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.clone(memory_format=torch.contiguous_format).view([times * size for times, size in pairs])


@decomposition(*(getattr(aten.linspace, name) for name in aten.linspace.overloads() if "out" not in name))
def linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """Each half counts from its own end, as in eager. Integers are left whole: eager finds them in float64."""
    dtype = dtype or torch.get_default_dtype()
    if dtype not in (torch.float32, torch.bfloat16, torch.float16) or complex in (type(start), type(end)):
        return NotImplemented
    first, last = (
        (x if isinstance(x, Tensor) else torch.scalar_tensor(x, **options)).to(dtype).float()
        for x in (start, end)
    )
    position = torch.arange(steps, **options)
    step = (last - first) / torch.sym_max(steps - 1, 1)
    rising, falling = first + step * position, last - step * (steps - 1 - position)
    return torch.where(position < torch.sym_max(steps // 2, 1), rising, falling).to(dtype)


@decomposition(aten.eye.default, aten.eye.m)
def eye(rows: int, columns: int | None = None, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """PyTorch's rule counts in uint16 from 256 rows on, which neither the chip nor the host can do."""
    if options.get("layout") not in (None, torch.strided):
        return NotImplemented
    sizes = (rows, rows if columns is None else columns)
    down, across = (torch.arange(size, dtype=torch.int32, device=options.get("device")) for size in sizes)
    return (down[:, None] == across).to(dtype or torch.get_default_dtype())


@decomposition(aten.empty_strided.default)
def empty_strided(shape: list[int], strides: list[int], **options: Any) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(span, **options).as_strided(shape, strides)


def _copy_of(view: Any, *args: Any, **kwargs: Any) -> Any:
    return tree_map(lambda x: x.clone(memory_format=torch.contiguous_format), view(*args, **kwargs))


for _name, _overload in (("detach", "default"), ("slice", "Tensor"), ("select", "int"), ("split", "Tensor")):
    _copying, _view = (getattr(getattr(aten, _name + suffix), _overload) for suffix in ("_copy", ""))
    decomposition(_copying)(functools.partial(_copy_of, _view))


@decomposition(aten.view_copy.default)
def view_copy(x: Tensor, shape: list[int]) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(shape)


def _triangle_indices(is_lower: bool, rows: int, columns: int, offset: int = 0, **options: Any) -> Tensor:
    """Each element of the triangle is written to its rank, and the others to a spare place at the end."""
    count = sum(min(max(row + offset + is_lower, 0), columns) for row in range(rows))
    count = count if is_lower else rows * columns - count
    flat = torch.arange(rows * columns, device=options.get("device"))
    places = torch.stack([flat // max(columns, 1), flat % max(columns, 1)])
    inside = places[1] - places[0] <= offset if is_lower else places[1] - places[0] >= offset
    listed = places.new_empty(2, count + 1).index_copy(
        1, torch.where(inside, inside.cumsum(0) - 1, count), places
    )
    return listed[:, :count].to(options.get("dtype") or torch.int64, copy=True).contiguous()


RULES[aten.tril_indices.default] = functools.partial(_triangle_indices, True)
RULES[aten.triu_indices.default] = functools.partial(_triangle_indices, False)
