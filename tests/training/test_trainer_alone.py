"""The trainer in one process: defaults, errors, mixed precision, and checkpoints that are interrupted or old."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_neuronsim
from torch_neuronsim import parallel, training
from torch_neuronsim.parallel import as_rank, parallel_state
from torch_neuronsim.parallel.logger import get_logger
from torch_neuronsim.runtime.ranks import run_ranks
from torch_neuronsim.training import NeuronZero1Optimizer, load_checkpoint, save_checkpoint

FIXTURE = Path(__file__).parents[1] / "fixtures" / "trainer_checkpoint_v1"


@pytest.fixture
def alone():
    with as_rank(1, 0):
        yield


def filled(value):
    model = nn.Linear(2, 3)
    for each in model.parameters():
        nn.init.constant_(each, value)
    return model


def test_the_config_has_the_documented_defaults_and_errors(alone):
    config = training.neuronx_distributed_config()
    assert config["optimizer_config"] == {
        "zero_one_enabled": False,
        "grad_clipping": True,
        "max_grad_norm": 1.0,
    }
    assert not any(config["mixed_precision_config"].values())
    with as_rank(2, 0), pytest.raises(RuntimeError, match="destroy_model_parallel"):
        training.neuronx_distributed_config(tensor_parallel_size=2)
    with pytest.raises(AssertionError, match="pipeline_config"):
        training.neuronx_distributed_config(pipeline_config=[])
    with pytest.raises(ValueError, match="param_init_fn"):
        training.neuronx_distributed_config(model_init_config={"meta_device_init": True})
    config = training.neuronx_distributed_config(mixed_precision_config={"use_master_weights": True})
    with pytest.raises(RuntimeError, match="needs ZeRO-1"):
        training.initialize_parallel_optimizer(config, torch.optim.SGD, filled(0).parameters())
    with pytest.raises(RuntimeError, match="'full'"):
        training.initialize_parallel_model(config | {"activation_checkpoint_config": "full"}, filled, 0)
    with pytest.raises(RuntimeError, match="local_parameters"):
        NeuronZero1Optimizer([filled(0).weight, nn.Linear(1, 1, device="meta").weight], torch.optim.SGD)


def test_what_needs_a_group_says_so(tmp_path):
    assert not dist.is_initialized() and not parallel_state.model_parallel_is_initialized()
    with pytest.raises(RuntimeError, match="not initialized"):
        NeuronZero1Optimizer(filled(0).parameters(), torch.optim.SGD)
    for function in (save_checkpoint, load_checkpoint):
        with pytest.raises(AssertionError, match="not initialized"):
            function(tmp_path)


def test_small_updates_of_bf16_weights_add_up_in_the_masters_and_survive_a_checkpoint(alone, tmp_path):
    init = {"meta_device_init": True, "param_init_fn": lambda module: nn.init.ones_(module.weight)}
    settings = {"zero_one_enabled": True, "grad_clipping": False}
    config = training.neuronx_distributed_config(optimizer_config=settings, model_init_config=init)
    model = training.initialize_parallel_model(config, nn.Linear, False, 1, 1, False, None, torch.bfloat16)
    for _ in range(4):
        optimizer = training.initialize_parallel_optimizer(
            config, torch.optim.SGD, model.parameters(), lr=2**-10
        )
        if training.has_checkpoint(tmp_path):
            load_checkpoint(tmp_path, model=model, optimizer=optimizer)
        optimizer.zero_grad()
        for x in (1, 2**-10):
            model.run_train(torch.full((1,), x, dtype=torch.bfloat16))
        assert model.weight.grad.item() == 1 + 2**-10
        optimizer.step()
        save_checkpoint(tmp_path, model=model, optimizer=optimizer)
    assert model.weight.item() == 1 - 2**-8


def test_recomputation_gives_the_same_gradients_for_more_work():
    def run(recompute):
        torch.manual_seed(0)
        model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16))
        model[0].self_attn.dropout = 0
        training.apply_activation_checkpointing(model, check_fn=lambda each: recompute and each is model[0])
        parallel.move_model_to_device(model, "xla")
        with torch_neuronsim.profile() as profile:
            model(torch.randn(4, 2, 8)).square().sum().backward()
        assert not profile.summary()["host_ops"]
        return (
            list(model.state_dict()),
            [x.grad for x in model.parameters()],
            profile.summary()["matmul_flops"],
        )

    plain, recomputed = run(False), run(True)
    assert recomputed[0] == plain[0] and recomputed[2] > plain[2]
    assert_close(recomputed[1], plain[1])


def test_evaluation_leaves_each_module_in_its_mode(alone):
    config = training.neuronx_distributed_config()
    model = training.initialize_parallel_model(config, nn.Sequential, nn.Dropout(1), nn.Dropout(1).eval())
    assert model.run_eval(torch.ones(2)).all()
    assert [each.training for each in model.children()] == [True, False]


def test_a_whole_checkpoint_is_cut_alike_with_recomputation():
    whole = {f"0.0.weight_{name}": torch.randn(4, 4) for name in "qkv"}
    with as_rank(2, 0, 2):
        model = nn.Sequential(nn.Sequential(parallel.GQAQKVColumnParallelLinear(4, [4, 4], bias=False)))
        plain = parallel.shard_checkpoint(whole, model)
        training.apply_activation_checkpointing(model)
        assert_close(parallel.shard_checkpoint(whole, model), plain)


def test_an_asynchronous_save_has_the_values_of_its_moment(alone, tmp_path):
    loss = filled(1)(torch.ones(2))
    save_checkpoint(tmp_path, user_content={"loss": loss}, async_save=True)
    loss.detach().zero_()
    assert load_checkpoint(tmp_path)["loss"].tolist() == [3, 3, 3]


def test_the_state_of_another_kind_of_optimizer_is_refused_before_the_model_changes(alone, tmp_path):
    save_checkpoint(tmp_path, model=filled(1), optimizer=torch.optim.SGD(filled(1).parameters()))
    optimizer = NeuronZero1Optimizer((model := filled(0)).parameters(), torch.optim.SGD)
    with pytest.raises(ValueError, match="plain optimizer"):
        load_checkpoint(tmp_path, model=model, optimizer=optimizer)
    assert not model.weight.any()


def test_a_url_is_no_folder(alone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for function in (save_checkpoint, training.has_checkpoint, lambda path: parallel.save({}, path)):
        with pytest.raises(ValueError, match="URL"):
            function("s3://bucket/run")


def test_cross_entropy_under_both_sets_of_names(alone):
    logits, target = torch.randn(2, 3, 10) * 50, torch.randint(10, (2, 3))
    got = parallel.parallel_cross_entropy(parallel_logits=logits, labels=target)
    assert_close(got, F.cross_entropy(logits.mT, target, reduction="none"))
    with pytest.raises(AssertionError, match="label_smoothing"):
        parallel.parallel_cross_entropy(logits, target, 1.0)


def test_the_newest_tag_is_the_last_saved_and_older_ones_are_pruned(alone, tmp_path):
    (tmp_path / "notes").mkdir()
    with pytest.raises(RuntimeError, match="no finished checkpoint"):
        load_checkpoint(tmp_path)
    for value, tag in enumerate(("step_9", "step_10", "a")):
        save_checkpoint(
            checkpoint_dir_str=tmp_path, tag=tag, model=filled(value), use_xser=True, num_kept_ckpts=2
        )
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a", "notes", "step_10"]
    for tag, value in ((None, 2), ("step_10", 1)):
        model = filled(-1)
        assert load_checkpoint(tmp_path, tag, model) is None
        assert_close(model.state_dict(), filled(value).state_dict())
    with pytest.raises(RuntimeError, match="has no scheduler"):
        load_checkpoint(tmp_path, scheduler={})
    (tmp_path / "notes" / "model").mkdir()
    with pytest.raises(FileExistsError, match="no checkpoint"):
        save_checkpoint(tmp_path, "notes")
    with pytest.raises(ValueError, match="slash"):
        save_checkpoint(tmp_path, "../out")
    with as_rank(2, 0, 2), pytest.raises(RuntimeError, match="tensor-parallel size of 1"):
        load_checkpoint(tmp_path, model=model)


@pytest.mark.parametrize("tags", [("old", "new"), ("same", "same"), ("", "")])
def test_at_every_moment_of_a_save_a_whole_checkpoint_is_there(tags, alone, tmp_path, monkeypatch):
    """A copy of the folder before each change to it is what a kill at that moment would leave."""
    folder, moments = tmp_path / "live", itertools.count()

    def watched(change):
        return lambda *args, **kwargs: (
            shutil.copytree(folder, tmp_path / str(next(moments))),
            change(*args, **kwargs),
        )

    save_checkpoint(folder, tags[0], filled(1), user_content=1)
    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir", "link"):
            patch.setattr(os, name, watched(getattr(os, name)))
        save_checkpoint(folder, tags[1], filled(2), user_content=2, num_kept_ckpts=1)
    found = []
    for left in (tmp_path / str(n) for n in range(next(moments))):
        found.append(load_checkpoint(left, model=(model := filled(0))))
        assert_close(model.state_dict(), filled(found[-1]).state_dict())
        save_checkpoint(left, tags[1], filled(3), user_content=3)
        assert load_checkpoint(left) == 3
    assert found == sorted(found) and set(found) == {1, 2}


def test_loading_runs_no_code_and_refuses_damage_before_it_changes_anything(alone, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.warns(UserWarning, match="will refuse"):
        save_checkpoint(tmp_path, "tag", filled(1), user_content=Trap())
    with pytest.raises(RuntimeError, match="needs code"):
        load_checkpoint(tmp_path, model=(model := filled(0)))
    assert not (tmp_path / "ran").exists() and not model.weight.any()
    (tmp_path / "tag" / "done").write_text('{"version": 2}')
    with pytest.raises(RuntimeError, match="newer"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_a_checkpoint_of_the_first_version_loads_on_any_number_of_replicas(replicas):
    """Two replicas saved it after one step of SGD with momentum, from zeros, with gradients that count from 0."""
    momenta, gradient = [], torch.arange(6.0).view(3, 2)
    for rank in range(replicas):
        with as_rank(replicas, rank):
            model = filled(7)
            optimizer = NeuronZero1Optimizer([model.weight], torch.optim.SGD, lr=1)
            assert load_checkpoint(FIXTURE, model=model, optimizer=optimizer) == {"step": 1}
            momenta += [each["momentum_buffer"] for each in optimizer.base_optimizer.state.values()]
        assert_close(model.weight, -0.5 * gradient)
        assert optimizer.param_groups[0]["lr"] == 0.5
    assert_close(torch.cat(momenta)[:3], gradient)


def test_a_parameter_that_a_step_does_not_use_still_decays(alone):
    config, weight = training.neuronx_distributed_config(), nn.Parameter(torch.ones(2))
    optimizer = training.initialize_parallel_optimizer(
        config, torch.optim.SGD, [weight], lr=1, weight_decay=0.5
    )
    weight.grad = torch.ones(2)
    optimizer.zero_grad()
    optimizer.step()
    assert weight.tolist() == [0.5, 0.5]


def test_a_misspelt_key_of_the_config_is_refused():
    with pytest.raises(ValueError, match="mean 'zero_one_enabled'"):
        training.neuronx_distributed_config(optimizer_config={"zero_one_enable": True})


def test_the_arguments_that_awss_trainer_passes_are_taken(alone, tmp_path):
    model = filled(1).bfloat16()
    given = {"save_master_weights": True, "coalesce_cc": True, "bucket_cap_mb_all_gather": 130}
    given |= {"use_grad_acc_hook": True, "higher_cc_precision": True, "bucket_cap_mb_reduce_scatter": 130}
    optimizer = NeuronZero1Optimizer(model.parameters(), torch.optim.SGD, lr=0.1, **given)
    for scale in (1, 2**-10):
        (model.bias.sum() * scale).backward()
    assert model.bias.grad.tolist() == [1 + 2**-10] * 3
    save_checkpoint(tmp_path, "one", model, optimizer, avoid_saving_lower_precision_weights=True)
    load_checkpoint(tmp_path, model=(other := filled(2).bfloat16()), use_zero1_dcp=True)
    assert_close(other.state_dict(), model.state_dict())


def test_the_norm_of_sliced_gradients_spans_the_replicas():
    def norms(rank):
        weight = nn.Parameter(torch.ones(1))
        weight.grad = torch.tensor([3.0 + rank])
        sliced = parallel.grads.get_grad_norm([weight], zero1_optimizer=True, force_spmd=False)
        grouped = parallel.clip_grad_norm([weight], 9, 2, True, [[0], [1]])
        return [sliced.item(), grouped.item()]

    with as_rank(2, 0):
        assert_close(run_ranks(norms, range(2)), [[5.0, 3.0], [5.0, 4.0]])


def test_gradients_are_reduced_within_experts_and_then_across_them():
    def means(rank):
        parallel.grads.bucket_allreduce_gradients([grad := torch.tensor([4.0 * rank])])
        within = grad.item()
        parallel.grads.bucket_allreduce_gradients([grad], reduce_over_ep_group=True)
        return within, grad.item()

    expert = nn.Parameter(torch.ones(1))
    expert.expert_model_parallel = True
    with parallel.NxDParallelState(4, expert_model_parallel_size=2):
        assert run_ranks(means, range(4)) == [(2, 6), (4, 6)] * 2
        with pytest.raises(NotImplementedError, match="expert_model_parallel"):
            NeuronZero1Optimizer([expert], torch.optim.SGD)


def test_zero_shards_over_data_and_context_ranks():
    ranks = []
    for rank in range(4):
        with parallel.NxDParallelState(4, rank, context_parallel_size=2):
            config = training.neuronx_distributed_config(
                context_parallel_size=2, optimizer_config={"zero_one_enabled": True, "grad_clipping": False}
            )
            weight = nn.Parameter(torch.zeros(8))
            weight.grad = torch.arange(8.0) * rank
            ranks.append(
                (weight, training.initialize_parallel_optimizer(config, torch.optim.SGD, [weight], lr=1))
            )
    with parallel.NxDParallelState(4, context_parallel_size=2):
        run_ranks(lambda rank: ranks[rank][1].step(), range(4))
    assert [optimizer.state_dict()["slice"] for _, optimizer in ranks] == [[rank, 4] for rank in range(4)]
    assert_close([weight.detach() for weight, _ in ranks], [torch.arange(8.0) * -1.5] * 4)


@pytest.mark.parametrize(
    ("variable", "master"), [("XLA_USE_BF16", torch.bfloat16), ("XLA_DOWNCAST_BF16", torch.float32)]
)
def test_only_downcasting_keeps_float32_masters(alone, monkeypatch, variable, master):
    monkeypatch.setenv(variable, "1")
    config = training.neuronx_distributed_config(optimizer_config={"zero_one_enabled": True})
    model = training.initialize_parallel_model(config, filled, 1)
    optimizer = training.initialize_parallel_optimizer(config, torch.optim.SGD, model.parameters(), lr=2**-12)
    (model(torch.ones(2))[0] / 4).backward()
    optimizer.step()
    weight, bias = optimizer.base_optimizer.param_groups[0]["params"]
    assert (weight.dtype, next(model.parameters()).dtype) == (master, torch.bfloat16)
    assert (bias[0].item() == 1 - 2**-14) == (master is torch.float32)


@pytest.mark.parametrize(("rank", "lines"), [(0, 2), (1, 1)])
def test_only_the_first_rank_logs_by_default(rank, lines, capsys):
    with as_rank(2, rank):
        get_logger(f"script {rank}").info("loss")
        get_logger(f"script {rank}", rank0_only=False).info("loss")
    assert capsys.readouterr().out.count("loss") == lines


def test_weights_that_are_loaded_between_steps_are_kept(alone):
    model = filled(1)
    optimizer = NeuronZero1Optimizer(model.parameters(), torch.optim.SGD, lr=0.5, grad_clipping=False)
    model.bias.grad = torch.ones(3)
    optimizer.step()
    model.load_state_dict(filled(5).state_dict())
    optimizer.step()
    assert model.bias.tolist() == [4.5] * 3


def test_masters_survive_a_resume_under_stochastic_rounding(alone, monkeypatch):
    monkeypatch.setenv("NEURON_RT_STOCHASTIC_ROUNDING_EN", "1")
    weight = nn.Parameter(torch.ones(256, dtype=torch.bfloat16))
    first, resumed = (
        NeuronZero1Optimizer([weight], torch.optim.SGD, None, False, lr=2**-10) for _ in range(2)
    )
    weight.grad = torch.ones_like(weight)
    first.step()
    resumed.load_state_dict(first.state_dict())
    assert len(weight.unique()) == 2
    assert resumed.state_dict()["sharded_master_weights"][0].tolist() == [1 - 2**-10] * 256
