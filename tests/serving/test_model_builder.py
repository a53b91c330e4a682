"""Each flow from a trace to a result, and the arguments and errors of the units and of ModelBuilder."""

import dataclasses
import hashlib
import inspect
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torch_neuronsim
from serving_models import Accumulator, Mlp, loaded, through_builder, through_units
from torch_neuronsim import serving
from torch_neuronsim.parallel import NxDParallelState, init_on_device, shard_checkpoint
from torch_neuronsim.serving import ModelBuilder, NxDModel, trace

pytestmark = pytest.mark.filterwarnings("error::torch_neuronsim.FallbackWarning")
both_ways = pytest.mark.parametrize("build", [through_builder, through_units])
X = torch.ones(2, 16)


def add(a, b):
    return a + b


@both_ways
def test_a_plain_function(build, tmp_path):
    a, b = torch.randn(2, 3, 5)
    model = loaded(build(add, {"only": ((a, b), None)}, tmp_path))
    assert_close(model(b, b), b + b)


@both_ways
def test_column_then_row_over_32_ranks_costs_one_compile(build, tmp_path, counted):
    reference, x = Mlp(1024), torch.rand(32, 1024)
    with NxDParallelState(world_size=32, tensor_model_parallel_size=32):
        model = build(Mlp(1024, parallel=True), {"only": (x, None)}, tmp_path, world_size=32)
        with init_on_device(torch.device("meta")):
            shards = shard_checkpoint(reference.state_dict(), Mlp(1024, parallel=True))
    assert_close(loaded(model, *shards)(x), reference(x))
    assert counted()["graphs_compiled"] == 1


@both_ways
def test_two_buckets_hold_the_weights_once(build, tmp_path):
    reference, short, long = Mlp(), torch.randn(2, 16), torch.randn(7, 16)
    model = build(reference, {"short": (short, None), "long": (long, None)}, tmp_path, priority="long")
    loaded(model, reference.state_dict())
    with torch_neuronsim.profile() as profile:
        assert_close((model(short), model(long)), (reference(short), reference(long)))
    assert profile.summary()["hbm_bytes"]["weights"] == sum(p.nbytes for p in reference.parameters())


@both_ways
def test_keyword_inputs(build, tmp_path):
    def mix(x, y=None, z=None, *, scale=3.0):
        return {
            "sum": x * scale + (0 if y is None else y) - (0 if z is None else z),
            "parts": (x.exp(), None),
        }

    x, y, z = torch.randn(3, 4)
    buckets = {"y": ((x, y), None), "z": (x, {"z": z}), "both": (None, {"z": z, "y": y, "x": x})}
    model = loaded(build(mix, buckets, tmp_path))
    assert_close(model(y=y, x=x), mix(x, y))
    assert_close(model(x, None, z), mix(x, z=z))
    assert_close(model(x, z=z, y=y), mix(x, y, z))


@both_ways
@pytest.mark.parametrize("variant", [{}, {"in_place": True, "persistent": False}])
def test_a_buffer_accumulates_across_calls_and_buckets(build, variant, tmp_path):
    reference, (x, step) = Accumulator(**variant), torch.randn(2, 4)
    reference.total += 5
    model = build(reference, {"read": (x, None), "write": (x, {"step": step})}, tmp_path)
    assert_close(reference.total, torch.full((4,), 5.0))
    loaded(model, reference.state_dict())
    for given in (step, None, step, step, None):
        with torch_neuronsim.profile() as profile:
            assert_close(model(x, step=given), reference(x, given))
        assert profile.summary()["load_time_s"] == 0


def test_one_bucket_serves_a_range(tmp_path, counted):
    reference = Mlp()
    builder = ModelBuilder(reference).trace(X, dynamic_shapes=({0: Dim("rows", max=200)},))
    model = loaded(builder.compile(compiler_workdir=tmp_path), reference.state_dict())
    for x in (torch.randn(5, 16), torch.randn(200, 16)):
        assert_close(model(x), reference(x))
    assert counted()["graphs_compiled"] == 1
    with pytest.raises(KeyError, match="201"):
        model(torch.randn(201, 16))


