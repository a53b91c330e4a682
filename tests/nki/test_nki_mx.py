"""The MX formats in kernels, against the OCP's definitions as ml_dtypes has them."""

import ml_dtypes
import numpy as np
import pytest
import torch

import torch_neuronsim
import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from torch_neuronsim import nki
from torch_neuronsim.machine.isa.mx import NcMatmulMx
from torch_neuronsim.machine.memory import Memory, new_tile
from torch_neuronsim.machine.targets import TRN3

FORMATS = (nl.float8_e4m3fn_x4, nl.float8_e5m2_x4, nl.float4_e2m1fn_x4)
jit = nki.jit(target="trn3")


def operand(dtype, partitions, columns, seed):
    """Packed data, a scale for each block, and the values as [4 * partitions, columns]."""
    rng = np.random.default_rng(seed)
    elements = (2 * rng.standard_normal((partitions, columns, 4))).astype(getattr(ml_dtypes, dtype[:-3]))
    codes = elements.view(np.uint8)
    packed = codes[..., ::2] | codes[..., 1::2] << 4 if dtype.itemsize == 2 else codes
    scales = rng.integers(124, 130, (partitions // 8, columns), np.uint8)
    values = elements.astype(np.float64) * 2.0 ** (scales.repeat(8, 0)[..., None] - 127.0)
    return packed.reshape(partitions, -1), scales, values.transpose(0, 2, 1).reshape(-1, columns)


@jit
def matmul(a, a_scale, b, b_scale, dtypes=FORMATS[:2]):
    """Twice the product. Both operands' scales share a tile."""
    a, b = (nl.load(x.view(dtype)) for x, dtype in zip((a, b), dtypes, strict=True))
    shared = nl.ndarray((a.shape[0], max(a.shape[1], b.shape[1])), a_scale.dtype)
    scales = shared[:, : a.shape[1]], shared[4:, : b.shape[1]]
    for quadrant in range(a.shape[0] // 32):
        for tile, stored in zip(scales, (a_scale, b_scale), strict=True):
            nisa.dma_copy(tile[nl.ds(32 * quadrant, 4)], stored[nl.ds(4 * quadrant, 4)])
    total, out = (nl.ndarray((a.shape[1], b.shape[1]), nl.float32, x) for x in (nl.psum, nl.shared_hbm))
    for _ in range(2):
        nisa.nc_matmul_mx(total, a, b, *scales)
    nl.store(out, nl.copy(total))
    return out


@pytest.mark.parametrize(("left", "right", "partitions"), [(0, 0, 128), (1, 2, 64), (2, 0, 32)])
def test_a_matmul_applies_each_blocks_scale(left, right, partitions):
    dtypes = FORMATS[left], FORMATS[right]
    (*a, x), (*b, y) = operand(dtypes[0], partitions, 6, 0), operand(dtypes[1], partitions, 9, 1)
    np.testing.assert_allclose(matmul(*a, *b, dtypes), 2 * x.T @ y, rtol=1e-5, atol=1e-2)


def test_arguments_may_have_mx_dtypes():
    dtypes = FORMATS[::2]
    (a, a_scale, x), (b, b_scale, y) = (operand(dtype, 32, 4, 0) for dtype in dtypes)
    arrays = [
        a.view(dtypes[0].dtype),
        a_scale.view(ml_dtypes.float8_e8m0fnu),
        b.view(dtypes[1].dtype),
        b_scale,
    ]
    kinds = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
    tensors = [
        torch.from_numpy(x).view(kind) for x, kind in zip((a, a_scale, b, b_scale), kinds, strict=True)
    ]
    for given in (arrays, tensors):
        np.testing.assert_allclose(matmul(*given, dtypes), 2 * x.T @ y, rtol=1e-5, atol=1e-2)


@jit
def quantize(x, dtype):
    shape = x.shape[0], x.shape[1] // 4
    data, scale = nl.ndarray(shape, dtype), nl.zeros(shape, nl.uint8)
    nisa.quantize_mx(data, nl.load(x), scale)
    results = [nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm) for tile in (data, scale)]
    nl.store(results[0], data)
    nl.store(results[1], scale)
    return results


@pytest.mark.parametrize(("dtype", "largest_exponent"), [(FORMATS[0], 8), (FORMATS[1], 15)])
def test_quantizing_takes_twice_the_scale_of_the_ocps_algorithm(dtype, largest_exponent):
    x = np.random.default_rng(0).lognormal(0, 3, (64, 12)).astype(ml_dtypes.bfloat16)
    x[::3] *= -1
    x[:8, :4], x[8, 0] = 0, np.inf
    data, scale = quantize(x, dtype)
    blocks = x.astype(np.float64).reshape(8, 8, 3, 4)
    with np.errstate(all="ignore"):
        exponents = (np.floor(np.log2(abs(blocks).max((1, 3)))) - largest_exponent + 1).clip(-127, 128)
    elements = (blocks / 2 ** exponents[:, None, :, None]).astype(getattr(ml_dtypes, dtype[:-3]))
    finite = np.broadcast_to(exponents[:, None, :, None] < 128, blocks.shape)
    assert data.dtype == dtype.dtype
    np.testing.assert_array_equal(data.view(elements.dtype).reshape(blocks.shape)[finite], elements[finite])
    np.testing.assert_array_equal(scale.reshape(2, 32, 3)[:, :4].reshape(8, 3), exponents + 127)
    assert not scale.reshape(2, 32, 3)[:, 4:].any()


def test_the_array_reaches_its_published_rate():
    operands = (new_tile((128, columns), FORMATS[0], Memory.SBUF) for columns in (128, 512))
    product = NcMatmulMx(new_tile((128, 512), nl.float32, Memory.PSUM), *operands)
    assert round(product.flops / product.cycles(TRN3) * TRN3.tensor_ghz / 1000) == 315


def product(partitions=32, columns=2, dtype=FORMATS[0], scales=32, start=0, make=nl.zeros):
    data, scale = nl.zeros((partitions, columns), dtype), make((scales, columns), nl.uint8)[start:]
    total = nl.ndarray((columns, columns), nl.float32, nl.psum)
    nisa.nc_matmul_mx(total, data, data, scale, scale)
    nl.store(out := nl.ndarray(total.shape, nl.float32, nl.shared_hbm), nl.copy(total))
    return out


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: product(partitions=16), "multiple of 32"),
        (lambda: product(columns=3), "even number"),
        (lambda: product(dtype=nl.bfloat16), "make it float8_e4m3fn_x4"),
        (lambda: product(partitions=64, scales=8), "36 or more"),
        (lambda: product(start=2), "multiple of 4"),
        (lambda: product(make=nl.ndarray), "uninitialised"),
        (lambda: nl.copy(nl.zeros((32, 4), FORMATS[0]), nl.float32).shape, "view it as integers"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(torch_neuronsim.ProgramError, match=message):
        jit(body)()


def test_an_earlier_target_names_the_first_that_has_them():
    with pytest.raises(torch_neuronsim.ProgramError, match=r"needs NeuronCore-v4.*trn3"):
        nki.jit(product, target="trn2")()
