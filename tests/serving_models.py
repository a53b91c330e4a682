"""Small models for the tests of ModelBuilder and NxDModel, and the two ways to build one."""

import torch
from torch import nn

from torch_neuronsim import serving
from torch_neuronsim.parallel import ColumnParallelLinear, RowParallelLinear


class Mlp(nn.Module):
    def __init__(self, width=16, parallel=False):
        super().__init__()
        if parallel:
            self.up = ColumnParallelLinear(width, width, gather_output=False)
            self.down = RowParallelLinear(width, width, input_is_parallel=True)
        else:
            self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Accumulator(nn.Module):
    """Adds to its total when it is given a step, and otherwise only reads it."""

    def __init__(self, in_place=False, persistent=True):
        super().__init__()
        self.in_place = in_place
        self.gain = nn.Parameter(torch.randn(4))
        self.register_buffer("total", torch.zeros(4), persistent=persistent)

    def forward(self, x, step=None):
        if step is not None and self.in_place:
            self.total.add_(step)
        elif step is not None:
            self.total = self.total + step
        return x * self.gain + self.total * 2


def through_builder(model, buckets, folder, world_size=1, priority=None):
    builder = serving.ModelBuilder(model)
    for tag, (args, kwargs) in buckets.items():
        builder.trace(args, kwargs, tag)
    assert builder.world_size == world_size
    return builder.compile(priority, folder)


def through_units(model, buckets, folder, world_size=1, priority=None, **options):
    traces = {key: serving.trace(model, args, kwargs) for key, (args, kwargs) in buckets.items()}
    compiled = {
        key: (serving.compile_wlo if key == priority else serving.compile)(t.hlo, t.metaneff, folder, key=key)
        for key, t in traces.items()
    }
    if priority:
        weights = traces[priority].weight_name_to_idx
        options["layout_transformer"] = serving.compile_layout_transformer(
            compiled[priority], weights, folder
        )
    built = serving.NxDModel(world_size, **options)
    for key, traced in traces.items():
        assert built.add(key, traced, compiled[key]) is built
    return built


def loaded(built, *checkpoints):
    if checkpoints:
        built.set_weights(list(checkpoints))
    built.to_neuron()
    return built
