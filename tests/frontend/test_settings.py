"""Each compile runs under its own settings, and none of them is passed over."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

import torch_neuronsim
from support import assert_same, on_device


def target_of(compiled):
    with torch_neuronsim.profile() as profile:
        compiled(torch.ones(2))
    return profile.summary()["target"]


def negate(x):
    return -x


def test_a_dict_of_options_may_be_reused(counted):
    options, compiled = {}, []
    for target in ("trn1", "trn2", "trn1"):
        options["target"] = target
        compiled.append(torch.compile(negate, backend="neuronsim", options=options))
    assert list(map(target_of, compiled)) == ["trn1", "trn2", "trn1"]
    assert counted()["graphs_compiled"] == 2


def test_a_compile_keeps_the_variables_that_it_started_with(monkeypatch):
    late, compiled = on_device(negate), []
    for target in ("trn1", "inf2"):
        monkeypatch.setenv("NEURON_CC_FLAGS", f"--target={target}")
        compiled.append(on_device(negate))
    assert list(map(target_of, [*compiled, late])) == ["trn1", "inf2", "inf2"]
    monkeypatch.delenv("NEURON_CC_FLAGS")
    assert list(map(target_of, [*compiled, late, on_device(negate)])) == ["trn1", "inf2", "inf2", "trn2"]


@dataclasses.dataclass(eq=False)
class Rewrite:
    op: object

    def __call__(self, module, context):
        (node,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default)
        with module.graph.inserting_after(node):
            node.replace_all_uses_with(module.graph.call_function(self.op, node.args))
        module.graph.erase_node(node)


def test_a_second_compile_sees_a_plugin_as_it_is_now():
    rewrite, x = Rewrite(None), torch.rand(3)
    plugins = [torch_neuronsim.GraphPass("rewrite", rewrite)]
    for rewrite.op in (torch.ops.aten.exp.default, torch.ops.aten.sin.default):
        assert_same(on_device(negate, plugins=plugins)(x), rewrite.op(x))


def test_a_compiled_module_can_be_copied():
    assert target_of(copy.deepcopy(on_device(nn.Linear(2, 2), target="trn1"))) == "trn1"


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        torch.compiler.disable(lambda: None)()
        return self.linear(x)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Broken(), Broken()])

    def forward(self, x):
        return [layer(x) for layer in self.layers]


@pytest.mark.parametrize("kept", ["layers.0", "layers.1.linear"])
def test_keep_float32_names_modules_across_graph_breaks(kept):
    model, x = Stack(), torch.randn(4, 64)
    with torch.no_grad():
        got = on_device(model, fullgraph=False, auto_cast="all", keep_float32=[kept])(x)
        exact = [torch.allclose(*pair, atol=1e-5) for pair in zip(got, model(x), strict=True)]
    assert exact == ["0" in kept, "1" in kept]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
def test_a_misspelt_module_is_refused(wrap):
    with pytest.raises(Exception, match=r"'layer.0', which names no module. Did you mean 'layers.0'"):
        on_device(wrap(Stack()), fullgraph=False, keep_float32=["layer.0"])(torch.ones(64))


def test_a_part_of_a_layer_that_runs_as_one_op_cannot_be_kept():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    with torch.no_grad(), pytest.raises(Exception, match="runs the layer that holds it as one op"):
        on_device(layer, auto_cast="all", keep_float32=["norm1"])(torch.ones(1, 2, 8))
