"""The accuracy report blames the right module, and keep_float32 spares it."""

import copy
import dataclasses
import json
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import torch_neuronsim
from support import assert_same, on_device
from torch_neuronsim import OptionError, check_accuracy

FP16 = {"auto_cast": "matmult", "auto_cast_type": "fp16"}


class Block(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(16, 32), nn.ReLU(inplace=True), nn.Linear(32, 16)
        with torch.no_grad():
            self.up.weight *= gain
            self.down.weight /= gain

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return {"hidden": x}


class RootMeanSquare(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True))


def relative(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def test_the_first_overflow_is_found_and_keeping_that_module_cures_it():
    model, x = Stack(Block(), Block(gain=1e4), Block()), 30 * torch.randn(8, 16)
    before = copy.deepcopy(model.state_dict())
    report = check_accuracy(model, (x,), options=FP16)
    assert report.first_non_finite.module == report.worst[0].module == "layers.1.down"
    assert "overflows past 65,504" in str(report) and math.isinf(report.output_error)
    assert json.loads(json.dumps(report.summary(), allow_nan=False))["output_error"] is None
    cured = check_accuracy(model, (x,), options=FP16 | {"keep_float32": ["layers.1"]})
    assert cured.first_non_finite is None and 1e-5 < cured.output_error < 1e-3
    assert all(each.own_error < 1e-6 for each in cured.modules if each.module.startswith("layers.1"))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and not model.layers[0]._forward_hooks


def test_an_overflow_that_leaves_no_inf_is_blamed_by_its_own_error():
    model, x = Stack(nn.Tanh(), nn.Linear(16, 16), RootMeanSquare(), Block()), torch.randn(8, 16)
    model.layers[1].weight.data *= 2000
    options = {"auto_cast": "all", "auto_cast_type": "fp16"}
    report = check_accuracy(model, x, options=options)
    rows = {each.module: each for each in report.modules}
    assert report.first_non_finite is None and report.worst[0].module == "layers.2"
    assert rows["layers.3.up"].error > 0.5 and rows["layers.3.up"].own_error < 1e-3
    assert check_accuracy(model, x, options=options | {"keep_float32": ["*.2"]}).output_error < 2e-3


@pytest.mark.parametrize("auto_cast", ["matmult", "all"])
def test_the_probes_change_no_value(auto_cast):
    model, x = Stack(Block(), nn.LayerNorm(16), nn.Tanh(), Block()), torch.randn(8, 16)
    with torch.no_grad():
        plain = relative(on_device(model, auto_cast=auto_cast)(x)["hidden"], model(x)["hidden"])
    report = check_accuracy(model, (x,), options={"auto_cast": auto_cast})
    assert report.output_error == pytest.approx(plain, rel=1e-4)


def test_a_layers_own_error_is_that_of_rounding_its_operands():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(8, 16)

    def rounded(layer, x):
        return x.bfloat16().float() @ layer.weight.bfloat16().float().T + layer.bias

    middle = rounded(model[0], x)
    second = check_accuracy(
        torch.compile(model, backend="neuronsim", options={"auto_cast": "matmult"}), x
    ).modules[1]
    assert second.module == "1"
    assert second.own_error == pytest.approx(relative(rounded(model[1], middle), model[1](middle)), rel=1e-3)
    assert second.error == pytest.approx(relative(rounded(model[1], middle), model(x)), rel=1e-3)


def test_a_narrow_model_is_held_against_its_float32_self():
    report = check_accuracy(Block().bfloat16(), torch.randn(8, 16).bfloat16())
    assert 1e-4 < report.output_error < 1e-2 and "bfloat16" in str(report)


@pytest.mark.parametrize("auto_cast", ["matmult", "all"])
def test_a_kept_module_equals_eager_and_the_others_are_narrowed(auto_cast):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleDict({"a": Block(), "ab": Block()})

        def forward(self, x):
            return self.heads["a"](x), self.heads["ab"](x)

    model, x = Pair(), torch.randn(8, 16)
    with torch.no_grad():
        kept, narrowed = on_device(model, auto_cast=auto_cast, keep_float32=["heads.a"])(x)
        assert_same(kept, model(x)[0])
        assert relative(narrowed, model(x)[1]) > 1e-4


SHARED = RootMeanSquare()


def test_a_global_module_counts_as_part_of_its_caller():
    class Caller(nn.Module):
        def forward(self, x):
            return SHARED(x)

    model, x = Stack(Caller()), 300 * torch.randn(8, 16)
    options = {"auto_cast": "all", "auto_cast_type": "fp16", "keep_float32": ["layers.0"]}
    with torch.no_grad():
        assert_same(on_device(model, **options)(x)["hidden"], model(x)["hidden"])


def test_mistakes_are_named():
    model, x = Block(), torch.randn(8, 16)
    for report in (check_accuracy, torch_neuronsim.estimate):
        with pytest.raises(OptionError, match=r"'donw', which names no module. Did you mean 'down'"):
            report(model, (x,), options={"keep_float32": ["donw"]})
    with pytest.raises(ValueError, match="meta device"):
        check_accuracy(model.to("meta"), x)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


class Boxed(nn.Linear):
    def forward(self, batch):
        return Batch(super().forward(batch.x))


def test_a_pruned_model_that_takes_and_returns_a_dataclass():
    model, x = prune.l1_unstructured(Boxed(16, 16, bias=False), "weight", 0.5), torch.randn(4, 16)
    exact, narrow = x @ model.weight.T, x.half().float() @ model.weight.half().float().T
    wanted = ((narrow - exact).norm() / exact.norm()).item()
    assert check_accuracy(model, (Batch(x),), options=FP16).output_error == pytest.approx(wanted, rel=0.01)
