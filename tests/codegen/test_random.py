import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support import assert_same, on_device

COUNT = 60_000

# The mean, the variance and the kurtosis of each distribution.
MOMENTS = {
    "rand": (lambda x: torch.rand(x.shape), 1 / 2, 1 / 12, 9 / 5),
    "uniform": (lambda x: x.clone().uniform_(-3, 5), 1, 64 / 12, 9 / 5),
    "randn": (torch.randn_like, 0, 1, 3),
    "normal": (lambda x: torch.normal(x + 2, x + 3), 2, 9, 3),
    "randint": (lambda x: torch.randint(1, 7, x.shape), 7 / 2, 35 / 12, 303 / 175),
    "wide randint": (lambda x: torch.randint(2**40, x.shape) / 2**40, 1 / 2, 1 / 12, 9 / 5),
    "bernoulli": (lambda x: x.bernoulli(0.2), 0.2, 0.16, 3.25),
    "bernoulli of a tensor": (lambda x: torch.bernoulli(x + 0.2), 0.2, 0.16, 3.25),
    "exponential": (lambda x: x.clone().exponential_(2), 1 / 2, 1 / 4, 9),
    "geometric": (lambda x: x.clone().geometric_(0.25), 4, 12, 9 + 1 / 12),
    "log of log-normal": (lambda x: x.clone().log_normal_(1, 0.5).log(), 1, 1 / 4, 3),
    "angle of cauchy": (lambda x: x.clone().cauchy_().atan(), 0, math.pi**2 / 12, 9 / 5),
    "dropout": (lambda x: F.dropout(x + 1, 0.8), 1, 4, 3.25),
}


@pytest.mark.parametrize("name", MOMENTS)
def test_moments_are_within_five_standard_errors(name):
    draw, mean, variance, kurtosis = MOMENTS[name]
    x = torch.zeros(COUNT)
    sample = on_device(draw)(x)
    assert sample.dtype is draw(x).dtype
    assert abs(sample.double().mean() - mean) < 5 * math.sqrt(variance / COUNT)
    assert abs(sample.double().var() - variance) < 5 * variance * math.sqrt((kurtosis - 1) / COUNT)


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_draws_differ_and_repeat_under_a_seed(target):
    compiled = on_device(lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x)]), target=target)

    def two_calls():
        torch.manual_seed(3)
        return torch.cat([compiled(torch.zeros(4000)) for _ in range(2)])

    draws = two_calls()
    assert torch.equal(draws, two_calls())
    assert_same(draws.corrcoef(), torch.eye(4), rtol=0, atol=0.08)


def test_narrow_floats_stay_below_one_and_strides_are_kept():
    x = torch.zeros(300, 200, dtype=torch.bfloat16).t()
    sample = on_device(torch.rand_like)(x)
    assert (sample.dtype, sample.stride()) == (x.dtype, x.stride())
    assert 0 <= sample.min() < 0.99 < sample.max() < 1


def test_one_graph_serves_every_size():
    compiled = on_device(lambda x: (F.dropout(x, 0.5), torch.randperm(len(x))), dynamic=True)
    for count, length in enumerate([40, 700]):
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            dropped, order = compiled(torch.ones(length, 3))
        assert dropped.unique().tolist() == [0, 2]
        assert order.tolist() != sorted(order.tolist()) == list(range(length))


@pytest.mark.parametrize("where", ["nowhere", "inside", "outside"])
def test_backward_sees_the_masks_of_forward(where):
    def block(x):
        return (F.dropout(x, 0.5) + 2 * F.dropout(x, 0.5)).square()

    run = {
        "nowhere": on_device(block),
        "inside": on_device(lambda x: checkpoint(block, x, use_reentrant=False)),
        "outside": lambda x: checkpoint(on_device(block), x, use_reentrant=False),
    }[where]
    x = torch.ones(50, 70, requires_grad=True)
    y = run(x)
    y.sum().backward()
    assert y.unique().tolist() == [0, 4, 16, 36]
    assert_same(x.grad, 2 * y.detach())


def test_multinomial_follows_its_weights():
    def draw(weights):
        rows = weights.expand(3000, -1)
        return weights.multinomial(3000, True), rows.multinomial(1), rows.multinomial(3)

    weights = torch.tensor([0.0, 1, 2, 0, 5, 0])
    repeated, single, distinct = on_device(draw)(weights)
    for sample in (repeated, single[:, 0], distinct[:, 0]):
        assert_same(sample.bincount(minlength=6) / 3000, weights / 8, rtol=0.2, atol=0)
    assert distinct.sort().values.unique(dim=0).tolist() == [[1, 2, 4]]


def test_bad_probabilities_raise():
    compiled = on_device(lambda weights: weights.multinomial(1))
    with pytest.raises(RuntimeError, match=r"probabilities.*test_random.py"):
        compiled(torch.tensor([1, torch.nan]))
    assert compiled(torch.tensor([0.0, 1])) == 1
