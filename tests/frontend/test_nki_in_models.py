"""Users' kernels inside compiled, cached and saved models, and the round trip of a generated kernel."""

import base64
import dataclasses
import json
import runpy
import zlib
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_neuronsim
import torch_neuronsim.nki.isa as nisa
import torch_neuronsim.nki.language as nl
from kernel_support import stored
from support import assert_same, on_device
from torch_neuronsim import OptionError, ProgramError, nki, tracing
from torch_neuronsim.aot.capture import capture
from torch_neuronsim.aot.executable import Executable

pytestmark = pytest.mark.filterwarnings("error::torch_neuronsim.nki.KernelWarning")


@dataclasses.dataclass
class Settings:
    scale: float = 1.0


@nki.jit
def gated(x, settings, function=nl.tanh, dtype=None):
    """Each program takes some of the rows."""
    out, sums = (nl.ndarray((x.shape[0], n), dtype or x.dtype, nl.shared_hbm) for n in (x.shape[1], 1))
    height = x.shape[0] // nl.num_programs()
    rows = nl.ds(nl.program_id() * height, height)
    tile = nl.load(x[rows])
    nisa.activation(tile, function, tile, scale=settings.scale)
    nl.store(out[rows], tile)
    nl.store(sums[rows], nl.sum(tile, 1))
    return out, sums


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(8, 4)

    def forward(self, x):
        y, sums = gated(self.first(x).T, Settings(scale=0.5))
        return self.second(gated[2](y + sums, Settings(), function=nl.exp, dtype=nl.float32)[0])

    def reference(self, x):
        y = (self.first(x).T / 2).tanh()
        return self.second((y + y.sum(1, keepdim=True)).exp())


def test_a_kernel_joins_the_device_region():
    model, x = Model(), torch.randn(8, 16)
    with torch.no_grad(), torch_neuronsim.profile() as profile:
        assert_same(on_device(model, logical_nc_config=2)(x), model.reference(x))
    assert len(profile._record.ledger.runs) == 1
    assert "gated_kernel" in {row["name"] for row in profile.by("kernel")}
    assert any(Path(__file__).name in row["name"] for row in profile.by("kernel_line"))
    assert not any("_operator" in row["name"] for row in profile.by("line"))
    assert_same(model(x), model.reference(x))
    assert_same(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model.reference(x))
    assert torch_neuronsim.estimate(model.to("meta"), (x.to("meta"),)).summary()["host_ops"] == {}


def test_a_kernel_is_bound_to_each_size_and_sees_the_models_target():
    @nki.jit
    def kernel(x, step):
        return stored(nl.add(nl.load(x), step * nisa.get_nc_version()))

    compiled = on_device(lambda x, step: kernel(x + 1, step).T, dynamic=True, target="trn1")
    for rows, step in ((3, 0.5), (5, 0.5), (5, 2.0)):
        assert_same(compiled(x := torch.randn(rows, 7), step), (x + 1 + 2 * step).T)


def test_a_kernel_writes_to_its_arguments_in_place():
    @nki.jit
    def append(cache, row, position):
        nisa.dma_copy(cache.select(0, nl.load(position)), nl.load(row))
        return cache[2:4]

    cache, row, position = torch.zeros(4096, 8), torch.randn(1, 8), torch.tensor([[3]], dtype=torch.int32)
    with torch_neuronsim.profile() as profile:
        on_device(lambda *args: append(*args) is None)(cache, row, position)
    assert cache.nonzero()[:, 0].tolist() == [3] * 8 and profile.summary()["hbm_write_bytes"] == 8 * 4
    assert_same(on_device(lambda *args: append(*args) + 1)(cache, row, position - 1), 1 + row.expand(2, 8))


