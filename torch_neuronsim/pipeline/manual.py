"""A pipeline that is given as a list of layers."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from .splitting import even_shares
from .tracing import Tracing


class Chain(nn.Module):
    """Layers called one after another, and named by their positions."""

    def __init__(self, layers: Sequence[nn.Module], loss_fn: Callable[..., Tensor] | None) -> None:
        super().__init__()
        if loss_fn is None:
            raise ValueError(
                "manual_pp_partition needs manual_pp_loss_fn, a function of the output and the labels"
            )
        for position, layer in enumerate(layers):
            self.add_module(str(position), layer)
        # In a tuple, a loss that is a module does not become a child.
        self._parts = tuple(layers), loss_fn

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        layers, _ = self._parts
        for layer in layers:
            inputs = layer(inputs)
        return self.loss(inputs, labels)

    def loss(self, output: Any, labels: Tensor) -> Tensor:
        return self._parts[1](output, labels)

    def tracing(self) -> Tracing:
        return Tracing(self, (), ["inputs", "labels"], methods={self: ["loss"]})

    def cuts(self, stages: int, partition_fn: Callable[..., Any] | None) -> list[str]:
        """`partition_fn(layers, stages)` gives the layers of each stage, in order."""
        layers = list(self._parts[0])
        shares = (
            list(map(len, partition_fn(layers, stages))) if partition_fn else even_shares(len(layers), stages)
        )
        if sum(shares) != len(layers) or 0 in shares:
            raise ValueError(
                f"manual_pp_stage_partition_fn must share out all {len(layers)} layers, not {shares}"
            )
        return [str(end - 1) for end in accumulate(shares[:-1])]
