"""Serves any batch size with a model that was traced for one."""

from collections.abc import Callable, Sequence

import torch

from ..aot.captured import Captured

Run = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


def run_in_pieces(run: Run, captured: Captured, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    sizes = {x.shape[:1] for x in inputs}
    traced = {spec.shape[:1] for spec in captured.inputs}
    if len(sizes) != 1 or len(traced) != 1 or () in sizes | traced:
        raise ValueError(
            "Dynamic batching needs all inputs to share dimension 0. Their shapes are "
            f"{[list(x.shape) for x in inputs]}, traced as {[list(spec.shape) for spec in captured.inputs]}."
        )
    (total,), (batch,) = sizes.pop(), traced.pop()
    if reason := captured.mismatch([(batch, *x.shape[1:]) for x in inputs]):
        given = [list(x.shape) for x in inputs]
        raise ValueError(f"Dynamic batching lets only dimension 0 vary, and the inputs are {given}. {reason}")
    pieces = [
        [_padded(x[start : start + batch], batch) for x in inputs] for start in range(0, total or 1, batch)
    ]
    outputs = [_joined(parts, total, batch) for parts in zip(*map(run, pieces), strict=True)]
    for n in captured.written_inputs:
        inputs[n].detach().copy_(_joined([piece[n] for piece in pieces], total, batch))
    return outputs


def _padded(piece: torch.Tensor, batch: int) -> torch.Tensor:
    return torch.cat([piece, piece.new_zeros(batch - len(piece), *piece.shape[1:])])


def _joined(parts: Sequence[torch.Tensor], total: int, batch: int) -> torch.Tensor:
    if parts[0].dim() == 0 or len(parts[0]) % batch:
        raise ValueError(
            f"An output has shape {list(parts[0].shape)}, whose dimension 0 is not the batch of {batch}, so "
            "pieces cannot be joined. Trace with dynamic_shapes instead."
        )
    return torch.cat(list(parts))[: total * len(parts[0]) // batch]
