"""Users' own kernels, which come with their instructions."""

from torch_neuronsim.frontend.kernels.graph_op import kernel, replay

from .registry import routine

routine(replay, kernel, in_place=True)
