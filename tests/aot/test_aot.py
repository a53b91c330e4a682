"""Capture, executables and the saved format."""

import dataclasses
import io
import struct
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from torch_neuronsim import tracing
from torch_neuronsim.aot import FormatError, archive, container
from torch_neuronsim.aot.capture import capture
from torch_neuronsim.aot.captured import Captured
from torch_neuronsim.aot.executable import Executable, joint_footprint
from torch_neuronsim.aot.structure import flatten
from torch_neuronsim.compiler.collectives import group_rank
from torch_neuronsim.runtime.ranks import run_ranks

VERSION_1 = Path(__file__).parents[1] / "fixtures/traced_v1.pt"
ON_DEVICE = {"fallback": "error"}


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(1, 1)
        self.second.weight = self.first.weight
        for name in ("rebound", "swapped", "in_place", "through_data"):
            self.register_buffer(name, torch.randn(4))
        self.register_buffer("unsaved", torch.randn(4), persistent=False)
        self.plain = torch.randn(4)

    def forward(self, x, scale=None):
        before, self.note = self.rebound, x
        self.rebound, self.swapped = self.swapped + x.sum(0), self.rebound
        self.in_place[1:].mul_(2)
        self.through_data.data.add_(1)
        return {"y": self.second(self.first(x.add_(self.unsaved))) * self.plain * scale, "before": before}


def test_state_follows_eager_and_the_model_is_left_alone():
    model, x, scale = Stateful(), torch.randn(3, 4), torch.tensor(2.0)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    captured = Captured.from_bytes(capture(model, (x,), {"scale": scale}).to_bytes())
    assert_close(dict(model.state_dict()), state)
    assert not hasattr(model, "note")
    assert [spec.name for spec in captured.state] == ["rebound", "swapped", "in_place", "through_data"]
    assert {spec.name: spec.aliases for spec in captured.weights} == {
        "unsaved": (), "plain": (), "first.weight": ("second.weight",), "first.bias": (), "second.bias": ()
    }  # fmt: skip
    executable, twin = Executable(captured, ON_DEVICE), x.clone()
    for _ in range(2):
        got = captured.unflatten(executable.run({}, state, [x, scale]))
        assert_close(got, model(twin, scale))
        assert_close(state, dict(model.state_dict()))
        assert_close(x, twin)


def test_tensors_in_lists_and_dicts_are_state_too_and_the_model_keeps_its_own():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.totals, self.memo = [(torch.ones(4), torch.randn(4))], [torch.ones(4)], {}

        def forward(self, x):
            keys, scale = self.layers[0]
            self.totals[0] = self.totals[0] + keys.add_(x) * self.memo.setdefault(4, scale.exp())
            return self.totals[0]

    model, x = Cached(), torch.randn(4)
    traced = tracing.trace(model, x, input_output_aliases={model.totals[0]: 0})
    assert model.memo == {} and model.totals[0].tolist() == model.layers[0][0].tolist() == [1] * 4
    for _ in range(2):
        assert_close(traced(x), model(x))


def test_the_graph_is_the_same_whatever_the_weights_are():
    with torch.device("meta"):
        empty = nn.Linear(4, 2)
    assert len({capture(m, (torch.randn(1, 4),)).to_bytes() for m in (empty, nn.Linear(4, 2))}) == 1


def test_state_cannot_change_shape():
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("past", torch.zeros(1))

        def forward(self, x):
            self.past = torch.cat([self.past, x])
            return x

    with pytest.raises(RuntimeError, match=r"past is torch.float32\[1\] and becomes"):
        capture(Growing(), (torch.ones(2),))


def test_weights_that_executables_share_count_once():
    model = nn.Linear(64, 64)
    small, large = (Executable(capture(model, (torch.ones(n, 64),))) for n in (1, 8))
    weights = small.captured.weights_from(model.state_dict())
    copies = large.captured.weights_from(weights)
    assert joint_footprint([(small, weights), (large, weights)]) == large.footprint()
    assert joint_footprint([(small, weights), (large, copies)])["weights"] == 2 * 65 * 64 * 4


