"""Keeps the weights of linear layers as int8, with one scale for each output feature.

    y = x @ w + b   ->   load: q, s = quantize(w);   run: y = (x @ q) * s + b

This changes results, so it is on only where it is asked for: `options={"plugins": ["int8"]}`.
"""

import torch
from torch.fx import GraphModule, Node

from torch_neuronsim import Context, GraphPass, Lowering, find_weights, hookimpl

from .linear import int8_linear, int8_linear_kernel

NEURONSIM_OPT_IN = True

aten = torch.ops.aten

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Scales are bfloat16, which is cheap to repeat over the lanes. Rounding one must not take a level past 127.
_LARGEST = 126.5


@hookimpl
def neuronsim_graph_passes() -> list[GraphPass]:
    # Running late lets other plugins, such as one that merges projections, see plain matmuls.
    return [GraphPass("quantize_weights", quantize_weights, after="decompose")]


@hookimpl
def neuronsim_lowerings() -> list[Lowering]:
    return [Lowering(int8_linear, int8_linear_kernel, multiplied={0: None})]


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Levels and scales of an [inputs, outputs] weight, such that it is close to `levels * scales`."""
    weight = weight.float()
    scales = (weight.abs().amax(0) / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny).bfloat16()
    return (weight / scales).round().to(torch.int8).contiguous(), scales


def quantize_weights(module: GraphModule, context: Context) -> None:
    weights = find_weights(module, context)
    for node in module.graph.nodes:
        if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs and node not in weights:
            bias, x, weight = [None, *node.args][-3:]
            if weight in weights and _is_worth_it(weight):
                node.target, node.args = _quantized_linear, (x, weight, bias)


def _is_worth_it(weight: Node) -> bool:
    """A column's scale takes two bytes, so very short columns would grow."""
    held = weight.meta["val"]
    return held.dtype in _FLOATS and held.shape[0] > 2 and held.shape[1] > 0


def _quantized_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return int8_linear(x, *quantize(weight), bias)
