"""The CPU time of an estimate of one training step, against the number of ranks."""

import time

import torch
from torch import nn

from torch_neuronsim.pipeline import estimate_step

# One rank alone has no reduction of gradients to compile.
RANKS = (2, 32, 1024)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)))

    def forward(self, x):
        return self.layers(x).square().mean()


def seconds(ranks):
    torch.compiler.reset()
    start = time.process_time()
    batch, options = {"x": torch.empty(256, 1024)}, {"cache": False}
    estimate_step(
        Model, batch, data_parallel_size=ranks, transformer_layer_cls=nn.Linear, options=options
    ).summary()
    return time.process_time() - start


seconds(RANKS[0])  # Imports, and binds the kernels that all sizes share.
fewest = seconds(RANKS[0])
for ranks in RANKS[1:]:
    print(f"{ranks:5,} ranks: {seconds(ranks) / fewest:.2f} times the CPU time of {RANKS[0]}")
