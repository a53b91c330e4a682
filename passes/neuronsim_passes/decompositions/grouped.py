"""Grouped products, and the histogram that counts their groups."""

import torch
from torch import Tensor

from torch_neuronsim.compiler.grouped import grouped_rows, grouped_sums, row_blocks

from .registry import decomposition

aten = torch.ops.aten

# With more bins, adding each element to its own costs less than comparing it with all.
_MOST_COMPARED_BINS = 512


@decomposition(aten._grouped_mm.default)
def grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    if offs is None:
        return torch.bmm(a, b)
    if a.dim() == 3:
        return grouped_mm(b.mT, a.mT, offs).mT
    if b.dim() == 2:
        return grouped_sums(a, b, offs.int())
    return grouped_rows(a, b, row_blocks(offs.int(), a.shape[0]))


@decomposition(aten.histc.default)
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Bins are found in eager's own arithmetic, so that an element on an edge falls on the same side."""
    x = x.reshape(-1)
    if x.numel() == 0:
        return x.new_zeros(bins)
    if min == max:
        low, high = x.amin(), x.amax()
        aten._assert_async.msg(low.isfinite() & high.isfinite(), "torch.histc: the range is not finite")
        low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
    else:
        low, high = x.new_full((), min), x.new_full((), max)
    place = ((x - low) * x.new_full((), bins) / (high - low)).float().floor().clamp(max=bins - 1)
    place = torch.where((x >= low) & (x <= high), place, bins)
    if bins <= _MOST_COMPARED_BINS:
        numbers = torch.arange(bins, dtype=torch.float32, device=x.device)
        return (place == numbers[:, None]).sum(1, dtype=torch.float32).to(x.dtype)
    return (
        place.new_zeros(bins + 1)
        .scatter_add(0, place.long(), torch.ones_like(place))[:bins]
        .to(x.dtype, copy=True)
    )
