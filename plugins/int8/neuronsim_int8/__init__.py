"""Keeps the weights of linear layers as int8, with one scale for each output feature.

    y = x @ w + b   ->   load: q, s = quantize(w);   run: y = (x @ q) * s + b

This changes results, so it is on only where it is asked for: `options={"plugins": ["int8"]}`.
"""

import torch
from torch.fx import GraphModule, Node

from neuronsim_codegen import product_lowering
from torch_neuronsim import Context, GraphPass, Lowering, find_weights, hookimpl, quantize

from .linear import int8_linear, int8_linear_kernel

NEURONSIM_OPT_IN = True

aten = torch.ops.aten

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@hookimpl
def neuronsim_graph_passes() -> list[GraphPass]:
    # Running late lets other plugins, such as one that merges projections, see plain matmuls.
    return [GraphPass("quantize_weights", quantize_weights, after="decompose")]


@hookimpl
def neuronsim_lowerings() -> list[Lowering]:
    return [product_lowering(torch.ops.neuronsim_int8.linear.default, int8_linear_kernel)]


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
    product = int8_linear(x, *quantize(weight))
    return product if bias is None else product + bias
