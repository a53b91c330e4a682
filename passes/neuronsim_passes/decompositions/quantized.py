"""PyTorch's quantised products, in terms of ours."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_neuronsim._torch import unset_fake_temporarily, without_dispatch_modes
from torch_neuronsim.compiler import graph, mx
from torch_neuronsim.compiler.quantization import Nibbles, quantized_mm

from .registry import decomposition

aten = torch.ops.aten

# The most products of two signed bytes whose sum float32 still holds exactly.
_EXACT_DEPTH = 1024
_BLOCKS_OF_32 = torch.nn.functional.ScalingType.BlockWise1x32.value


@decomposition(quantized_mm)
def sum_over_nothing(x: Tensor, levels: Tensor, *_: object, **__: object) -> Tensor:
    if not (graph.is_empty(x) or graph.is_empty(levels)):
        return NotImplemented
    return x.new_zeros(x.shape[0], levels.shape[-1], dtype=torch.float32)


@decomposition(aten._scaled_mm.default)
def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """On the CPU PyTorch takes a scale for each tensor or for each row, and ignores `scale_result`."""
    if torch.float8_e8m0fnu in (scale_a.dtype, scale_b.dtype):
        scales = [_unswizzled(scale_a, a), _unswizzled(scale_b, b.T)]
        return _mx_product(a, b, scales, bias, out_dtype)
    if scale_a.numel() not in (1, a.shape[0]) or scale_b.numel() not in (1, b.shape[1]):
        return NotImplemented
    total = quantized_mm(a, b) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return (total if bias is None else total + bias).to(out_dtype or a.dtype)


@decomposition(aten._scaled_mm_v2.default)
def scaled_mm_v2(
    a: Tensor,
    b: Tensor,
    scale_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    if list(recipe_a) == list(recipe_b) == [_BLOCKS_OF_32] and not contraction_dim:
        scales = [_unswizzled(scale_a[0], a, any(swizzle_a)), _unswizzled(scale_b[0], b.T, any(swizzle_b))]
        return _mx_product(a, b, scales, bias, out_dtype)
    by_tensor_or_row = ([0], [1])
    if list(recipe_a) not in by_tensor_or_row or list(recipe_b) not in by_tensor_or_row or contraction_dim:
        return NotImplemented
    return scaled_mm(a, b, scale_a[0], scale_b[0], bias, out_dtype=out_dtype)


def _unswizzled(scale: Tensor, elements: Tensor, is_swizzled: bool = False) -> Tensor | None:
    """As [rows, blocks]. Swizzled scales, CUDA's, come in tiles of 128 by 4, each laid out as [32, 4, 4]."""
    rows, depth = (
        elements.shape[0],
        elements.shape[1] * (2 if elements.dtype is torch.float4_e2m1fn_x2 else 1),
    )
    blocks = depth // mx.BLOCK
    if scale.dtype is not torch.float8_e8m0fnu or depth % mx.BLOCK:
        return None
    if not is_swizzled and scale.shape == (rows, blocks):
        return scale
    down, across = (rows + 127) // 128, (blocks + 3) // 4
    if scale.numel() != down * across * 512:
        return None
    tiles = scale.view(torch.uint8).reshape(down, across, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(down * 128, across * 4)[:rows, :blocks].contiguous()


def _mx_product(
    a: Tensor, b: Tensor, scales: Sequence[Tensor | None], bias: Tensor | None, out_dtype: torch.dtype | None
) -> Tensor:
    """`quantize_products` then reads the operands as they are stored. A bfloat16 holds any MX value exactly."""
    if scales[0] is None or scales[1] is None:
        return NotImplemented
    wide = torch.bfloat16 if out_dtype is torch.bfloat16 else torch.float32
    x, weight = mx.dequantize(a, scales[0], wide), mx.dequantize(b.T, scales[1], wide).T
    return (x @ weight if bias is None else torch.addmm(bias.to(wide), x, weight)).to(out_dtype or a.dtype)


@decomposition(aten._int_mm.default)
def int_mm(a: Tensor, b: Tensor) -> Tensor:
    """The array takes no integers, so the sum is cut into pieces that are exact in float32."""
    depth = _EXACT_DEPTH if a.dtype is torch.int8 else _EXACT_DEPTH // 2
    sums = (quantized_mm(*pair).int() for pair in zip(a.split(depth, 1), b.split(depth), strict=True))
    return functools.reduce(torch.add, sums)


@decomposition(aten._weight_int8pack_mm.default)
def weight_int8pack_mm(x: Tensor, levels: Tensor, scales: Tensor) -> Tensor:
    return (quantized_mm(x, levels.T) * scales).to(x.dtype)


@decomposition(aten._weight_int4pack_mm_for_cpu.default)
def weight_int4pack_mm(x: Tensor, packed: Tensor, group: int, scales_and_offsets: Tensor) -> Tensor:
    """The bytes are [block of outputs, input, pair of outputs]. In a short last block, neighbours pair up."""
    (block, distance), (outputs, inputs) = _int4_packing(), (packed.shape[0], x.shape[1])
    whole, parts = outputs - outputs % block, []
    for start, stop, width, apart in ((0, whole, block, distance), (whole, outputs, outputs - whole, 1)):
        if stop > start:
            levels = packed[start:stop].view(-1, inputs, width // 2).transpose(0, 1)
            scale, offset = (each.T.contiguous() for each in scales_and_offsets[:, start:stop].unbind(2))
            parts.append(quantized_mm(x, levels, None, scale, offset, -8, Nibbles(1, apart)).to(x.dtype))
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


@functools.cache
def _int4_packing() -> tuple[int, int]:
    """The outputs in a block, and how far apart two that share a byte are. Both depend on the host's vector width."""
    with unset_fake_temporarily(), without_dispatch_modes():
        marked = torch.zeros(128, 2, dtype=torch.int32, device="cpu")
        marked[0, 1] = 15
        block = 2 * int(aten._convert_weight_to_int4pack_for_cpu(marked, 1).flatten().argmax())
        marked[1, 0] = 1
        has_neighbours = bool(aten._convert_weight_to_int4pack_for_cpu(marked, 1)[0, 0])
    return block, 1 if has_neighbours else block // 2
