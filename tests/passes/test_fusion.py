"""Corners of fusion and emission that random graphs seldom reach."""

import pytest
import torch

from support import check


def test_a_long_chain_of_long_rules():
    def fn(x):
        for _ in range(40):
            x = x.asinh().trunc().ceil()
        return x

    check(fn, torch.randn(4, 5) * 100)


def test_a_value_for_each_row_is_updated_once_beside_a_wide_product():
    def fn(counts, a, b):
        return (a @ b) * counts.add_(1)

    check(fn, torch.randn(5, 1), torch.randn(5, 4), torch.randn(4, 1100))


@pytest.mark.parametrize("columns", [7, 70_000])
def test_rows_and_their_statistics_are_updated_in_place(columns):
    def fn(x, level):
        x.sub_(level)
        level.add_(x.mean(1, keepdim=True))

    check(fn, torch.randn(3, columns), torch.randn(3, 1))


@pytest.mark.parametrize("columns", [7, 70_000])
def test_a_reduction_of_what_is_constant_along_a_row(columns):
    def fn(x):
        spread = x.exp().expand(3, columns)
        return spread.mean(1), spread.cumsum(1) / columns, torch.ones(3, columns).sum(1), spread.argmax(1)

    check(fn, torch.randn(3, 1), rtol=1e-3, atol=1e-5)


@pytest.mark.long
def test_a_kernel_with_many_inputs_and_outputs_fits_in_sbuf():
    def fn(*xs):
        total = sum(xs[1:], xs[0])
        return [x * total for x in xs]

    check(fn, *torch.randn(19, 130, 4096), target="trn1")


@pytest.mark.long
def test_a_product_with_an_epilogue_of_many_tensors():
    def fn(a, b, *xs):
        product = a @ b
        return [(product + x).long() for x in xs]

    check(fn, torch.ones(300, 2000), torch.ones(2000, 600), *torch.randn(15, 300, 600).round(), target="trn1")


@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (1, 5)])
def test_rows_of_one_element(shape):
    check(
        lambda x: (x.softmax(1) + x.sum(1, keepdim=True), x.cumsum(1) * x.amax(0), x @ x.t() + 1),
        torch.randn(shape),
    )


def test_a_norm_of_a_symbolic_size_that_is_one():
    def fn(x, weight):
        tokens = torch.nn.functional.conv2d(x, weight, stride=8).flatten(2).transpose(1, 2)
        normed = torch.nn.functional.layer_norm(tokens, (6,))
        return normed, tokens.softmax(-1), tokens.cumsum(-1), tokens.sum(-1, keepdim=True)

    check(fn, torch.randn(2, 3, 9, 9), torch.randn(6, 3, 8, 8), dynamic=True, rtol=1e-4, atol=1e-4)