def test_sizes_are_held_to_what_was_declared_and_to_the_branch_taken():
    def function(a, b):
        return a[::2] + b if a.shape[0] < 20 else b

    half = Dim("half", max=50)
    captured = capture(
        function, (torch.ones(6), torch.ones(3)), dynamic_shapes={"a": [2 * half], "b": {0: half}}
    )
    executable = Executable.from_bytes(Executable(captured, ON_DEVICE, lazy=True).to_bytes())
    for n in (2, 9):
        inputs = torch.randn(2 * n), torch.randn(n)
        assert_close(executable.run({}, {}, inputs), [function(*inputs)])
    for sizes in ((8, 3), (7, 3), (20, 10), (0, 0)):
        with pytest.raises(RuntimeError, match="holds only where"):
            executable.run({}, {}, [torch.ones(n) for n in sizes])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (({0: Dim("n")},), "works only if axis 0"),
        (({0: Dim("n", max=3)},), "not among"),
        (({2: Dim("n")},), "does not match"),
        (({0: "n"},), "give a torch.export.Dim"),
        ({"y": {0: Dim("n")}}, "inputs are"),
    ],
)
def test_wrong_dynamic_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        capture(lambda x: x.view(2, 2), (torch.ones(4),), dynamic_shapes=shapes)


def test_shifts_of_a_size_can_be_saved():
    def function(x):
        return x[: x.shape[0] >> 1] * (x.shape[0] << 1)

    captured = capture(function, (torch.ones(8),), dynamic_shapes=[{0: Dim("n", min=4, max=64)}])
    executable, x = Executable(Captured.from_bytes(captured.to_bytes()), ON_DEVICE), torch.randn(11)
    assert_close(executable.run({}, {}, [x]), [function(x)])


def test_a_hugging_face_model_serves_other_masks_and_lengths():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    ids, length = torch.randint(50, (2, 8)), Dim("length", max=64)
    captured = capture(model, (ids, torch.ones_like(ids)), dynamic_shapes=[{1: length}] * 2)
    inputs = ids[:, :6], (torch.arange(6) < torch.tensor([[6], [4]])).long()
    got = captured.unflatten(Executable(captured, ON_DEVICE).run(model.state_dict(), {}, inputs))
    assert_close(flatten(got)[0], flatten(model(*inputs))[0])
    assert got[1] is got.pooler_output is got["pooler_output"]


def test_values_survive_the_archive():
    tensors = [
        torch.randn(2, 3).bfloat16().t(),
        torch.tensor(True),
        torch.ones(0, 2),
        torch.randn(2, dtype=torch.cfloat),
    ]
    plain = {
        "../x": (float("-inf"), 1j, b"\0", None),
        3: [torch.half, torch.channels_last, torch.device("cpu")],
    }
    with archive.unpacked(archive.pack("test", [tensors, plain]), "test", "x") as content:
        pass
    assert_close(content[0], tensors, rtol=0, atol=0)
    assert content[1] == plain


@pytest.fixture(scope="module")
def saved():
    return capture(lambda x: x.relu(), (torch.ones(2),)).to_bytes()


def test_every_truncation_and_every_changed_byte_is_refused_by_name(saved):
    for n in range(len(saved)):
        with pytest.raises(FormatError, match=r"^a\.bin is truncated"):
            Captured.from_bytes(saved[:n], "a.bin")
        with pytest.raises(FormatError, match=r"^a\.bin"):
            Captured.from_bytes(saved[:n] + bytes([saved[n] ^ 1]) + saved[n + 1 :], "a.bin")


def test_a_newer_file_and_one_of_another_kind_are_refused(saved):
    with pytest.raises(FormatError, match=r"version 3.*Upgrade"):
        Captured.from_bytes(saved[:12] + struct.pack("<I", 3) + saved[16:])
    with pytest.raises(FormatError, match="holds a 'graph'"):
        Executable.from_bytes(saved)


def with_call(saved, op, args, keywords=None, text=""):
    rows = [["input"], ["call", op, args, keywords or {}, text, text, 1], ["output", [{"node": 1}]]]
    return dataclasses.replace(Captured.from_bytes(saved), graph=rows).to_bytes()


