"""Complex arithmetic runs on the core as pairs of floats."""

import pytest
import torch
from torch import nn

from support import assert_same, check, check_gradients, on_device


def rotate(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns.view(1, x.shape[1], 1, -1)).flatten(3).type_as(x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_rotary_embedding_with_a_complex_buffer(dynamic):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.turns = nn.Buffer(torch.polar(torch.ones(40, 4), torch.randn(40, 4)))

        def forward(self, x):
            return rotate(x, self.turns[3 : 3 + x.shape[1]])

    check_gradients(Rotary(), torch.randn(2, 5, 3, 8), dynamic=dynamic)


def test_gradients_reach_sizes_and_angles():
    def fn(x, size, angle):
        z = torch.view_as_complex(x) * torch.polar(size, angle).conj() + torch.exp(1j * angle)
        return z.real * z.imag + z.abs()

    check_gradients(fn, torch.randn(3, 5, 2), torch.rand(5) + 1, torch.randn(3, 5))


def test_complex_inputs_and_results():
    def fn(z, w, rows):
        moved = torch.cat([z[rows], w.t().unsqueeze(-1).squeeze(-1)], -2).split(2, -1)[1]
        return moved * 2 - (1 + 2j), (z * w.t()).conj(), z.sum(-1), z.t() * z.real.t(), z.clone()

    z, w = torch.randn(3, 4, dtype=torch.complex64), torch.randn(4, 3, dtype=torch.complex64)
    check(fn, z, w, torch.tensor([2, 0]))
    assert on_device(torch.clone)(z).data_ptr() != z.data_ptr()
    assert_same(on_device(lambda z, w: z * w.t())(z.conj(), w), z.conj() * w.t())
