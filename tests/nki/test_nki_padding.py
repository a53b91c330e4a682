"""Unwritten padding may be read. It is an error when a value from there reaches a result."""

import pytest
import torch

import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from kernel_support import stored
from torch_neuronsim import ProgramError, nki

pytestmark = pytest.mark.filterwarnings("error::torch_neuronsim.nki.KernelWarning")

X = torch.arange(1.0, 33).reshape(4, 8)


def padded(x):
    tile = nl.ndarray((8, 16), nl.float32)
    nisa.dma_copy(tile[:4, :8], x)
    return tile


def through_hbm(tile):
    nl.store(scratch := nl.ndarray(tile.shape, tile.dtype, nl.private_hbm), tile)
    return nl.load(scratch)


def masked(tile):
    nisa.affine_select(tile, [[-1, 16]], 0, tile, 0.0, nl.greater, 8)
    return nl.sum(tile, 1, keepdims=True)


def scanned(tile):
    nisa.tensor_tensor_scan(tile, nl.ones(tile.shape, nl.float32), tile, 0.0, nl.multiply, nl.add)
    return tile


FLOWS = {
    "log": (nl.log, X.log()),
    "transpose": (nl.transpose, X.T),
    "matmul": (lambda tile: nl.matmul(tile[:4], tile[:4], transpose_x=True), X.T @ X),
    "reduce": (lambda tile: nl.sum(tile[:, :8], 1, keepdims=True), X.sum(1, keepdim=True)),
    "mask": (masked, X.sum(1, keepdim=True)),
    "scan": (scanned, X.cumsum(1)),
    "hbm": (through_hbm, X),
}


@pytest.mark.parametrize("name", FLOWS)
def test_padding_is_followed_to_the_element(name):
    body, expected = FLOWS[name]
    rows, columns = expected.shape
    torch.testing.assert_close(nki.jit(lambda x: stored(body(padded(x))[:rows, :columns]))(X), expected)
    with pytest.raises(
        ProgramError, match=r"padding.py:\d+: .*uninitialised.*stored to a result at .*support"
    ):
        nki.jit(lambda x: stored(body(padded(x))[: rows + 1, :columns]))(X)


def test_a_sum_over_padding_is_an_error():
    with pytest.raises(ProgramError, match="uninitialised"):
        nki.jit(lambda x: stored(nl.sum(padded(x), 1, keepdims=True)[:4]))(X)


def test_a_later_store_drops_the_padding():
    def kernel(x):
        out = stored(padded(x)[:4])
        nl.store(out[:, 8:], nl.load(x))
        return out

    torch.testing.assert_close(nki.jit(kernel)(X), X.repeat(1, 2))


def test_a_stale_index_is_no_fault():
    def kernel(x):
        indices = nl.add(nl.ndarray((4, 16), nl.uint32), 1000)
        nisa.memset(indices[:, :8], 7)
        return stored(nl.gather_flattened(nl.load(x), indices)[:, :8])

    torch.testing.assert_close(nki.jit(kernel)(X), X[:, 7:].expand(4, 8))


def test_padding_that_values_select_is_the_same_in_every_run():
    @nki.jit
    def kernel(x):
        return stored(nl.where(nl.ones((8, 16), nl.uint8), padded(x), 0.0))

    first = kernel(X)
    nki.jit(lambda x: stored(nl.full((8, 4096), 3.0, nl.float32)))(X)
    assert torch.equal(kernel(X), first) and torch.equal(first[:4, :8], X)
