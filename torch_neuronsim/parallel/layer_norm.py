"""A layer norm for activations that are shared out along the sequence."""

from typing import Any

import torch
from torch import nn

from .base import Marking
from .core import host_device


class LayerNorm(Marking, nn.LayerNorm):
    """With the flag, its parameters are tagged: each rank's gradients are partial until they are summed."""

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        sequence_parallel_enabled: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, host_device(device), dtype)
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self._mark_parameters()

    def _mark_parameters(self) -> None:
        for parameter in self.parameters():
            vars(parameter).update(sequence_parallel_enabled=self.sequence_parallel_enabled)
