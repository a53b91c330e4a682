"""The compiled graphs of a model, and the choice of one for a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from .captured import Captured
from .executable import Executable
from .specs import Tensors


@dataclass(eq=False)
class Bucket:
    """A model compiled for one set of input shapes."""

    executable: Executable
    # Weights whose layout must stay, and state that is a parameter and so starts from the checkpoint.
    skipped_weights: tuple[str, ...] = ()
    written_parameters: tuple[str, ...] = ()
    # What the module's other state held when it was traced, unless that was zeros.
    traced_state: Tensors = field(default_factory=dict)

    @property
    def graph(self) -> Captured:
        return self.executable.captured

    def serves(self, inputs: Mapping[str, torch.Tensor]) -> bool:
        has_names = list(inputs) == [spec.name for spec in self.graph.inputs]
        return has_names and self.graph.mismatch([x.shape for x in inputs.values()]) is None

    def converted(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs in the traced dtypes, where that changes no value. Routing does not look at dtypes."""
        pairs = enumerate(zip(inputs, self.graph.inputs, strict=True))
        return [x if n in self.graph.written_inputs else _exactly_as(x, spec.dtype) for n, (x, spec) in pairs]

    def remote_ranks(self, local: range, world_size: int) -> list[int]:
        """The ranks of other processes that a local one meets at a collective."""
        traced = {rank for group in self.graph.groups for rank in group}
        if traced and traced != set(range(world_size)):
            raise RuntimeError(
                f"The model was traced for {len(traced)} ranks, and has a world_size of {world_size}. "
                "Make the ModelBuilder inside NxDParallelState, or give NxDModel that world size."
            )
        needed = {rank for group in self.graph.groups if not set(group).isdisjoint(local) for rank in group}
        return sorted(needed.difference(local))

    def __str__(self) -> str:
        shapes = ", ".join(f"{spec.name}: {spec.pattern()}" for spec in self.graph.inputs)
        return shapes + (" for sizes in the traced range" if self.graph.conditions else "")


def route(buckets: Mapping[str, Bucket], inputs: Mapping[str, torch.Tensor], name: str | None) -> str:
    """The key of the bucket that has these inputs' names and shapes."""
    keys = [key for key, bucket in buckets.items() if bucket.serves(inputs)]
    if name in keys or (name is None and len(keys) == 1):
        return keys[0] if name is None else name
    given = ", ".join(f"{each}: {list(x.shape)}" for each, x in inputs.items())
    if not keys:
        known = "; ".join(f"{key!r} takes {bucket}" for key, bucket in buckets.items())
        raise KeyError(f"No bucket takes ({given}). Pad the inputs, or trace these shapes too. {known}.")
    if name is None:
        raise AssertionError(f"The buckets {keys} all take ({given}). Choose one with model_name=.")
    raise AssertionError(f"model_name is {name!r}, and the inputs ({given}) are those of {keys}.")


def _exactly_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == dtype:
        return tensor
    converted = tensor.to(dtype)
    is_same = torch.equal(converted.to(tensor.dtype), tensor)
    return converted if is_same else tensor