class Table(nn.Module):
    """One bucket looks rows up as they are stored, and the other would rather have them packed."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(32, 16))

    def forward(self, ids=None, x=None):
        return self.table[ids] if x is None else x @ self.table.T


@pytest.mark.parametrize(
    ("priority", "skipped", "copies"), [(None, None, 2), ("ids", None, 1), ("x", {"table"}, 1)]
)
def test_the_priority_bucket_and_the_skip_list_decide_a_layout(priority, skipped, copies, tmp_path):
    reference, ids = Table(), torch.tensor([3, 31])
    builder = ModelBuilder(reference, skipped).trace(ids, tag="ids").trace(kwargs={"x": X}, tag="x")
    model = loaded(builder.compile(priority, tmp_path), reference.state_dict())
    with torch_neuronsim.profile() as profile:
        assert_close((model(ids), model(x=X)), (reference(ids), reference(x=X)))
    assert profile.summary()["hbm_bytes"]["weights"] == copies * reference.table.nbytes


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            trace,
            "model, args=None, kwargs=None, spmd=True, preserve_parameters=True, "
            "weights_to_skip_layout_optimization=None",
        ),
        (serving.compile, "hlo_module, metaneff, compiler_workdir=None, compiler_args=None, key=None"),
        (serving.compile_wlo, "hlo_module, metaneff, compiler_workdir=None, compiler_args=None, key=None"),
        (
            serving.compile_layout_transformer,
            "wlo_artifacts, priority_model_weight_name_to_idx, compiler_workdir=None, logical_nc_config=1",
        ),
        (ModelBuilder, "model, weights_to_skip_layout_optimization=None"),
        (ModelBuilder.trace, "self, args=None, kwargs=None, tag=None, spmd=True"),
        (
            ModelBuilder.compile,
            "self, priority_model_key=None, compiler_workdir=None, compiler_args=None, max_workers=None",
        ),
        (
            NxDModel,
            "world_size, start_rank=None, local_ranks_size=None, state_initializer=None, layout_transformer=None",
        ),
        (NxDModel.add, "self, key, trace_artifacts, compilation_artifacts"),
        (NxDModel.forward, "self, *args, model_name=None, forward_mode='default', **kwargs"),
        (NxDModel.write_to_neuron_buffer, "self, tensor, buffer_key, rank"),
        (NxDModel.save, "self, path_to_save, save_weights=False"),
        (NxDModel.load, "path_to_model, start_rank=None, local_ranks_size=None"),
        (serving.StateInitializer, "shapes, dtypes, local_ranks_size"),
        (serving.WLOArtifacts, "neff_filepath, wrapped_neff_hlo_filepath=None"),
    ],
)
def test_signatures_are_those_of_aws(function, expected):
    parameters = inspect.signature(function).parameters.values()
    shared = (p for p in parameters if p.name not in ("dynamic_shapes", "_executable"))
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in shared) == expected


@pytest.mark.parametrize(
    ("model", "arguments", "error", "message"),
    [
        (add, {"args": (X, X), "spmd": False}, NotImplementedError, "spmd"),
        (lambda *xs: xs, {"args": X}, NotImplementedError, r"\*xs"),
        (lambda x, **more: x, {"args": X}, NotImplementedError, r"\*\*more"),
        (None, {"args": X}, ValueError, "None"),
        (lambda: X, {}, ValueError, "no parameters"),
        (add, {"args": [X, X]}, ValueError, "list"),
        (add, {"args": (X, 1)}, ValueError, "'b' must be a tensor"),
        (add, {"args": (X, X, X)}, ValueError, "Too many"),
        (add, {"args": X, "kwargs": [X]}, ValueError, "dict"),
        (add, {"args": X, "kwargs": {"c": X}}, ValueError, "'c'"),
        (add, {"args": X, "kwargs": {"b": 1}}, ValueError, "'b' must be a tensor"),
        (add, {"args": (X, X), "kwargs": {"a": X}}, ValueError, "both"),
        (add, {"args": X}, ValueError, r"\['b'\]"),
        (lambda x=None: x, {}, ValueError, "At least one"),
    ],
)
def test_misuses_of_trace(model, arguments, error, message):
    with pytest.raises(error, match=message):
        trace(model, **arguments)
    with pytest.raises(error, match=message):
        ModelBuilder(model).trace(**arguments)


def test_a_failing_model_is_the_cause_of_the_error():
    with pytest.raises(RuntimeError, match="Tracing failed") as caught:
        trace(lambda x: {}["absent"], X)
    assert isinstance(caught.value.__cause__, KeyError)


def test_trace_artefacts():
    x = torch.ones(4)
    traced = trace(Accumulator(), None, {"step": x, "x": x}, weights_to_skip_layout_optimization={"gain"})
    assert traced.model_params == [("x", True), ("step", False)]
    assert [(a.param_name, a.is_positional, a.tensor is x) for a in traced.provided_args] == [
        ("x", True, True),
        ("step", False, True),
    ]
    assert (traced.weight_name_to_idx, traced.weight_names_to_skip) == ({"gain": 0}, {"gain"})
    assert traced.packer(traced.flattener((x,))) is x


def test_the_work_folder(tmp_path):
    traced = trace(add, (X, X))
    first, second = (serving.compile(traced.hlo, traced.metaneff, tmp_path) for _ in range(2))
    folder = Path(first.neff_filepath).parent
    assert first.neff_filepath != second.neff_filepath
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d\.\d{6}", folder.name)
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")}
    assert files == {"model/graph.hlo", "graph.neff", "metaneff.pb", "command.txt", "log-neuron-cc.txt"}
    digest = hashlib.sha256((folder / "model/graph.hlo").read_bytes()).hexdigest()
    assert folder.parent == tmp_path / f"model_{digest[:8]}"
    flags = "--enable-saturate-infinity --auto-cast=none --model-type=transformer -O1"
    assert (folder / "command.txt").read_text().endswith(f" {flags}\n")

    model = NxDModel(1).add("moved", traced, pickle.loads(pickle.dumps(first)))
    assert_close(loaded(model)(X, X), X + X)
    assert model.get_neff("moved") == first.get_neff_bytes()
    assert (model.get_hlo("moved"), model.get_metaneff("moved")) == (traced.hlo, traced.metaneff)


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("--auto-cast-type fp16", "--auto-cast-type fp16 --auto-cast=none -O1"),
        ("-O2 --auto-cast all --internal-x='a -O3'", "-O2 --auto-cast all --internal-x='a -O3'"),
        (["--optlevel", "3"], "--optlevel 3 --auto-cast=none"),
    ],
)
def test_given_flags_replace_the_defaults(given, used, tmp_path):
    traced = trace(add, (X, X))
    neff = serving.compile(traced.hlo, traced.metaneff, tmp_path, given).neff_filepath
    assert Path(neff).with_name("command.txt").read_text().endswith(f"graph.neff {used}\n")


@pytest.mark.parametrize("tag", ["../x", "..", "/etc/x", "", "é" * 300])
def test_a_tag_stays_a_name(tag, tmp_path):
    model = ModelBuilder(add).trace((X, X), tag=tag).compile(compiler_workdir=tmp_path / "work")
    assert model.get_available_keys() == {tag}
    (neff,) = tmp_path.rglob("graph.neff")
    assert neff.parents[2] == tmp_path / "work"


def test_errors_of_compile(tmp_path):
    traced = trace(add, (X, X))
    for arguments in ((None, traced.metaneff), (traced.hlo, None)):
        with pytest.raises(ValueError, match="metaneff"):
            serving.compile(*arguments)
    with pytest.raises(RuntimeError, match=r"'mine'.*trn9"):
        serving.compile(traced.hlo, traced.metaneff, tmp_path, "--target trn9", "mine")
    assert "trn9" in next(tmp_path.rglob("log-neuron-cc.txt")).read_text()


def test_layout_artefacts(tmp_path):
    traced = trace(Mlp(), X)
    leader = serving.compile_wlo(traced.hlo, traced.metaneff, tmp_path)
    assert isinstance(leader, serving.CompilationArtifacts)
    assert Path(leader.wrapped_neff_hlo_filepath).name == "wrapped_neff.hlo"
    layout = serving.compile_layout_transformer(leader, traced.weight_name_to_idx, tmp_path)
    for path in map(Path, dataclasses.astuple(layout)):
        assert path.is_file() and path.is_relative_to(tmp_path / "layout_opt")
    assert serving.compile_layout_transformer(serving.WLOArtifacts(leader.neff_filepath), {}) is None


def test_tags_flags_and_errors_of_the_builder(tmp_path):
    reference, x = Mlp(), torch.randn(3, 16)
    builder = ModelBuilder(reference)
    with pytest.raises(ValueError, match="No traces"):
        builder.compile()
    builder.trace(X, tag="narrow").trace(x, tag="narrow").trace(X).trace(X)
    derived = trace(reference, X).hlo.default_key
    with pytest.raises(ValueError, match="'wide'"):
        builder.compile("wide")
    with pytest.raises(ValueError, match=derived):
        builder.compile(compiler_args={"narrow": ""})
    with pytest.raises(RuntimeError, match="narrow"):
        builder.compile(None, tmp_path, "--auto-cast=most")
    model = builder.compile(None, tmp_path, {"narrow": "--auto-cast=matmult", derived: "-O2"}, max_workers=2)
    assert model.get_available_keys() == {"narrow", derived}
    loaded(model, reference.state_dict())
    assert_close(model(X), reference(X))
    assert 1e-5 < (model(x) - reference(x)).abs().max() < 2e-2
