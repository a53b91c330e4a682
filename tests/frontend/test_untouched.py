"""`estimate`, `explain` and `check_accuracy` leave the caller's objects as they were."""

import copy
import functools
import threading

import pytest
import torch
import transformers
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from support import assert_same, on_device
from torch_neuronsim import check_accuracy, estimate, explain

REPORTS = [estimate, functools.partial(estimate, train=True), explain, check_accuracy]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.lock = nn.Linear(4, 4), nn.BatchNorm1d(4), threading.Lock()
        self.table, self.calls, self.seen = None, 0, []
        self.project = lambda x: self.norm(self.linear(x))

    def forward(self, x, log):
        if self.table is None:
            self.table = torch.arange(4.0).cos()
        self.calls += 1
        self.seen.append(x)
        log["last"] = x.add_(1)
        return self.project(x) * self.table


@pytest.mark.parametrize("report", REPORTS)
def test_the_model_its_inputs_and_its_gradients_stay(report):
    model, x, log = Stateful(), torch.randn(3, 4), {}
    gradient = model.linear.bias.grad = torch.ones(4)
    before = copy.deepcopy((model.state_dict(), x, gradient))
    report(model, (x, log))
    assert (model.table, model.calls, model.seen, log, model.linear.weight.grad) == (None, 0, [], {}, None)
    assert model.training and model.linear.bias.grad is gradient
    assert_same((model.state_dict(), x, gradient), before)


def test_a_cache_among_the_inputs_stays():
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.ones(1, 3, dtype=torch.long)
    with torch.no_grad():
        cache = model(ids).past_key_values
    keys = cache.layers[0].keys
    assert estimate(model, (ids[:, :1],), {"past_key_values": cache}).summary()["kernels"]
    assert cache.layers[0].keys is keys


TABLES, TEACHER = {}, nn.Linear(4, 4)


class Sharing(nn.Module):
    table = None

    def forward(self, x):
        if Sharing.table is None:
            Sharing.table = TABLES["cos"] = torch.arange(4.0).cos()
        return TEACHER(x) * Sharing.table


def test_globals_and_class_attributes_stay():
    assert estimate(Sharing(), (torch.ones(2, 4),), train=True).summary()["kernels"]
    assert (Sharing.table, TABLES, TEACHER.weight.grad) == (None, {}, None)


@pytest.mark.parametrize("reads_values", [False, True])
def test_a_training_step_is_not_taken(reads_values):
    optimizer = torch.optim.SGD(TEACHER.parameters(), lr=1, momentum=0.5)

    def step(x):
        with torch.enable_grad():
            loss = TEACHER(x).sum()
            (loss * 2 if reads_values and loss > 0 else loss).backward()
        optimizer.step()

    before = copy.deepcopy(TEACHER.state_dict())
    assert estimate(step, (torch.ones(2, 4),), options={"fallback": "allow"}).summary()["kernels"] > 2
    assert_same(TEACHER.state_dict(), before)
    assert TEACHER.weight.grad is None and not optimizer.state


def test_another_thread_may_use_the_model_meanwhile():
    model, x, results = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(2, 4), []
    want, done = model(x), threading.Event()

    def serve():
        while not done.wait(0.002):
            results.append(model(x))

    (worker := threading.Thread(target=serve)).start()
    try:
        estimate(model, (x,))
    finally:
        done.set()
        worker.join()
    assert results and all(type(got) is torch.Tensor and torch.equal(got, want) for got in results)


def test_a_real_call_refuses_a_fake_tensor():
    with FakeTensorMode(allow_non_fake_inputs=True):
        table = torch.ones(4)
    with pytest.raises(RuntimeError, match="fake tensor, which has no values"):
        on_device(lambda x: x * table)(torch.ones(4))


FEATURES = {}


def keep_features(module, args, output):
    FEATURES["hidden"] = output


class ReadsWhatItsHookKept(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.linear.register_forward_hook(keep_features)

    def forward(self, x):
        self.linear(x)
        return FEATURES["hidden"].exp()


def test_a_hook_and_a_method_share_their_copy_of_a_global():
    explanation = explain(ReadsWhatItsHookKept(), (torch.randn(3, 4),))
    assert ("aten.addmm", "aten.exp") in explanation.fusions and not FEATURES
