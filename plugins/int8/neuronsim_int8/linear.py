"""The custom op: its meaning in PyTorch, and its kernel."""

from typing import Any

import torch

import torch_neuronsim.nki.language as nl
from neuronsim_codegen import tiles


@torch.library.custom_op("neuronsim_int8::linear", mutates_args=())
def int8_linear(
    x: torch.Tensor, levels: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """(x @ levels) * scales + bias, for x [rows, inputs], int8 levels [inputs, outputs] and scales [outputs]."""
    total = (x.float() @ levels.float()) * scales
    return (total if bias is None else total + bias).to(x.dtype)


@int8_linear.register_fake
def _(x: torch.Tensor, levels: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty(x.shape[0], levels.shape[1])


def int8_linear_kernel(
    out: nl.NkiTensor,
    x: nl.NkiTensor,
    levels: nl.NkiTensor,
    scales: nl.NkiTensor,
    bias: nl.NkiTensor | None,
    *,
    dtype: Any = None,
) -> None:
    """The Tensor engine takes no integers, so the DMA widens the levels on their way from HBM.

    Every level is exact in bfloat16. The scales are applied to the float32 sums as they leave PSUM.
    """
    scales, bias = _spread(scales, out), None if bias is None else _spread(bias, out)
    walked = [out, scales] if bias is None else [out, scales, bias]
    for window, sums in tiles.matmul(x, levels, walked, live=4, dtype=dtype or x.dtype):
        tile = nl.multiply(sums, window.load(scales), out.dtype if bias is None else nl.float32)
        window.store(out, tile if bias is None else nl.add(tile, window.load(bias), out.dtype))


def _spread(tensor: nl.NkiTensor, like: nl.NkiTensor) -> nl.NkiTensor:
    while tensor.ndim < like.ndim:
        tensor = tensor.expand_dim(0)
    for axis, size in enumerate(like.shape):
        tensor = tensor.broadcast(axis, size)
    return tensor
