"""Fake kernels for the gradients of interpolation, most of which PyTorch cannot give symbolic sizes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_neuronsim._torch import DispatchKey, suggest_memory_format

_MODES = (
    *(f"{stem}{rank}d" for stem in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{mode}" for mode in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
)


def _like_input(gradient: Tensor, size: Sequence[int], shape: Sequence[int], *_: Any, **__: Any) -> Tensor:
    layout = suggest_memory_format(gradient)
    return torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=layout)


for _mode in _MODES:
    _op = getattr(torch.ops.aten, f"{_mode}_backward").default
    if DispatchKey.Meta not in _op.py_kernels:
        _op.py_impl(DispatchKey.Meta)(_like_input)
