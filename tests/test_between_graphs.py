"""What Dynamo would leave to eager PyTorch runs on the device, or is reported."""

import copy

import pytest
import torch
from torch import nn

import torch_neuronsim
from support import assert_same, on_device


def host_ops(compiled, *args):
    with torch_neuronsim.profile() as profile:
        compiled(*args)
    return profile.summary()["host_ops"]


@torch.compiler.disable
def hidden(x):
    return x.sin().view(-1) + torch.ones_like(x).flatten()


def picks(x):
    return hidden(x * 2)[x.flatten() > 0].exp()


def test_ops_between_graphs_are_host_ops(counted):
    compiled, x = torch.compile(picks, backend="neuronsim"), torch.randn(3, 4)
    assert_same(compiled(x), picks(x))
    graphs = counted()["graphs_compiled"]
    assert host_ops(compiled, x) == {"aten.sin": 1, "aten.add": 1, "aten.index": 1}
    assert counted()["graphs_compiled"] == graphs
    explanation = torch_neuronsim.explain(picks, (x,))
    sine = explanation.fallbacks[0]
    assert "between graphs\n  host: aten.sin" in str(explanation)
    assert sine.op == "aten.sin" and "Dynamo" in sine.reason and "test_between_graphs.py" in sine.line


def test_ops_outside_a_compiled_call_or_of_another_backend_are_not():
    x = torch.randn(3, 4)
    assert host_ops(picks, x) == host_ops(torch.compile(picks, backend="eager"), x) == {}


def test_a_branch_on_a_value_and_a_backward_call_are_no_host_ops():
    model = nn.Linear(4, 2)

    def step(x):
        loss = model(x).square().sum()
        (loss * 2 if loss > 0 else loss).backward()

    compiled = torch.compile(step, backend="neuronsim")
    assert [host_ops(compiled, torch.randn(3, 4)) for _ in range(2)] == [{}, {}]


@pytest.mark.parametrize("mask", ["mask", "src_key_padding_mask"])
def test_a_transformer_with_a_mask_runs_on_the_device(mask):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, hides = torch.randn(5, 5, 8), torch.ones(5, 5, dtype=torch.bool).triu(1)
    with torch.no_grad():
        got = on_device(model)(x, **{mask: hides})
    assert_same(got, model(x, **{mask: hides}).detach())


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (torch.optim.AdamW, torch.float32, {}),
        (torch.optim.Adam, torch.float16, {"amsgrad": True}),
        (torch.optim.SGD, torch.bfloat16, {"momentum": 0.9}),
        (torch.optim.Adagrad, torch.float32, {}),
    ],
)
def test_a_fused_optimizer_runs_on_the_device(kind, dtype, options):
    ours = nn.Parameter(torch.randn(3, 4, dtype=dtype))
    theirs = copy.deepcopy(ours)
    compiled, eager = (kind([w], lr=0.1, fused=True, **options) for w in (ours, theirs))
    step = on_device(compiled.step, fullgraph=False)
    for _ in range(3):
        ours.grad = torch.randn_like(ours) * 1e-3
        theirs.grad = ours.grad.clone()
        with torch_neuronsim.profile() as profile:
            step()
        eager.step()
        assert profile.summary()["kernels"] and not profile.summary()["host_ops"]
    assert_same((ours, compiled.state[ours]), (theirs, eager.state[theirs]))


def test_a_module_whose_name_is_no_identifier_keeps_it():
    class Model(nn.Module):
        def forward(self, x):
            return getattr(self, "my-head")(x)

    model = Model()
    model.add_module("my-head", nn.Linear(4, 2))
    rows = torch_neuronsim.estimate(model, (torch.randn(3, 4),)).by("module")
    assert "my-head" in str(rows) and "getattr" not in str(rows)
