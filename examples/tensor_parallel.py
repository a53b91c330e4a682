"""Shards two layers over eight simulated cores, with a bucket for each of two batch sizes."""

import torch
from torch import nn

import torch_neuronsim
from torch_neuronsim.parallel import (
    ColumnParallelLinear,
    NxDParallelState,
    RowParallelLinear,
    shard_checkpoint,
)
from torch_neuronsim.serving import ModelBuilder

reference = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))

with NxDParallelState(world_size=8, tensor_model_parallel_size=8):
    sharded = nn.Sequential(
        ColumnParallelLinear(1024, 4096, gather_output=False),
        nn.GELU(),
        RowParallelLinear(4096, 1024, input_is_parallel=True),
    )
    builder = (
        ModelBuilder(sharded).trace(torch.empty(1, 1024), tag="one").trace(torch.empty(64, 1024), tag="many")
    )
    model = builder.compile(priority_model_key="many")
    model.set_weights(shard_checkpoint(reference.state_dict(), sharded))
model.to_neuron()

for x in (torch.randn(1, 1024), torch.randn(64, 1024)):
    with torch_neuronsim.profile() as profile:
        torch.testing.assert_close(model(x), reference(x))
    print(f"batch of {len(x)}\n{profile}\n")
