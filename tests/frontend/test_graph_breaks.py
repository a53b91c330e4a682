"""What Dynamo would leave to eager PyTorch runs on the device, or is reported."""

import copy
import functools

import numpy as np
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
    assert host_ops(compiled, x) == {"aten.sin": 1, "aten.add": 1}
    assert counted()["graphs_compiled"] == graphs
    explanation = torch_neuronsim.explain(picks, (x,))
    sine = explanation.fallbacks[0]
    assert "between graphs\n  host: aten.sin" in str(explanation)
    assert sine.op == "aten.sin" and "Dynamo" in sine.reason and "test_graph_breaks.py" in sine.line


@torch.library.custom_op("between::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@pytest.mark.parametrize(
    ("name", "eager"),
    [
        ("aten.index", lambda x: x[x > 0]),
        ("between.square", lambda x: square(x)),
        ("numpy", lambda x: torch.from_numpy(np.linalg.inv(x.numpy()))),
        ("numpy", lambda x: torch.tensor(float(np.linalg.norm(x)))),
    ],
)
def test_the_option_fallback_covers_the_code_between_graphs(name, eager):
    hidden, x = torch.compiler.disable(eager), torch.randn(4, 4)

    def model(x):
        return hidden(x + 1).relu()

    with pytest.raises(torch_neuronsim.FallbackError, match=r"between graphs.*\n.*test_graph_breaks.py"):
        on_device(model, fullgraph=False)(x)
    with pytest.warns(torch_neuronsim.FallbackWarning, match=name):
        assert name in host_ops(torch.compile(model, backend="neuronsim"), x)
    assert name in torch_neuronsim.estimate(model, (x,), options={"fallback": "allow"}).summary()["host_ops"]


def test_numpy_that_dynamo_traces_is_no_host_op():
    x = np.arange(4, dtype=np.float32)
    np.testing.assert_equal(on_device(lambda x: x * 2)(x), x * 2)


def test_other_backends_trace_as_if_ours_were_not_there():
    model, x = nn.RNN(1, 1, 2, dropout=1.0), torch.ones(1, 1, 1)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    assert_same(on_device(model)(x), model(x))
    assert_same(torch.compile(model, backend="aot_eager")(x), model(x))
    for function in (lambda: model(x), lambda: encoder(torch.ones(1, 2, 8), mask=torch.zeros(2, 2))):
        with pytest.raises(Exception, match=r"RNN|data-dependent"):
            torch.compile(function, backend="eager", fullgraph=True)()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, functools.partial(nn.RNN, nonlinearity="relu")])
def test_recurrent_layers_have_their_dropout(kind):
    model, x = kind(3, 4, 2, dropout=1.0, bidirectional=True, batch_first=True), torch.randn(2, 1, 3)
    assert_same(on_device(model)(x), model(x))


def test_an_lstm_under_autocast_gives_bfloat16():
    # Eager does so with oneDNN's op, which only some CPUs run.
    model, x = nn.LSTM(3, 4), torch.randn(2, 1, 3)
    with torch.autocast("cpu"):
        output, state = on_device(model)(x)
    assert {each.dtype for each in (output, *state)} == {torch.bfloat16}
    assert_same(output, model(x)[0].bfloat16(), rtol=0, atol=2**-7)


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
