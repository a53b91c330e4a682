"""Tells what element-wise ops make of one byte or nibble, by applying them to every code.

    where(n > 7, -1, 1) * magnitude(n & 7)   ->   e2m1          exp2(b.float() - 127)   ->   e8m0

So an MX format is recognised by its values, however a model spells their decoding.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from torch_neuronsim._torch import OpOverload, unset_fake_temporarily, without_dispatch_modes
from torch_neuronsim.compiler import graph

aten, prims = torch.ops.aten, torch.ops.prims

CASTS = (aten.clone.default, aten._to_copy.default, prims.convert_element_type.default)

# A tensor's value for each code. That of an 8-bit float is its byte.
Codebook = tuple[Any, ...]


def is_elementwise(node: Node) -> bool:
    op = node.target
    if op is aten.view.dtype:
        return graph.value(node).itemsize == graph.value(graph.first_input(node)).itemsize
    return op in CASTS or (isinstance(op, OpOverload) and torch.Tag.pointwise in op.tags)


def applied(node: Node, inputs: Mapping[Node, Codebook]) -> Codebook:
    """That of an element-wise node, or none if PyTorch cannot compute it for some code."""

    def tensor(source: Node) -> torch.Tensor:
        dtype = graph.value(source).dtype
        if _is_byte_float(dtype):
            return torch.tensor(inputs[source], dtype=torch.uint8, device="cpu").view(dtype)
        return torch.tensor(
            inputs[source], dtype=torch.float64 if dtype.is_floating_point else torch.int64, device="cpu"
        ).to(dtype)

    with unset_fake_temporarily(), without_dispatch_modes():
        try:
            result = node.target(*map_arg(node.args, tensor), **map_arg(node.kwargs, tensor))  # type: ignore[operator]
        except RuntimeError:
            return ()
        result = result.to(graph.value(node).dtype)
        return tuple((result.view(torch.uint8) if _is_byte_float(result.dtype) else result).tolist())


def _is_byte_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def is_e8m0(factors: Sequence[Codebook]) -> bool:
    """Whether their product is 2^(code - 127). Models differ on the end codes, which mean 2^-127 and NaN."""
    return all(len(each) == 256 for each in factors) and all(
        math.isclose(math.prod(each[code] for each in factors), 2.0 ** (code - 127), rel_tol=2**-23)
        for code in range(1, 255)
    )
