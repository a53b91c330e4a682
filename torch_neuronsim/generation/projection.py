"""Linear layers that hold their weights as the Tensor engine streams them: [inputs, outputs]."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.quantization import LEVEL_DTYPES, scaled_mm
from ..parallel.base import UNSHARDED, ParallelLayer, Split
from .config import NeuronConfig

INPUTS, OUTPUTS = 0, 1


class Source(NamedTuple):
    """A linear layer of the checkpoint. `order` gives its feature at each place of the sharded axis."""

    path: str
    inputs: int
    outputs: int
    order: Tensor | None = None


class Projection(ParallelLayer):
    """Linear layers of the checkpoint, side by side, with `axis` sharded among the ranks.

    Sharded along its inputs, it gives a partial sum, and the bias is left for whoever completes that.
    """

    scale: Tensor | None

    def __init__(
        self, sources: Sequence[Source], axis: int, bias: bool, config: NeuronConfig, exact: bool = False
    ) -> None:
        super().__init__(config.torch_dtype, "meta")
        self.sources, self.axis, self.kind = sources, axis, config.quantization_dtype
        kept = config.modules_to_not_convert or ()
        exact = exact or not config.quantized or any(f".{k}." in f".{s.path}." for k in kept for s in sources)
        sizes = tuple((s.inputs, s.outputs)[axis] if s.order is None else len(s.order) for s in sources)
        split = Split(axis, self._rank_groups, sizes, tuple(n + -n % self._rank_groups.size for n in sizes))
        shape = split.shape((sources[0].inputs, sources[0].outputs), sum(split.local_sizes))
        stored = self.dtype if exact else torch.uint8
        self._set_shard("weight", torch.empty(shape, dtype=stored, device="meta"), split)
        by_output = Split(0, split.groups, sizes, split.padded) if axis else Split.of(0, UNSHARDED, shape[1])
        self._add_bias(bias, by_output)
        if exact:
            self.register_parameter("scale", None)
        else:
            self._set_shard("scale", torch.empty(shape[1], device="meta"), by_output)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        rows = (
            rows @ self.weight if self.scale is None else scaled_mm(rows, self.weight, self.scale, self.kind)
        )
        return (self.biased(rows) if self.axis == OUTPUTS else rows).unflatten(0, x.shape[:-1])

    def biased(self, x: Tensor) -> Tensor:
        return x if self.bias is None else x + self.bias

    def _adapt_checkpoint(self, checkpoint: dict[str, Any], prefix: str) -> None:
        for name, held in self.named_parameters():
            parts = [self._take(checkpoint, source, name, held) for source in self.sources]
            checkpoint[prefix + name] = torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def _take(self, checkpoint: dict[str, Any], source: Source, name: str, held: Tensor) -> Tensor:
        key, is_weight = f"{source.path}.{name}", name == "weight"
        if (given := checkpoint.pop(key, None)) is None:
            raise ValueError(f"The checkpoint has no {key}. Check that it belongs to this config.")
        if name == "scale":
            given = given.flatten().expand(source.outputs) if given.numel() == 1 else given.flatten()
        shape = (source.outputs, source.inputs)[: held.dim()]
        dtype = LEVEL_DTYPES[self.kind] if held.itemsize == 1 else held.dtype
        if given.shape != shape or (1 in (given.itemsize, dtype.itemsize) and given.dtype != dtype):
            raise ValueError(
                f"The checkpoint's {key} is {given.dtype}{list(given.shape)}, and the config needs "
                f"{dtype}{list(shape)}. Check that they belong together."
            )
        given = given.to(dtype).view(held.dtype).t()
        if source.order is None or not (is_weight or self.axis == OUTPUTS):
            return given
        dim = self.axis if is_weight else 0
        with_zero = torch.cat([given, torch.zeros_like(given.narrow(dim, 0, 1))], dim)
        return with_zero.index_select(dim, source.order.where(source.order >= 0, given.shape[dim]))
