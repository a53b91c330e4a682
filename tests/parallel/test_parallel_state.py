"""The grid of ranks, one process posing as a rank, and the small utilities."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support import assert_same
from torch_neuronsim import parallel
from torch_neuronsim.parallel import ColumnParallelLinear, NxDParallelState, init_on_device, utils
from torch_neuronsim.parallel import parallel_state as state

AXES = ["tensor_model", "pipeline_model", "data", "context_model", "expert_model"]


def ask(axis, what, **kwargs):
    return getattr(state, f"get_{axis}_parallel_{what}")(**kwargs)


@pytest.fixture(autouse=True)
def no_state():
    state.destroy_model_parallel()
    yield
    state.destroy_model_parallel()


def test_ranks_form_a_row_major_grid():
    grid = torch.arange(48).view(3, 4, 2, 2)
    with NxDParallelState(48, 29, 2, 3, 2, 4):
        for axis, dim in {"pipeline_model": 0, "data": 1, "context_model": 2, "tensor_model": 3}.items():
            groups = grid.movedim(dim, -1).flatten(0, 2).tolist()
            [own] = [group for group in groups if 29 in group]
            assert ask(axis, "replica_groups") == ask(axis, "group", as_list=True) == groups
            assert (ask(axis, "size"), ask(axis, "rank")) == (len(own), own.index(29))
            assert dist.get_process_group_ranks(ask(axis, "group")) == own
        assert dist.get_process_group_ranks(ask("expert_model", "group")) == [25, 27, 29, 31]
        assert state.get_tensor_model_parallel_src_rank() == 28
        assert state.get_pipeline_model_parallel_next_rank() == 45
        assert state.get_pipeline_model_parallel_prev_rank() == 13
        assert state.rmsg("hello") == "[rank_29_pp1_tp1_dp3] hello"


def test_the_state_nests_is_entered_again_and_is_undone_by_an_exception():
    block, hook = NxDParallelState(world_size=32, rank=5, tensor_model_parallel_size=64), sys.excepthook
    for _ in range(2):
        with pytest.raises(KeyError), block:
            with NxDParallelState(2, 1):
                assert (dist.get_world_size(), ask("data", "rank")) == (2, 1)
            assert (dist.get_world_size(), dist.get_rank(), ask("tensor_model", "size")) == (32, 5, 32)
            state.initialize_model_parallel(tensor_model_parallel_size=4)
            assert (ask("tensor_model", "rank"), ask("data", "size")) == (1, 8)
            raise KeyError
        assert not dist.is_initialized() and not state.model_parallel_is_initialized()
    assert sys.excepthook is hook


def test_misuse_is_refused_and_leaves_nothing_behind():
    with pytest.raises(RuntimeError, match="not divisible"), NxDParallelState(6, 0, 4):
        pass
    with pytest.raises(ValueError, match="no rank 2"), NxDParallelState(2, 2):
        pass
    with pytest.raises(AssertionError, match=r"torch\.distributed"):
        state.initialize_model_parallel()
    for axis in AXES:
        for what in ("size", "rank", "group", "replica_groups"):
            with pytest.raises(AssertionError, match="not initialized"):
                ask(axis, what)


def test_a_layer_without_state_sets_up_a_world_of_one():
    with pytest.warns(UserWarning, match="one rank"):
        layer = ColumnParallelLinear(3, 4)
    assert layer(torch.ones(3)).shape == (4,)
    assert ask("tensor_model", "group").size() == 1
    with NxDParallelState(2, 0, 2):
        before = torch.get_rng_state()
        assert ColumnParallelLinear(3, 4).weight.shape == (2, 3)
        assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("include_buffers", [False, True])
def test_init_on_device_keeps_ties_and_attributes(include_buffers):
    with NxDParallelState(2, 0, 2), init_on_device(torch.device("meta"), include_buffers):
        column, tied, norm = ColumnParallelLinear(4, 8), nn.Linear(4, 4), nn.BatchNorm1d(4)
        tied.weight = column.weight
    assert tied.weight is column.weight and column.weight.is_meta and column.weight.partition_dim == 0
    assert norm.weight.is_meta and norm.running_var.is_meta == include_buffers
    assert not nn.Linear(1, 1).weight.is_meta


def test_moving_a_model_keeps_ties_and_attributes():
    with NxDParallelState(2, 0, 2):
        model = nn.Sequential(ColumnParallelLinear(4, 8), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    for device, is_meta in (("xla", False), ("meta", True)):
        parallel.move_model_to_device(model, device)
        assert model[1].weight is model[0].weight
        assert (model[0].weight.is_meta, model[0].weight.num_partitions) == (is_meta, 2)


def test_a_fork_draws_from_the_ranks_own_generator():
    def draws(seed):
        return torch.rand(4, generator=torch.Generator().manual_seed(seed))

    with NxDParallelState(4, 3, 2):
        parallel.model_parallel_xla_manual_seed(7)
    own, shared = [], []
    for _ in range(2):
        with parallel.get_xla_rng_tracker().fork():
            own.append(torch.rand(2))
        shared.append(torch.rand(2))
    assert_same((torch.cat(own), torch.cat(shared)), (draws(7 + 2718 + 1), draws(7)))


def test_splitting_is_exact():
    x = torch.arange(12).view(2, 6)
    chunks = utils.split_tensor_along_last_dim(x, 3, contiguous_split_chunks=True)
    assert_same(chunks, x.chunk(3, -1))
    assert all(chunk.is_contiguous() for chunk in chunks)
    with pytest.raises(AssertionError, match="6 is not divisible by 4"):
        utils.split_tensor_along_last_dim(x, 4)


def test_an_eager_collective_is_refused_where_the_other_ranks_do_not_exist():
    x = torch.ones(2)
    with NxDParallelState(2, 0, 2):
        dist.barrier()
        dist.all_reduce(x, group=state.get_data_parallel_group())
        for collective in (dist.all_reduce, lambda x: dist.all_gather_into_tensor(x.repeat(2), x)):
            with pytest.raises(RuntimeError, match="only poses as one of 2 ranks"):
                collective(x)
    assert x.tolist() == [1, 1]
