"""MXFP8 and MXFP4 tensors have PyTorch's values on every chip, and are read as they are stored."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_neuronsim
from support import assert_same, check, on_device
from torch_neuronsim.runtime import events

E4M3, E5M2, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
E2M1 = torch.from_numpy(np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32))
CLOSE = {"rtol": 1e-4, "atol": 2e-3}


def codes(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def operand(rows, depth, dtype):
    """Elements, exponents, and the values that they stand for."""
    exponents = torch.randint(122, 129, (rows, depth // 32), dtype=torch.uint8)
    if dtype is FP4:
        elements = torch.randint(256, (rows, depth // 2), dtype=torch.uint8)
        values = E2M1[codes(elements).long()]
    else:
        values = (elements := (2 * torch.randn(rows, depth)).to(dtype)).float()
    return elements, exponents, values * exponents.view(E8M0).float().repeat_interleave(32, 1)


def instructions(compiled, *args):
    """The result, and the names of the instructions that gave it."""
    with events.recording() as log:
        result = compiled(*args)
    programs = [event.program for event in log if hasattr(event, "program")]
    return result, {each.name for x in programs for block in x.blocks() for each in block.instructions}


def swizzled(scale):
    padded = F.pad(scale, (0, -scale.shape[1] % 4, 0, -scale.shape[0] % 128))
    return padded.view(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).flatten()


def test_e8m0_is_cast_exactly():
    check(lambda x: (x.float(), x.bfloat16()), torch.arange(256).byte().view(E8M0), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("target", "dtypes", "rows", "depth", "columns"),
    [
        ("trn3", (E4M3, E5M2), 131, 2208, 130),
        ("trn3", (FP4, FP4), 2, 256, 520),
        ("trn2", (FP4, FP4), 70, 64, 16),
        ("trn1", (E4M3, E4M3), 3, 64, 16),
    ],
)
def test_scaled_mm_with_block_scales(target, dtypes, rows, depth, columns):
    (a, a_scale, x), (b, b_scale, w) = operand(rows, depth, dtypes[0]), operand(columns, depth, dtypes[1])
    bias = torch.randn(columns)

    def product(a, b, a_scale, b_scale, bias):
        return torch._scaled_mm(a, b.t(), a_scale, b_scale, bias, out_dtype=torch.float32)

    a_scale, b_scale = swizzled(a_scale), swizzled(b_scale)
    args = a.view(dtypes[0]), b.view(dtypes[1]), a_scale.view(E8M0), b_scale.view(E8M0), bias
    got, used = instructions(on_device(product, target=target, dynamic=False), *args)
    assert_same(got, x @ w.T + bias, **CLOSE)
    assert ("nc_matmul_mx" in used) == (target == "trn3")


def test_plain_scales_and_the_second_version():
    (a, a_scale, x), (b, b_scale, w) = operand(128, 128, E4M3), operand(128, 128, E4M3)
    blocks, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4

    def products(a, b, a_plain, b_plain, a_scale, b_scale):
        second = F.scaled_mm(
            a, b.t(), a_scale, blocks, b_scale, blocks, swizzle, swizzle, output_dtype=torch.float32
        )
        return torch._scaled_mm(a, b.t(), a_plain, b_plain, out_dtype=torch.float32), second

    scales = (each.view(E8M0) for each in (a_scale, b_scale, swizzled(a_scale), swizzled(b_scale)))
    got, used = instructions(on_device(products, target="trn3"), a, b, *scales)
    assert_same(got, (x @ w.T,) * 2, **CLOSE)
    assert "nc_matmul_mx" in used


def by_table(packed, exponents, table):
    """As gpt-oss's weights are widened."""
    packed = packed.view(len(packed), -1, 16)
    values = table.new_empty(*packed.shape[:2], 32)
    values[..., 0::2], values[..., 1::2] = table[(packed & 15).int()], table[(packed >> 4).int()]
    return torch.ldexp(values, exponents.int().unsqueeze(2) - 127).flatten(1)


def by_shifts(packed, exponents, table):
    code = codes(packed).int()
    normal = (code & 7) + 252 << 22
    magnitude = torch.where(code & 6 > 0, normal, (code & 1) * (126 << 23))
    values = (magnitude | (code & 8) << 28).view(torch.float32).to(table.dtype)
    return values * (2.0 ** (exponents.to(table.dtype) - 127)).repeat_interleave(32, 1)


def by_casts(elements, exponents, table):
    scale = exponents.view(E8M0).to(table.dtype)
    return (elements.to(table.dtype).unflatten(1, (-1, 32)) * scale.unsqueeze(2)).flatten(1)


@pytest.mark.parametrize(
    ("target", "widen", "rows"),
    [("trn3", by_table, 2), ("trn1", by_table, 40), ("trn2", by_shifts, 40), ("trn3", by_casts, 2)],
)
def test_a_weight_is_widened_on_chip_for_an_activation_that_is_not_mx(target, widen, rows):
    elements, exponents, weight = operand(256, 512, E4M3 if widen is by_casts else FP4)
    x = torch.randn(rows, 512).bfloat16()

    def linear(x, *stored):
        return F.linear(x, widen(*stored))

    args = x, elements, exponents, E2M1.bfloat16()
    assert_same(widen(*args[1:]).float(), weight)
    with torch_neuronsim.profile() as profile:
        assert_same(
            on_device(linear, target=target, dynamic=False)(*args), linear(*args), rtol=2**-7, atol=1e-3
        )
    assert profile.summary()["hbm_write_bytes"] < weight.numel()


def test_a_table_with_other_levels_gives_its_own_values():
    elements, exponents, _ = operand(24, 64, FP4)
    args = torch.randn(3, 64), elements, exponents, torch.randn(16)
    check(lambda x, *stored: F.linear(x, by_table(*stored)), *args, **CLOSE)


@pytest.mark.parametrize(("base", "is_mx"), [(2.0, True), (1.5, False)])
def test_two_dequantised_operands_are_multiplied_as_mx_if_their_scales_are_powers_of_two(base, is_mx):
    def linear(a, a_scale, *stored):
        x = a.float() * (base ** (a_scale.float() - 127)).repeat_interleave(32, 1)
        return F.linear(x, by_shifts(*stored))

    args = *operand(5, 128, E4M3)[:2], *operand(24, 128, FP4)[:2], E2M1
    got, used = instructions(on_device(linear, target="trn3"), *args)
    assert_same(got, linear(*args), **CLOSE)
    assert ("nc_matmul_mx" in used) == is_mx