@pytest.mark.parametrize(
    ("op", "keywords"),
    [
        ("builtins.print", {}),
        ("aten::from_file", {}),
        ("aten::save", {}),
        ("neuronsim::container_load", {}),
        ("profiler::_record_function_enter", {}),
        ("aten::relu", {"not a name": 1}),
    ],
)
def test_a_graph_may_only_compute(saved, op, keywords):
    with pytest.raises(FormatError, match=op):
        Captured.from_bytes(with_call(saved, op, [{"node": 0}], keywords))


def test_text_in_a_graph_stays_text(saved, tmp_path):
    text = '"""\')\nraise SystemExit #'
    captured = Captured.from_bytes(with_call(saved, "aten::relu", [{"node": 0}], text=text))
    (result,) = Executable(captured, {"dump_dir": tmp_path}).run({}, {}, [torch.tensor([-1.0, 1.0])])
    assert result.tolist() == [0, 1]


def test_a_condition_is_never_evaluated_as_text(saved):
    with archive.unpacked(saved, "graph", "") as fields:
        pass
    with pytest.raises(FormatError, match="no condition"):
        Captured.from_bytes(archive.pack("graph", fields | {"conditions": [["Eq", "1 + 1", 2]]}))


@pytest.mark.parametrize("option", [{"plugins": ("os",)}, {"dump_dir": "x"}, {"disable": ("fuse",)}])
def test_a_file_cannot_name_plugins_or_folders(saved, option):
    with pytest.raises(FormatError, match=next(iter(option))):
        Executable.from_bytes(archive.pack("executable", {"graph": saved, "options": option, "shared": []}))


def test_a_file_of_version_1_still_runs():
    """It holds `total += relu(x @ [[1, 3], [2, 4]] - 4).sum(0)`, for 1 to 8 rows, and returns twice the total."""
    module = torch.jit.load(VERSION_1)
    assert module(torch.ones(2, 2))["twice"].tolist() == [0, 12]
    assert module(2 * torch.ones(3, 2))["twice"].tolist() == [12, 72]
    assert len(tracing.cores_of(module)) == 1
    assert next(container.contents(module)).loaded.target.cores == 1


def test_a_file_of_version_2_still_runs():
    """It holds `x - x.mean(0)` for 2 x 2, if every element is positive."""
    module, x = torch.jit.load(VERSION_1.with_name("traced_v2.pt")), torch.tensor([[1.0, 2], [3, 6]])
    assert module(x).tolist() == [[-1, -2], [1, 2]]
    with pytest.raises(RuntimeError, match="read a value"):
        module(-x)
    with pytest.raises(RuntimeError, match="cannot be split"):
        tracing.dynamic_batch(module)(x[:1])


def test_a_file_holds_the_resolved_settings(saved):
    options = {"saturate_infinity": True, "native_int64": "disabled", "implicit_integer_downcast": "dot"}
    data = Executable(Captured.from_bytes(saved), options, lazy=True).to_bytes()
    with archive.unpacked(data, "executable", "") as fields:
        stored = fields["options"]
    assert stored.items() >= (options | {"logical_nc_config": 2, "auto_cast": "none"}).items()


def test_a_damaged_container_is_refused(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "model.pt"
    place = whole.index(container.read_payload(VERSION_1)) + 100
    altered = whole[:place] + b"?" + whole[place + 1 :]
    with pytest.raises(RuntimeError, match="altered"):
        torch.jit.load(io.BytesIO(altered))
    plain = io.BytesIO()
    torch.jit.save(torch.jit.script(nn.ReLU()), plain)
    for content in (altered, whole[:-30], b"", plain.getvalue()):
        path.write_bytes(content)
        with pytest.raises(FormatError, match=r"model\.pt"):
            container.read_payload(path)


def test_collectives_and_a_user_s_own_operators_can_be_saved():
    with torch.library._scoped_library("saved_test", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: 2 * x, "CPU")
        torch.library.register_fake("saved_test::twice", torch.empty_like, lib=library)
        captured = capture(lambda x: torch.ops.saved_test.twice(x) + group_rank([0], 1), (torch.ones(2),))
        executable = Executable(Captured.from_bytes(captured.to_bytes()), {"fallback": "allow"})
        (outputs,) = run_ranks(lambda _: executable.run({}, {}, [torch.ones(2)]), range(1))
    assert outputs[0].tolist() == [2, 2]