def test_an_input_may_take_the_result_of_a_kernel_that_reads_it():
    @nki.jit
    def flip(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        for row in range(2):
            nl.store(out[1 - row], nl.load(x[row]))
        return out

    want = (x := torch.randn(2, 4, 8)).flip(0)
    on_device(lambda x: x.copy_(flip(x)))(x)
    assert_same(x, want)


def test_each_call_of_a_random_kernel_draws_anew():
    noise = nki.jit(lambda x: stored(nl.rand(x.shape, x.dtype)))
    assert on_device(lambda x: noise(x) - noise(x))(torch.zeros(4, 4)).all()


def test_kernels_train_through_an_autograd_function():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(y := gated(x, Settings())[0])
            return y

        @staticmethod
        def backward(context, gradient):
            return gradient * (1 - gated(*context.saved_tensors, Settings(), nl.square)[0])

    x = torch.randn(4, 8, requires_grad=True)
    got, want = (
        torch.autograd.grad(f(x).sum(), x) for f in (on_device(lambda x: Tanh.apply(x * 1)), torch.tanh)
    )
    assert_same(got, want)


def test_a_fault_in_a_model_names_the_kernels_line():
    kernel = nki.jit(lambda x: stored(nl.load(x[:, :9])))
    with pytest.raises(ProgramError, match=r"test_nki_in_models.py:\d+: index 0:9 is out of bounds"):
        torch.compile(lambda x: kernel(x + 1), backend="neuronsim")(torch.zeros(2, 8))


def test_the_cache_notices_an_edit_to_what_a_kernel_calls(tmp_path, counted):
    source = "import torch_neuronsim.nki.language as nl\nhelper = lambda tile: nl.add(tile, {})\n"
    for number, hits in ((1, 0), (1, 1), (2, 1)):
        torch.compiler.reset()
        (path := tmp_path / "helper.py").write_text(source.format(number))
        helper = runpy.run_path(str(path))["helper"]
        kernel = nki.jit(lambda x, helper=helper: stored(helper(nl.load(x))))
        assert on_device(lambda x, kernel=kernel: kernel(x))(torch.zeros(1, 1)).item() == number
        assert counted()["cache_hits"] == hits


def test_a_saved_model_holds_instructions_and_no_source(tmp_path):
    model, x = Model(), torch.randn(8, 16)
    torch.jit.save(tracing.trace(model, x, compiler_args="--auto-cast=none"), path := tmp_path / "model.pt")
    assert_same(torch.jit.load(path)(x), model.reference(x).detach())
    assert b"program_id" not in path.read_bytes()


LISTING = Path(__file__).parents[1] / "fixtures" / "kernel_listing_v1.json"


def packed(content):
    return base64.b64encode(zlib.compress(json.dumps(content).encode())).decode()


def test_a_model_with_edited_kernels_is_not_saved_without_them():
    with pytest.raises(OptionError, match="Call those kernels from the model"):
        Executable(capture(torch.tanh, (torch.zeros(2),)), {"kernels": ["edited.py"]}, lazy=True).to_bytes()


def test_the_first_format_of_listings_still_runs():
    content, x = json.loads(LISTING.read_text()), torch.randn(4, 8)
    assert_same(torch.ops.neuronsim.kernel([x], "gated", packed(content))[0], (x / 2).tanh())
    content["blocks"][0][1][0][0] = "Popen"
    for listing, message in (
        (packed(content), "damaged"),
        ("text", "damaged"),
        (packed({"version": 3}), "version 3"),
    ):
        with pytest.raises(ProgramError, match=message):
            torch.ops.neuronsim.kernel([x], "gated", listing)


def test_a_generated_kernel_is_dumped_edited_run_alone_and_put_back(tmp_path):
    def model(x, w):
        return (x.T @ w).tanh()

    def run(*args, **options):
        torch.compiler.reset()
        with torch_neuronsim.profile() as profile:
            return on_device(model, **options)(*args), profile

    x, w, out = torch.randn(300, 200), torch.randn(300, 600) / 20, torch.empty(200, 600)
    _, generated = run(x, w, dump_dir=tmp_path)
    (path,) = tmp_path.glob("*/kernel_*.py")
    assert run(x, w, kernels=[path])[1].summary()["device_time_s"] == generated.summary()["device_time_s"]

    path.write_text(source := path.read_text().replace("nl.tanh(", "nl.sigmoid("))
    with torch_neuronsim.profile() as alone:
        runpy.run_path(str(path))["mm_tanh_kernel"](x.T, w, out)
    edited, profile = run(x, w, kernels=[path])
    assert_same([out, edited], [(x.T @ w).sigmoid()] * 2)
    assert alone.summary()["device_time_s"] == profile.summary()["device_time_s"]
    assert any(path.name in row["name"] for row in profile.by("kernel_line"))

    with pytest.warns(nki.KernelWarning, match="is not used"):
        assert_same(run(x[:9], w[:9], kernels=[path])[0], model(x[:9], w[:9]))
    path.write_text(source.replace("nl.sigmoid(", "nl.empty_like("))
    with pytest.raises(ProgramError, match=rf"{path.name}:\d+: .*uninitialised"):
        run(x, w, kernels=[path])
    path.write_text(source.partition("\n")[2])
    with pytest.raises(Exception, match=OptionError.__name__):
        run(x, w, kernels=[path])
