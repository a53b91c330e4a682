"""Compiles, compile time and predicted time of a Column then Row layer pair, against the number of ranks."""

import os
import tempfile
import time

import torch
from torch import nn

import torch_neuronsim
from torch_neuronsim.parallel import (
    ColumnParallelLinear,
    NxDParallelState,
    RowParallelLinear,
    init_on_device,
    shard_checkpoint,
)
from torch_neuronsim.serving import ModelBuilder

TOKENS, WIDTH, HIDDEN = 32, 2048, 16384
RANKS = (1, 2, 4, 8, 16, 32)


def measure(ranks, reference, x, folder):
    compiled_before, start = torch_neuronsim.stats()["graphs_compiled"], time.process_time()
    with NxDParallelState(world_size=ranks, tensor_model_parallel_size=ranks):
        with init_on_device(torch.device("meta")):
            up = ColumnParallelLinear(WIDTH, HIDDEN, gather_output=False)
            sharded = nn.Sequential(up, nn.ReLU(), RowParallelLinear(HIDDEN, WIDTH, input_is_parallel=True))
        model = ModelBuilder(sharded).trace(x).compile(compiler_workdir=folder, compiler_args="--target trn1")
        compile_s = time.process_time() - start
        model.set_weights(shard_checkpoint(reference.state_dict(), sharded))
    model.to_neuron()
    with torch_neuronsim.profile() as profile:
        torch.testing.assert_close(model(x), reference(x))
    return torch_neuronsim.stats()["graphs_compiled"] - compiled_before, compile_s, profile.summary()


def main():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, WIDTH))
    x = torch.randn(TOKENS, WIDTH)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["NEURONSIM_CACHE_DIR"] = folder
        # The first compile of a process also pays for imports.
        ModelBuilder(nn.Linear(8, 8)).trace(torch.ones(2, 8)).compile(compiler_workdir=folder)
        rows = {ranks: measure(ranks, reference, x, folder) for ranks in RANKS}
    _, one_compile_s, one = rows[1]
    print(
        "| Ranks | Compiles | Compile time / one rank's | Predicted device time | Speed-up | Weights a core |"
    )
    print("|---|---|---|---|---|---|")
    for ranks, (compiles, compile_s, summary) in rows.items():
        device_s = summary["device_time_s"]
        print(
            f"| {ranks} | {compiles} | {compile_s / one_compile_s:.2f} | {device_s * 1e6:.0f} µs | "
            f"{one['device_time_s'] / device_s:.1f} | {summary['hbm_bytes']['weights'] / 2**20:.0f} MiB |"
        )


if __name__ == "__main__":
    main()
