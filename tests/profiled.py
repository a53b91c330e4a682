"""A profile with one of everything: two cores, repeats, a host op, a recompile, awkward names and a note."""

import functools

import torch
from torch import nn

import torch_neuronsim
from torch_neuronsim.runtime import events

NAMES = ["</script><img src=x onerror=alert(1)>", "=1+1"]


def meta(*shape):
    return torch.empty(shape, device="meta")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(128), nn.Linear(128, 512), nn.Linear(512, 128)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])
        for name in NAMES:
            self.add_module(name, nn.Linear(128, 128))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        for name in NAMES:
            x = getattr(self, name)(x).relu()
        return torch.linalg.eigvalsh(x[:8, :8]).exp()


@functools.cache
def busy_profile():
    options = {"fallback": "allow", "logical_nc_config": 2}
    compiled = torch.compile(Model(), backend="neuronsim", dynamic=False, options=options)
    figures = {"step_time_s": 0.25, "bubble_fraction": 0.125, "rank_peak_hbm_bytes": [2**30, 2**31]}
    spans = [
        events.Span(f"rank {r}", f"forward {m}", (r + m) / 20, (r + m + 1) / 20)
        for r in (0, 1)
        for m in range(4)
    ]
    with torch_neuronsim.profile() as profile, torch.no_grad():
        for rows in (64, 64, 96):
            compiled(torch.randn(rows, 128))
        for _ in range(2):
            events.announce(lambda: events.Note(figures, spans))
    return profile
