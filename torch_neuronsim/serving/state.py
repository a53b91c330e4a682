"""The first values of an `NxDModel`'s state."""

from collections.abc import Mapping, Sequence

import torch

from ..aot.specs import Checkpoints, Tensors


class StateInitializer(torch.nn.Module):
    """Calling it gives a dict of zero tensors for each rank."""

    def __init__(
        self, shapes: Mapping[str, Sequence[int]], dtypes: Mapping[str, torch.dtype], local_ranks_size: int
    ) -> None:
        super().__init__()
        self.shapes, self.dtypes, self.local_ranks_size = shapes, dtypes, local_ranks_size

    def forward(self) -> list[Tensors]:
        return [
            {name: torch.zeros(tuple(shape), dtype=self.dtypes[name]) for name, shape in self.shapes.items()}
            for _ in range(self.local_ranks_size)
        ]


class FixedState(StateInitializer):
    """Gives the same values each time."""

    def __init__(self, values: Checkpoints) -> None:
        shapes = {name: x.shape for name, x in values[0].items()}
        super().__init__(shapes, {name: x.dtype for name, x in values[0].items()}, len(values))
        self._values = values

    def forward(self) -> list[Tensors]:
        return list(map(dict, self._values))
