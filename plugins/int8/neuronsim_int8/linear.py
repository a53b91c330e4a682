"""The custom op: its meaning in PyTorch, and its kernel."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

import torch_neuronsim.nki.language as nl
from neuronsim_codegen import tiles


@torch.library.custom_op("neuronsim_int8::linear", mutates_args=())
def int8_linear(x: torch.Tensor, levels: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """(x @ levels) * scales, for x [rows, inputs], int8 levels [inputs, outputs] and scales [outputs]."""
    return ((x.float() @ levels.float()) * scales).to(x.dtype)


@int8_linear.register_fake
def _(x: torch.Tensor, levels: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape[0], levels.shape[1])


def int8_linear_kernel(
    x: nl.NkiTensor,
    levels: nl.NkiTensor,
    scales: nl.NkiTensor,
    walked: Sequence[nl.NkiTensor],
    live: int,
    dtype: Any = None,
) -> Iterator[tuple[Any, nl.NkiTensor]]:
    """The Tensor engine takes no integers, so the DMA widens the levels on their way from HBM.

    Every level is exact in bfloat16. The scales are applied to the float32 sums as they leave PSUM.
    """
    scales = scales.expand_dim(0).broadcast(0, x.shape[0])
    for window, sums in tiles.matmul(x, levels, [*walked, scales], live + 2, dtype):
        yield window, nl.multiply(sums, window.load(scales), nl.float32)
