"""NxDModel: routing, modes, weights, buffers, and files."""

import copy
import dataclasses
import struct
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_neuronsim
from serving_models import Accumulator, Mlp, loaded, through_builder, through_units
from torch_neuronsim import envelope, serving
from torch_neuronsim.aot import DoesNotFitError
from torch_neuronsim.parallel import NxDParallelState, shard_checkpoint
from torch_neuronsim.serving import NxDModel, StateInitializer

pytestmark = pytest.mark.filterwarnings("error::torch_neuronsim.FallbackWarning")
ONES = torch.ones(4)
GAINS = [{"gain": ONES * 2}, {"gain": ONES * 3}]


@pytest.fixture(scope="module")
def artefacts(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("work"), Accumulator()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEURONSIM_CACHE_DIR", str(folder))
        traces = {"read": serving.trace(model, ONES), "write": serving.trace(model, (ONES, ONES))}
        return {key: (t, serving.compile(t.hlo, t.metaneff, folder)) for key, t in traces.items()}


@pytest.fixture
def make(artefacts):
    """Makes an Accumulator on two ranks."""

    def make(**options):
        return NxDModel(2, **options).add("read", *artefacts["read"]).add("write", *artefacts["write"])

    return make


@pytest.mark.parametrize(("start", "size"), [(0, None), (None, 1), (1, 2), (-1, 1), (0, 0)])
def test_inconsistent_ranks(start, size, make, tmp_path):
    with pytest.raises(AssertionError):
        NxDModel(2, start, size)
    make().save(tmp_path / "model.pt")
    with pytest.raises(AssertionError):
        NxDModel.load(tmp_path / "model.pt", start, size)


def test_errors_before_loading(make, artefacts):
    model = make(local_ranks_size=2)
    assert isinstance(model, serving.BaseNxDModel) and isinstance(model, nn.Module)
    for get in (model.get_neff, model.get_hlo, model.get_metaneff):
        with pytest.raises(KeyError, match="reed"):
            get("reed")
    with pytest.raises(AssertionError, match="signature"):
        model.add("other", serving.trace(lambda y: -y, ONES), artefacts["read"][1])
    with pytest.raises(ValueError, match="another trace"):
        model.add("mixed", artefacts["write"][0], artefacts["read"][1])
    with pytest.raises(RuntimeError, match="to_neuron"):
        model(ONES)
    with pytest.raises(AssertionError, match="to_neuron"):
        model.read_from_neuron_buffer("total", 0)
    with pytest.raises(AssertionError, match="to_neuron"):
        model.write_to_neuron_buffer(ONES, "total", 0)
    with pytest.raises(RuntimeError, match="gain is missing"):
        model.to_neuron()
    for wrong in (GAINS[0], GAINS[:1]):
        with pytest.raises(ValueError, match="rank"):
            model.set_weights(wrong)
    with pytest.raises(
        ValueError, match=r"(?s)gain is missing \(ranks \[0\]\).*gain has shape \[3\], not \[4\]"
    ):
        model.set_weights([{}, {"gain": torch.ones(3)}])


def test_routing(make, artefacts):
    model = loaded(make().add("again", *artefacts["write"]), *GAINS)
    assert_close(model(ONES.double(), model_name="read"), ONES * 2)
    with pytest.raises(RuntimeError, match="float64"):
        model(ONES.double() / 3)
    with pytest.raises(KeyError, match=r"x: \[5\].*'read' takes x: \[4\]"):
        model(torch.ones(5))
    with pytest.raises(KeyError):
        model(step=ONES)
    for wrong in ({"step": ONES}, {"model_name": "write"}, {"stop": ONES}, {"forward_mode": "fast"}):
        with pytest.raises(AssertionError):
            model(ONES, **wrong)
    with pytest.raises(ValueError, match="list of 2"):
        model([ONES], forward_mode="ranked")
    assert_close(model(ONES, ONES, model_name="again"), ONES * 4)


@pytest.mark.parametrize("mode", ["ranked", "ranked_to_cpu", "async"])
def test_each_rank_has_its_own_inputs_weights_and_state(mode, make):
    model, steps = loaded(make(), *GAINS), [ONES.clone(), ONES * 10]
    with torch_neuronsim.profile() as profile:
        (first,) = model([ONES, -ONES], step=steps, forward_mode=mode)
        steps[0].zero_()
        (second,) = model([ONES, ONES], step=steps, forward_mode=mode)
        assert_close(model.read_from_neuron_buffer("total", 1), ONES * 20)
    assert profile.summary()["device_time_s"] > 0
    assert_close([x.cpu() for x in first + second], [ONES * 4, ONES * 17, ONES * 4, ONES * 43])
    assert_close(model(first, forward_mode=mode)[0][1].cpu(), ONES * 91)


def test_a_failed_async_call_raises_where_its_value_is_used(make):
    model = loaded(make(), *GAINS)
    (outputs,) = model([ONES.double() / 3] * 2, forward_mode="async")
    with pytest.raises(RuntimeError, match="float64"):
        outputs[0].cpu()
    assert_close(model(ONES), ONES * 2)


def test_buffers_are_the_models_own_copies(make):
    checkpoint = {"gain": ONES.clone()}
    model = loaded(make(), checkpoint, checkpoint)
    checkpoint["gain"] += 1
    written = ONES * 5
    model.write_to_neuron_buffer(written, "gain", 1)
    model.write_to_neuron_buffer(written, "total", 1)
    written.zero_()
    model.read_from_neuron_buffer("gain", 0).zero_()
    assert_close(model([ONES, ONES], forward_mode="ranked"), [[ONES, ONES * 15]])
    assert_close(checkpoint["gain"], ONES * 2)
    with pytest.raises(KeyError, match="totl"):
        model.read_from_neuron_buffer("totl", 0)
    with pytest.raises(KeyError, match="totl"):
        model.write_to_neuron_buffer(ONES, "totl", 0)
    with pytest.raises(KeyError, match="shape"):
        model.write_to_neuron_buffer(torch.ones(1), "total", 0)


def test_replacing_weights(make, counted):
    model = loaded(make(), *GAINS)
    model(ONES, ONES)
    model.to_neuron()
    before = counted()
    with pytest.raises(ValueError, match="replace_weights"):
        model.set_weights(GAINS)
    with pytest.raises(ValueError, match="gain is missing"):
        model.replace_weights([{"gain": ONES}, {}])
    assert_close(model(ONES), ONES * 4)
    model.replace_weights(GAINS[::-1])
    assert_close(model(ONES), ONES * 3)
    assert counted() == before


def test_tied_and_written_parameters(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = self.b = nn.Parameter(torch.randn(4))
            self.count = nn.Parameter(torch.randn(4), requires_grad=False)

        def forward(self, x):
            return x * self.a + self.b + self.count.add_(1)

    reference = Tied()
    model = through_builder(reference, {"only": (ONES, None)}, tmp_path)
    loaded(model, {"b": reference.b, "count": reference.count})
    model.write_to_neuron_buffer(ONES * 7, "b", 0)
    reference.b.data.fill_(7)
    assert_close([model(ONES), model(ONES)], [reference(ONES), reference(ONES)])


def test_state_initializers(make, tmp_path):
    assert_close(make().state_initializer(), [{"total": torch.zeros(4)}] * 2)

    class Ranked(StateInitializer):
        def forward(self):
            return [{"total": ONES * (rank + 1)} for rank in range(self.local_ranks_size)]

    model = loaded(make(state_initializer=Ranked({"total": [4]}, {"total": torch.float32}, 2)), *GAINS)
    assert_close(model(ONES, ONES), ONES * 6)
    model.save(tmp_path / "model.pt", save_weights=True)
    assert_close(NxDModel.load(tmp_path / "model.pt", 1, 1)(ONES), ONES * 7)
    with pytest.raises(ValueError, match=r"total has shape \[3\]"):
        loaded(make(state_initializer=StateInitializer({"total": [3]}, {"total": torch.float32}, 2)), *GAINS)


def test_ranks_that_are_not_there(tmp_path):
    x, buckets = torch.ones(2, 16), {"only": (torch.ones(2, 16), None)}
    with NxDParallelState(world_size=2, tensor_model_parallel_size=2):
        sharded = Mlp(parallel=True)
        shards = shard_checkpoint(Mlp().state_dict(), sharded)
    half = through_units(sharded, buckets, tmp_path, 2, start_rank=1, local_ranks_size=1)
    with pytest.raises(RuntimeError, match=r"ranks \[0\].*torchrun"):
        loaded(half, *shards)(x)
    with pytest.raises(RuntimeError, match="traced for 2 ranks"):
        loaded(through_builder(sharded, buckets, tmp_path), shards[0])(x)


def test_buckets_that_fit_apart_and_not_together_are_refused(tmp_path):
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (nn.Embedding(2**22, 1024, device="meta") for _ in "ab")

        def forward(self, i=None, j=None):
            return self.a(i) if j is None else self.b(j)

    ids = torch.zeros(2, dtype=torch.long)
    model = through_builder(Tables(), {"a": (ids, None), "b": (None, {"j": ids})}, tmp_path)
    with pytest.raises(DoesNotFitError, match=r"weights 32.00 GiB, state .* 23.75 GiB"):
        model.to_neuron()
    assert not model.loaded_on_neuron


def test_models_on_one_core_share_its_hbm(tmp_path):
    class Small:
        @torch_neuronsim.hookimpl
        def neuronsim_targets(self):
            return [dataclasses.replace(torch_neuronsim.TARGETS[0], name="tiny", hbm_bytes=400_000)]

    layer = nn.Linear(256, 256)
    with torch_neuronsim.use_plugins(Small()):
        builder = serving.ModelBuilder(layer).trace(torch.ones(1, 256))
        first, second = (builder.compile(None, tmp_path, "--target=tiny") for _ in range(2))
        loaded(first, layer.state_dict())
        with pytest.raises(DoesNotFitError, match="with those on its core"):
            loaded(second, layer.state_dict())
        del first
        second.to_neuron()
    assert second.loaded_on_neuron


def test_saving_with_and_without_weights(make, tmp_path):
    model = make()
    with pytest.raises(RuntimeError, match="set_weights"):
        model.save(tmp_path / "early.pt", save_weights=True)
    loaded(model, *GAINS)(ONES, ONES)
    model.save(tmp_path / "bare.pt")
    model.save(str(tmp_path / "whole.pt"), save_weights=True)
    assert {path.name for path in tmp_path.iterdir()} == {"bare.pt", "whole.pt"}
    assert_close(model(ONES), ONES * 4)
    bare, whole = NxDModel.load(tmp_path / "bare.pt"), NxDModel.load(tmp_path / "whole.pt")
    assert_close(whole([ONES, ONES], forward_mode="ranked"), [[ONES * 2, ONES * 3]])
    assert not bare.loaded_on_neuron and bare.get_hlo("write") == model.get_hlo("write")
    assert_close(loaded(bare, *GAINS[::-1])(ONES), ONES * 3)


def test_the_module_that_torch_jit_load_gives(make, artefacts, tmp_path):
    make().add("again", *artefacts["write"]).save(tmp_path / "model.pt")
    module = torch.jit.load(tmp_path / "model.pt")
    module.set_weights(GAINS)
    module.to_neuron()
    assert_close(module([ONES], {}), ONES * 2)
    module.model_name = "again"
    assert_close(module([], {"step": ONES, "x": ONES}), ONES * 4)
    module.write_to_neuron_buffer(ONES * 5, "total", 1)
    for is_async, expected in ((False, [6, 15]), (True, [8, 17])):
        (outputs,) = module.forward_ranked([[ONES, ONES]], {"step": [ONES, ONES]}, is_async)
        assert [x.cpu()[0] for x in outputs] == expected
    module.replace_weights(GAINS[::-1])
    assert_close(module.read_from_neuron_buffer("gain", 0), ONES * 3)
    torch.jit.save(module, tmp_path / "again.pt")
    assert_close(NxDModel.load(tmp_path / "again.pt")(ONES), ONES * 3)


def _with_payload(path, change):
    """The file as a sound zip archive, with its payload changed."""
    with zipfile.ZipFile(path) as original:
        records = [(copy.copy(info), original.read(info)) for info in original.infolist()]
    with zipfile.ZipFile(path, "w") as rewritten:
        for info, data in records:
            rewritten.writestr(info, change(data) if data.startswith(envelope.MAGIC) else data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated"),
        (lambda path: _with_payload(path, lambda data: data[:-1]), "truncated"),
        (lambda path: _with_payload(path, lambda data: data[:-1] + bytes([data[-1] ^ 1])), "altered"),
        (lambda path: _with_payload(path, lambda d: d[:12] + struct.pack("<I", 99) + d[16:]), "newer"),
        (lambda path: torch.jit.save(torch.jit.script(nn.ReLU()), path), "not saved by"),
        (lambda path: torch.save({"gain": ONES}, path), "not saved by"),
    ],
)
def test_a_file_that_is_not_as_saved_is_refused_by_name(damage, message, make, tmp_path):
    path = tmp_path / "mine.pt"
    loaded(make(), *GAINS).save(path, save_weights=True)
    damage(path)
    with pytest.raises(ValueError, match=rf"mine\.pt.*{message}"):
        NxDModel.load(path)


def test_a_file_of_format_1_still_opens():
    path = Path(__file__).parents[1] / "fixtures" / "nxd_model_v1.pt"
    model = NxDModel.load(path)
    assert_close(model([ONES, ONES], [ONES, ONES], forward_mode="ranked"), [[ONES * 4, ONES * 5]])
    assert_close(model(ONES), ONES * 4)
    assert_close(torch.jit.load(path)([ONES, ONES]), ONES * 4)


def test_a_file_of_format_2_still_opens():
    """An Accumulator with a gain of 2, whose total was 5 in the module."""
    model = NxDModel.load(Path(__file__).parents[1] / "fixtures" / "nxd_model_v2.pt")
    assert_close(model(ONES, ONES), ONES * 14)
