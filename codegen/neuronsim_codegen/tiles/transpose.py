"""Exchanges the partition axis with a free axis, on the Tensor engine."""

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim.machine.isa.tensor import transposed_dtype
from torch_neuronsim.machine.memory import View

from .loops import as_slice, pieces, target

LANES = nl.tile_size.pmax


def panels(length: int) -> list[tuple[range, int]]:
    """How `length` elements fold onto the partitions: the whole tiles with their height, then a short one."""
    whole, rest = divmod(length, LANES)
    return [
        (span, height)
        for span, height in ((range(whole), LANES), (range(whole, whole + 1), rest))
        if span and height
    ]


def fold(dst: View, src: View, exact: bool = True) -> None:
    """dst[f % 128, f // 128, p] = src[p, f]."""
    for span, height in panels(src.shape[1]):
        part = src[:, nl.ds(span.start * LANES, len(span) * height)].reshape(
            (src.shape[0], len(span), height)
        )
        _transpose(dst[:height, as_slice(span)], part, exact)


def unfold(dst: View, src: View) -> None:
    """dst[p, f] = src[f % 128, f // 128, p]."""
    for span, height in panels(dst.shape[1]):
        part = dst[:, nl.ds(span.start * LANES, len(span) * height)].reshape(
            (dst.shape[0], len(span), height)
        )
        _transpose(part, src[:height, as_slice(span)], exact=True)


def _transpose(dst: View, src: View, exact: bool) -> None:
    """dst[f, n, p] = src[p, n, f].

    The array takes no integers, and before v3 it spreads a NaN or an Inf to its neighbours. Such data goes
    through as planes of raw bits, each small enough for a float to hold, unless it need not be `exact`.
    """
    if src.dtype.is_float and (target().generation >= 3 or not exact):
        _through_array(dst, src)
        return
    unit, carrier = (nl.uint16, nl.float32) if src.dtype.itemsize > 2 else (nl.uint8, nl.bfloat16)
    planes = src.dtype.itemsize // unit.itemsize
    for group in map(as_slice, pieces(src.shape[1], 4)):
        bits, into = src[:, group].view(unit), dst[:, group].view(unit)
        for plane in range(planes):
            _through_array(into[:, :, plane::planes], nl.copy(bits[:, :, plane::planes], carrier))


def _through_array(dst: View, src: View) -> None:
    lanes, count, width = src.shape
    dtype = transposed_dtype(src.dtype, target())
    for group in pieces(count, nl.tile_size.psum_bank_fmax_bytes // (lanes * dtype.itemsize)):
        bank = nl.ndarray((width, len(group), lanes), dtype, nl.psum)
        for slot, index in enumerate(group):
            nisa.nc_transpose(bank[:, slot], src[:, index])
        nisa.tensor_copy(dst[:, as_slice(group)], bank)
