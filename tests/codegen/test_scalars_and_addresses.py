"""Numbers that reach a graph from Python, NumPy or a size, and ops that read memory by address."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from neuronsim_codegen.lowerings import LOWERINGS
from support import assert_same, check, check_gradients, on_device


def test_a_python_float_keeps_its_digits_beside_float64():
    x = torch.tensor([0.1, 0.1 + 1e-10, 0.3], dtype=torch.float64)
    check(lambda x, limit: (x > limit, x == limit), x, 0.1, dynamic=True, fallback="allow")


@pytest.mark.parametrize("dynamic", [False, True])
def test_numpys_numbers_are_launch_arguments(dynamic):
    def scaled(x, factor):
        return x / np.sqrt(x.shape[-1]) + np.pi * np.log(2.0) + x * factor

    check(scaled, torch.randn(3, 4), torch.tensor(np.log(3.0)), dynamic=dynamic)


def test_a_symbolic_size_is_converted_as_a_number_is():
    def with_size(x, narrow):
        n = x.shape[0]
        filled = [torch.full((3,), n, dtype=dtype) * x[:3] for dtype in (torch.bool, torch.bfloat16)]
        return *filled, torch.full((3,), n / 2, dtype=torch.int64) * x[:3], narrow + n, narrow == n

    check(with_size, torch.randn(257), torch.tensor([256, 1, 258]).bfloat16(), dynamic=True, rtol=0, atol=0)


def test_a_copy_that_is_read_by_address_stays():
    def windows(x):
        return x[1:].clone().view(-1).as_strided((2, 2), (1, 1), 0) + (x[2:] * 1)[1:].as_strided(
            (2,), (1,), 1
        )

    check(windows, torch.randn(4, 3))


def test_a_range_of_floats_keeps_its_digits_near_zero():
    got = on_device(lambda: torch.arange(-1000, 1000, 0.1))()
    assert_same(got, torch.arange(-1000, 1000, 0.1, dtype=torch.float64).float(), rtol=3e-7, atol=1e-12)


def test_large_identity_matrices():
    check(lambda x: (x + torch.eye(257), torch.eye(3, 300, dtype=torch.bool)), torch.randn(257))


def test_repeats_with_a_known_total():
    def repeated(x, repeats):
        return x.repeat_interleave(repeats, 0, output_size=6)

    check(repeated, torch.randn(4, 2), torch.tensor([1, 0, 2, 3]))
    with pytest.raises(RuntimeError, match="add up to output_size"):
        on_device(repeated)(torch.randn(4, 2), torch.tensor([1, 1, 2, 3]))


def test_gradients_of_weight_norm_and_shrinking():
    def layers(v, first, last):
        normed = torch._weight_norm(v, first, 0) + torch._weight_norm(v, last, 2)
        return F.hardshrink(normed) + F.softshrink(normed)

    check_gradients(layers, torch.randn(3, 4, 5), torch.randn(3, 1, 1), torch.randn(1, 1, 5))


def test_no_op_has_two_lowerings():
    assert len({each.op for each in LOWERINGS}) == len(LOWERINGS)
