"""When a hit spares AOTAutograd's tracing too, and when it must not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import assert_same, check, check_gradients, on_device
from torch_neuronsim import _torch, hookimpl


@pytest.fixture
def traced(monkeypatch):
    """Has an item for each time that AOTAutograd ran."""
    calls, original = [], _torch.aot_autograd
    monkeypatch.setattr(_torch, "aot_autograd", lambda **given: calls.append(1) or original(**given))
    return calls


def test_a_hit_traces_nothing_and_reads_the_live_weights(traced):
    def model():
        layers = nn.Conv2d(2, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
        return nn.Sequential(*layers).requires_grad_(False)

    x = torch.randn(1, 2, 6, 6)
    assert check(model(), x) == check(model(), x)
    assert len(traced) == 1


def test_a_hit_writes_in_place_and_tells_autograd(traced):
    def accumulate(total, x):
        return total.add_(x * torch.tensor([1.0, 2, 3])).sum()

    for _ in range(2):
        torch.compiler.reset()
        total = torch.ones(3)
        stale = (torch.ones(3, requires_grad=True) * total).sum()
        assert on_device(accumulate)(total, torch.ones(3)) == 9
        assert_same(total, torch.tensor([2.0, 3, 4]))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
    assert len(traced) == 1


def test_a_list_and_a_tuple_are_different_indices():
    x = torch.randn(3, 3)
    check(lambda x: x[[0, 1]] + 1, x)
    check(lambda x: x[(0, 1)] + 1, x)


def test_global_settings_are_part_of_the_key(traced):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x) @ x.mT

    x = torch.randn(1, 1, 4, 8)
    plain = check(attend, x)
    with torch.autocast("cpu"):
        check(attend, x, rtol=0.05, atol=0.05)
    with sdpa_kernel(SDPBackend.MATH):
        assert check(attend, x)["kernels"] > plain["kernels"]
    assert len(traced) == 3


def test_a_graph_that_needs_gradients_never_gets_the_inference_plan():
    x = torch.randn(3)
    check(torch.exp, x)
    for _ in range(2):
        check_gradients(torch.exp, x)


def test_a_changed_decomposition_is_traced_again():
    class Vendor:
        def __init__(self, factor):
            self.factor = factor

        @hookimpl
        def neuronsim_decompositions(self):
            return {torch.ops.aten.exp.default: lambda x: x * self.factor}

    for factor in (2, 3, 2):
        torch.compiler.reset()
        assert on_device(torch.exp, plugins=[Vendor(factor)])(torch.ones(1)) == factor


def test_a_function_of_the_user_s_is_traced_every_time():
    factors = [2]

    @torch.compiler.allow_in_graph
    def scale(x):
        return x * factors[0]

    for factors[0] in (2, 3):
        check(lambda x: scale(x) + 1, torch.ones(2))


def test_views_and_symbolic_sizes_are_traced_every_time(traced):
    for _ in range(2):
        check(torch.exp, x := torch.ones(4), dynamic=True)
        assert on_device(lambda x: (x[1:], x + 1))(x)[0]._base is x
    assert len(traced) == 4


def test_inputs_that_share_memory_do_not_get_the_plan_for_separate_ones():
    x = torch.ones(2)
    for other, product in ((torch.ones(2), 2.0), (x[:], 9.0)):
        torch.compiler.reset()
        assert_same(on_device(lambda a, b: a.add_(1) * b)(x, other), torch.full((2,), product))
