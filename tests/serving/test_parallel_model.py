"""parallel_model_trace, parallel_model_save and parallel_model_load."""

import inspect
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from serving_models import Mlp
from torch_neuronsim import tracing
from torch_neuronsim.parallel import ParallelEmbedding, as_rank, mappings, parallel_state, shard_checkpoint
from torch_neuronsim.serving import parallel_model_load, parallel_model_save, parallel_model_trace

EXACT = {"compiler_args": "--auto-cast=none"}
SEPARATE = EXACT | {"inline_weights_to_neff": False}


def shard_of(reference):
    model, rank = Mlp(parallel=True), parallel_state.get_tensor_model_parallel_rank()
    model.load_state_dict(shard_checkpoint(reference.state_dict(), model, rank, rank)[0])
    return model


def pad_rows(inputs: list[torch.Tensor]) -> tuple[list[torch.Tensor], torch.Tensor]:
    x = inputs[0]
    rows = 2 if x.shape[0] <= 2 else 6
    return [torch.nn.functional.pad(x, [0, 0, 0, rows - x.shape[0]])], torch.tensor(rows // 6)


def test_the_signature_is_that_of_aws():
    parameters = inspect.signature(parallel_model_trace).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == (
        "func, example_inputs, states=None, compiler_workdir=None, compiler_args=None, "
        "inline_weights_to_neff=True, bucket_config=None, tp_degree=1, max_parallel_compilations=None, "
        "spmd_mode=False, checkpoint_loader_callable=None, force_custom_init_on_device=False, "
        "serialization_path=None"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket_config": tracing.BucketModelConfig(lambda: pad_rows)}, "inline_weights_to_neff"),
        ({"spmd_mode": True, "checkpoint_loader_callable": dict}, "inline_weights_to_neff"),
        ({"spmd_mode": True, "inline_weights_to_neff": False}, "checkpoint_loader_callable"),
        ({"serialization_path": "saved"}, "spmd_mode"),
        ({"tp_degree": 0}, "tp_degree"),
    ],
)
def test_misuses(options, message):
    with pytest.raises(ValueError, match=message):
        parallel_model_trace(lambda: (Mlp(), {}), torch.ones(2, 16), **options)


def test_equal_ranks_share_a_compile_before_and_after_saving(tmp_path, counted):
    reference, x, folder = Mlp(), torch.randn(3, 16), tmp_path / "new" / "saved"
    model = parallel_model_trace(lambda: (shard_of(reference), {}), x, tp_degree=4, **EXACT)
    assert_close(model(x), reference(x))
    parallel_model_save(model, folder)
    assert sorted(path.name for path in folder.iterdir()) == [f"tp_{rank}.pt" for rank in range(4)]
    assert_close(parallel_model_load(folder)(x), reference(x))
    assert counted()["graphs_compiled"] == 2
    with pytest.raises(RuntimeError, match=r"\[4, 16\]"):
        model(torch.randn(4, 16))

    (folder / "tp_3.pt").rename(folder / "tp_3.old")
    with pytest.raises(ValueError, match=r"lacks tp_3\.pt"):
        parallel_model_load(load_dir=folder)
    (folder / "tp_3.pt").write_bytes((folder / "tp_3.old").read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"tp_3\.pt is truncated"):
        parallel_model_load(folder)
    parallel_model_save(parallel_model_trace(lambda: (reference, {}), x, **EXACT), folder)
    assert_close(parallel_model_load(folder)(x), reference(x))


def test_a_python_rank_and_aliased_state_are_each_ranks_own():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = nn.Parameter(torch.ones(4), requires_grad=False)

        def forward(self, x):
            count = self.count + x * (parallel_state.get_tensor_model_parallel_rank() + 1)
            return mappings.gather_from_tensor_model_parallel_region(count), count

    def factory():
        model = Counting()
        return model, {model.count: 1}

    x = torch.randn(4)
    model = parallel_model_trace(factory, (x,), tp_degree=2, **EXACT)
    model(x)
    assert_close(model(x)[0], torch.cat([1 + 2 * x, 1 + 4 * x]))


def test_layers_that_start_at_random_are_those_of_one_model():
    x, outputs = torch.randn(3, 16), []
    for ranks in (1, 2):
        torch.manual_seed(1)
        outputs.append(parallel_model_trace(lambda: (Mlp(parallel=True), {}), x, tp_degree=ranks, **EXACT)(x))
    assert_close(*outputs)


def test_buckets_with_separate_weights(tmp_path):
    reference, other, built = Mlp(), Mlp(), []

    def factory(label):
        built.append((parallel_state.get_tensor_model_parallel_rank(), label))
        return shard_of(reference), {}

    config = tracing.BucketModelConfig(lambda: pad_rows, func_kwargs=[{"label": "a"}, {"label": "b"}])
    examples = [torch.ones(2, 16), torch.ones(6, 16)]
    parallel_model_save(
        parallel_model_trace(factory, examples, bucket_config=config, tp_degree=2, **SEPARATE), tmp_path
    )
    assert built == [(0, "a"), (0, "b"), (1, "a"), (1, "b")]
    model = parallel_model_load(tmp_path)
    for rows, padded in ((1, 2), (5, 6)):
        got = model(x := torch.randn(rows, 16))
        assert len(got) == padded
        assert_close(got[:rows], reference(x))
    for rank in range(2):
        with as_rank(2, rank, 2):
            tracing.replace_weights(model.models[rank], shard_of(other))
    assert_close(model(x)[:5], other(x))


def test_spmd_mode_traces_one_rank_and_shards_the_checkpoint(tmp_path):
    reference, ids, built = nn.Sequential(nn.Embedding(12, 16), Mlp()), torch.tensor([[0, 11, 5]]), []

    def factory():
        built.append(nn.Sequential(ParallelEmbedding(12, 16), Mlp(parallel=True)))
        return built[-1], {}

    options = {"spmd_mode": True, "checkpoint_loader_callable": reference.state_dict} | SEPARATE
    model = parallel_model_trace(factory, ids, tp_degree=4, serialization_path=tmp_path, **options)
    assert len(built) == 1
    assert_close((model(ids), parallel_model_load(tmp_path)(ids)), (reference(ids),) * 2)


def test_a_folder_of_format_1_still_opens():
    """Rank r adds `x * (r + 1)` to its total, in buckets of 2 and 4, and the first output sums the ranks' totals."""
    model = parallel_model_load(Path(__file__).parents[1] / "fixtures" / "parallel_model_v1")
    assert model(torch.ones(2))[0].tolist() == [3, 3]
    assert model(torch.ones(3))[0].tolist() == [6, 6, 3, 0]
