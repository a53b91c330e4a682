"""One NxDModel whose ranks lie in several processes."""

import os

import pytest
import torch
from torch.testing import assert_close

from launch import launch
from serving_models import Mlp, loaded, through_builder
from torch_neuronsim import ProgramError
from torch_neuronsim.parallel import NxDParallelState, shard_checkpoint
from torch_neuronsim.serving import NxDModel


def serve(path, x):
    process, outputs = int(os.environ["RANK"]), []
    for shares in ([(0, 2), (2, 2)], [(1, 3), (0, 1)]):
        model = NxDModel.load(path, *shares[process])
        queued = model([x] * model.local_ranks_size, forward_mode="async")
        outputs += [model(x), *(each.cpu() for each in queued[0])]
    with pytest.raises(ProgramError, match="do not make up a world of 4"):
        NxDModel.load(path, process, 2)(x)
    return outputs


@pytest.mark.long
def test_processes_share_the_ranks_of_a_model_evenly_or_not(tmp_path):
    whole, x = Mlp(), torch.randn(2, 16)
    with NxDParallelState(world_size=4, tensor_model_parallel_size=4):
        sharded = Mlp(parallel=True)
        shards = shard_checkpoint(whole.state_dict(), sharded)
        built = through_builder(sharded, {"only": (x, None)}, tmp_path, 4)
    loaded(built, *shards).save(tmp_path / "model.pt", save_weights=True)
    first, second = launch(serve, 2, tmp_path / "model.pt", x, backend=None)
    assert_close(built(x), whole(x))
    assert_close(first + second, [built(x)] * 12, rtol=0, atol=0)
