"""What the graph passes decide, each beside a check of the values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_neuronsim
from support import assert_same, check, on_device


def fusions(fn, *args, **options):
    check(fn, *args, rtol=1e-4, atol=1e-4, **options)
    found = torch_neuronsim.explain(fn, args, options=options).fusions
    return [" ".join(op.partition(".")[2] for op in ops) for ops in found]


def test_repeats_identities_and_dead_code_go():
    def fn(x):
        x.sin()
        return (x.clone() * 1).exp() + x.view(-1).view(x.shape).exp()

    assert fusions(fn, torch.randn(4, 5)) == ["exp add"]


def test_a_constant_is_never_stored():
    assert fusions(lambda x: torch.where(x > 0, x, torch.full((5,), 2.0)), torch.randn(4, 5)) == ["gt where"]


def test_a_reduction_takes_its_neighbours():
    def rms_norm(x, y, gain):
        h = x + y
        return h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain

    x, y = torch.randn(2, 3, 130, 70)
    assert fusions(rms_norm, x, y, torch.randn(70)) == ["add pow mean add rsqrt mul mul"]
    assert fusions(lambda x, y: (x * y).sum(1), x, y) == ["mul sum"]


def test_a_matmul_takes_an_epilogue_through_reshapes():
    def fn(x, w, b, residual):
        return F.gelu(F.linear(x, w, b)) + residual

    args = torch.randn(3, 50, 140), torch.randn(520, 140) / 10, torch.randn(520), torch.randn(50, 520)
    assert fusions(fn, *args) == ["addmm gelu add"]
    assert fusions(fn, *args, disable=["fuse"]) == ["addmm", "gelu", "add"]


def test_fusion_makes_no_cycle_and_says_why():
    def fn(x):
        h = x.exp()
        return h + h @ x

    assert fusions(fn, torch.randn(9, 9)) == ["exp", "mm add"]
    assert "another kernel must run between them" in str(torch_neuronsim.explain(fn, (torch.randn(9, 9),)))


@pytest.mark.parametrize("train", [False, True])
def test_work_on_weights_is_load_time_only_in_inference(train):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(40, 30))

        def forward(self, x):
            return x @ self.weight.tanh()

    model, x = Scaled(), torch.randn(5, 40)
    compiled = on_device(model)
    with torch.set_grad_enabled(train):
        for edit in (lambda w: w, lambda w: w.add_(1), lambda w: w.copy_(w.flip(0))):
            edit(model.weight.data)
            with torch_neuronsim.profile() as profile:
                assert_same(compiled(x), model(x))
            summary = profile.summary()
            assert (summary["load_time_s"] > 0, summary["kernels"]) == (not train, 2 if train else 1)


def test_a_write_to_a_cache_moves_only_its_rows():
    def step(cache, position, new):
        cache.index_copy_(1, position, new)

    summary = check(step, torch.randn(4, 1000, 64), torch.tensor([17]), new := torch.randn(4, 1, 64))
    assert summary["hbm_write_bytes"] == new.nbytes


def test_an_update_in_place_is_written_once():
    x = torch.randn(300, 200)
    assert check(lambda x: x.mul_(2).add_(1) is None, x)["hbm_write_bytes"] == x.nbytes
