"""Training under torchrun against one process in eager: ZeRO-1, tensor and sequence parallelism, and resuming."""

import copy
import math
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_neuronsim
from launch import launch
from pipeline_models import LlamaLayer, llama, tokens
from torch_neuronsim import parallel, training
from torch_neuronsim.machine.errors import RankError
from torch_neuronsim.parallel import mappings, parallel_state

ADAM = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
ZERO = {"zero_one_enabled": True, "max_grad_norm": 0.5}


def falling(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def in_one_process(model, loss_of, steps):
    """Each step's loss and norm, and the first step's gradients."""
    optimizer, history, gradients = torch.optim.AdamW(model.parameters(), **ADAM), [], {}
    schedule = falling(optimizer)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        gradients = gradients or {name: x.grad.clone() for name, x in model.named_parameters()}
        history.append((loss.detach(), nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
        schedule.step()
    return history, gradients


def replicas_mean(x):
    dist.all_reduce(x := x.detach().clone(), group=parallel_state.get_data_parallel_group())
    return x / parallel_state.get_data_parallel_size()


def llama_with_zero(folder, layers=1, **sizes):
    pipeline = {"transformer_layer_cls": LlamaLayer, "num_microbatches": 2, "auto_partition": True}
    pipeline |= {"input_names": ["input_ids", "labels"], "broadcast_and_average_loss": True}
    config = training.neuronx_distributed_config(optimizer_config=ZERO, pipeline_config=pipeline, **sizes)
    batch = {name: x.chunk(2)[parallel_state.get_data_parallel_rank()] for name, x in tokens().items()}
    whole = llama(layers, tie_word_embeddings=True)
    model = training.initialize_parallel_model(config, copy.deepcopy, whole)
    want, gradients = in_one_process(whole, lambda model: model(**tokens()).loss, 4)

    def start():
        optimizer = training.initialize_parallel_optimizer(
            config, torch.optim.AdamW, model.parameters(), **ADAM
        )
        return {"model": model, "optimizer": optimizer, "scheduler": falling(optimizer)}

    def step(model, optimizer, scheduler, check=False):
        optimizer.zero_grad()
        loss = model.run_train(**batch)
        for name, x in model.named_parameters() if check else ():
            assert_close(replicas_mean(x.grad), gradients.get(name, gradients["model.embed_tokens.weight"]))
        optimizer.step()
        scheduler.step()
        return replicas_mean(loss), optimizer.grad_norm

    job = start()
    got = [step(**job, check=True), step(**job)]
    training.save_checkpoint(folder, "two", **job, user_content={"step": 2}, async_save=True)
    with torch_neuronsim.profile() as profile:
        got += [step(**job), step(**job)]
    assert_close(got, want)
    assert_close(model.state_dict(), {name: whole.state_dict()[name] for name in model.state_dict()})
    assert profile.summary()["instructions"] and not profile.summary()["host_ops"]
    held = sum(each["exp_avg"].numel() for each in job["optimizer"].base_optimizer.state.values())
    assert 2 * held == sum(x.numel() for x in model.parameters())

    job = start()
    assert training.load_checkpoint(folder, **job) == {"step": 2}
    assert_close([step(**job), step(**job)], got[2:], rtol=0, atol=0)
    parallel_state.destroy_model_parallel()


class Block(nn.Module):
    """Attention with one head of keys for all, on activations that are shared out along the sequence."""

    def __init__(self):
        super().__init__()
        flags = {"sequence_parallel_enabled": True, "sequence_dimension": 0}
        repeats = parallel_state.get_tensor_model_parallel_size()
        self.norm = parallel.LayerNorm(16, sequence_parallel_enabled=True)
        self.qkv = parallel.GQAQKVColumnParallelLinear(
            16, [16, 8], gather_output=False, kv_size_multiplier=repeats, **flags
        )
        self.out = parallel.RowParallelLinear(16, 16, input_is_parallel=True, **flags)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (-1, 8)).permute(1, 2, 0, 3) for each in self.qkv(self.norm(x)))
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return x + self.out(heads.permute(2, 0, 1, 3).flatten(2))


class Language(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.embed = parallel.ParallelEmbedding(64, 16, sequence_parallel_enabled=True)
        self.layers = nn.ModuleList([Block()])
        self.head = parallel.ColumnParallelLinear(16, 64, gather_output=False)
        self.loss = loss

    def forward(self, input_ids, labels):
        x = mappings.gather_from_sequence_parallel_region(self.layers[0](self.embed(input_ids)), 0, False)
        return self.loss(self.head(x), labels.t(), label_smoothing=0.1).mean()


def unsharded_language():
    with parallel.as_rank(1, 0):
        model = Language(lambda x, labels, **how: F.cross_entropy(x.flatten(0, 1), labels.flatten(), **how))
        return in_one_process(model, lambda model: model(**tokens()), 3)


def sequence_parallelism(want, gradients, zero=False):
    config = training.neuronx_distributed_config(
        2, optimizer_config=ZERO | {"zero_one_enabled": zero}, activation_checkpoint_config="full"
    )
    model = training.initialize_parallel_model(config, Language, parallel.parallel_cross_entropy)
    optimizer = training.initialize_parallel_optimizer(config, torch.optim.AdamW, model.parameters(), **ADAM)
    schedule, got = falling(optimizer), []
    with torch_neuronsim.profile() as profile:
        for _ in want:
            optimizer.zero_grad()
            loss = model.run_train(**tokens())
            optimizer.step()
            schedule.step()
            got.append((loss, optimizer.grad_norm))
    assert_close(got, want)
    assert profile.summary()["instructions"] and not profile.summary()["host_ops"]

    shard, whole = copy.deepcopy(model.module.head).weight, gradients["head.weight"]
    for order in (1, math.inf):
        shard.grad = whole.chunk(2)[parallel_state.get_tensor_model_parallel_rank()].clone()
        assert_close(parallel.clip_grad_norm(shard, 1e9, order), whole.flatten().norm(order))
    parallel_state.destroy_model_parallel()


def on_two_ranks(folder, *language):
    with pytest.raises(RankError if dist.get_rank() else TypeError):
        training.save_checkpoint(folder, "two", user_content=(n for n in ()))
    llama_with_zero(folder)
    sequence_parallelism(*language)


@pytest.mark.long
def test_two_replicas_and_two_tensor_ranks(tmp_path):
    launch(on_two_ranks, 2, tmp_path, *unsharded_language())
    assert sorted(
        str(each.relative_to(tmp_path / "two")) for each in tmp_path.rglob("*") if each.is_file()
    ) == [
        "checkpoint",
        "done",
        "model/dp_rank_00_tp_rank_00_pp_rank_00.pt",
        "optim/dp_rank_00_tp_rank_00_pp_rank_00.pt",
        "optim/dp_rank_01_tp_rank_00_pp_rank_00.pt",
        "scheduler.pt",
        "user_content.pt",
    ]


def on_four_ranks(folder, *language):
    llama_with_zero(folder, 2, pipeline_parallel_size=2, activation_checkpoint_config="full")
    sequence_parallelism(*language, zero=True)


@pytest.mark.long
def test_two_replicas_of_a_pipeline_and_of_two_tensor_ranks(tmp_path):
    launch(on_four_ranks, 4, tmp_path, *unsharded_language())


def die_while_saving(folder):
    """Rank 1 is killed, by itself, when it is about to put its half of the second checkpoint in place."""
    parallel_state.initialize_model_parallel(2)
    training.save_checkpoint(folder, "latest", {"step": torch.tensor(1)})
    if dist.get_rank() == 1:
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    training.save_checkpoint(folder, "latest", {"step": torch.tensor(2)})


@pytest.mark.long
def test_a_rank_that_is_killed_while_saving_leaves_the_last_checkpoint(tmp_path):
    with pytest.raises(AssertionError, match="SIGKILL"):
        launch(die_while_saving, 2, tmp_path)
    for rank in (0, 1):
        with parallel.as_rank(2, rank, 2):
            training.load_checkpoint(tmp_path, model=(state := {}))
        assert state == {"step": 1}


def resume_over_context_ranks(folder):
    config = training.neuronx_distributed_config(context_parallel_size=2, optimizer_config=ZERO)
    weight = nn.Parameter(torch.ones(4))
    first, resumed = (
        training.initialize_parallel_optimizer(config, torch.optim.SGD, [weight], lr=1, momentum=0.9)
        for _ in range(2)
    )
    weight.grad = torch.arange(4.0)
    first.step()
    training.save_checkpoint(folder, "one", optimizer=first)
    training.load_checkpoint(folder, optimizer=resumed)
    training.load_checkpoint(folder, optimizer=(plain := {}))
    assert_close(
        [resumed.state_dict()["base_state"], plain["base_state"]], [first.state_dict()["base_state"]] * 2
    )
    return plain["slice"]


@pytest.mark.long
def test_each_context_rank_saves_and_resumes_its_own_slice(tmp_path):
    assert launch(resume_over_context_ranks, 2, tmp_path) == [[0, 2], [1, 2]]
