"""A traced model as plain data: its graph, and what the graph takes and gives."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from ..compiler import collectives
from ..machine import fabric
from . import archive, listing, ranges
from .specs import Spec, Tensors, check_checkpoints, copy_as
from .structure import Structure, unflatten
from .value_reads import ValueRead


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Captured:
    """A traced model. Its graph takes the weights, the state and the inputs, in that order, and updates the state."""

    graph: list[Any]
    weights: tuple[Spec, ...]
    state: tuple[Spec, ...]
    inputs: tuple[Spec, ...]
    # The values of the weights that no state dict holds, such as buffers that are not persistent.
    constants: Tensors
    # The positions of the inputs that the graph writes to.
    written_inputs: tuple[int, ...]
    # A dict from the name of each argument that was given to its tensors.
    arguments: Structure
    outputs: Structure
    conditions: tuple[sympy.Basic, ...]
    # The graph returns these after the model's outputs.
    reads: tuple[ValueRead, ...] = ()
    # The model traced again, where its Python treats a size of 1 in its own way.
    other_paths: tuple[Captured, ...] = ()
    # The model traced for other sizes, to tell whether padding and splitting change its results.
    resized: Captured | None = None
    # Attributes that the model sets and does not read. The graph does not keep them.
    dropped: tuple[str, ...] = ()

    def __repr__(self) -> str:
        shapes = ", ".join(f"{spec.name}: {list(spec.shape)}" for spec in self.inputs)
        return f"Captured({shapes}; {len(self.graph)} nodes)"

    @property
    def output_count(self) -> int:
        return len(listing.results(self.graph)) - len(self.reads)

    @functools.cached_property
    def groups(self) -> set[tuple[int, ...]]:
        """The groups of ranks that meet at its collectives."""
        calls = listing.calls(self.graph).values()
        rank_lists = (call.args[-2:] for call in calls if call.target in collectives.EXCHANGES)
        return {group for ranks, size in rank_lists for group in fabric.groups_of(ranks, size)}

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        return unflatten(self.outputs, outputs)

    def dynamic_sizes(self, shapes: Sequence[Sequence[int]] | None = None) -> tuple[int, ...]:
        """The size of each dynamic axis, in the given shapes of the inputs or in the example's."""
        pairs = zip(self.inputs, shapes or [spec.shape for spec in self.inputs], strict=True)
        return tuple(shape[axis] for spec, shape in pairs for axis in spec.dynamic)

    def path_for(self, sizes: Sequence[int]) -> Captured:
        """The trace whose conditions these dynamic sizes meet, or else this one."""
        paths = (each for each in self.other_paths if ranges.first_unmet(each.conditions, sizes) is None)
        return next(paths, self)

    def mismatch(self, shapes: Sequence[Sequence[int]]) -> str | None:
        """Why the graph does not serve inputs of these shapes, if it does not."""
        if len(shapes) != len(self.inputs):
            return f"The model was traced with {len(self.inputs)} input tensors, and got {len(shapes)}."
        for spec, shape in zip(self.inputs, shapes, strict=True):
            if not spec.admits(shape):
                return f"Input {spec.name!r} has shape {list(shape)}, and was traced for {spec.pattern()}."
        sizes = self.dynamic_sizes(shapes)
        unmet = ranges.first_unmet(self.path_for(sizes).conditions, sizes)
        if unmet is None:
            return None
        names = (sympy.Symbol(f"{spec.name}.shape[{axis}]") for spec in self.inputs for axis in spec.dynamic)
        needed = unmet.xreplace(ranges.bound(names))
        return f"The inputs have shapes {list(map(list, shapes))}, and the trace holds only where {needed}."

    def weights_from(self, checkpoint: Mapping[str, torch.Tensor]) -> Tensors:
        """Copies of the weights, in the traced dtypes. One error lists all that are missing or misshapen."""
        check_checkpoints([checkpoint], self.weights, optional=self.constants)
        return {s.name: copy_as(x, s.dtype) for s in self.weights if (x := s.find(checkpoint)) is not None}

    def to_bytes(self) -> bytes:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["conditions"] = list(map(ranges.encode, self.conditions))
        fields["other_paths"] = [each.to_bytes() for each in self.other_paths]
        fields["resized"] = self.resized and self.resized.to_bytes()
        return archive.pack("graph", fields)

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The graph") -> Captured:
        with archive.unpacked(data, "graph", name) as fields:
            for group in ("weights", "state", "inputs"):
                fields[group] = tuple(map(Spec.decode, fields[group]))
            decoders: dict[str, Any] = {
                "conditions": ranges.decode,
                "reads": ValueRead.decode,
                "other_paths": cls.from_bytes,
            }
            fields |= {key: tuple(map(decode, fields.get(key, ()))) for key, decode in decoders.items()}
            resized = fields.pop("resized", None)
            captured = cls(**fields, resized=None if resized is None else cls.from_bytes(resized))
            graph = listing.decode(captured.graph).graph
            taken = len(captured.weights + captured.state + captured.inputs)
            if len(graph.find_nodes(op="placeholder")) != taken:
                raise ValueError("its graph takes other tensors than it lists")
            if not all(isinstance(x, torch.Tensor) for x in captured.constants.values()):
                raise ValueError("one of its constants is no tensor")
            written = captured.written_inputs
            if not isinstance(written, tuple) or not set(written) <= set(range(len(captured.inputs))):
                raise ValueError("it writes to an input that it does not have")
            captured.mismatch([spec.shape for spec in captured.inputs])
            captured.unflatten(listing.results(captured.graph)[: captured.output_count])
            return captured


def check_dropped(buckets: Sequence[Captured]) -> None:
    """A bucket's graph keeps only the attributes that it reads, so it cannot hand others to the next bucket."""
    read = {
        name for each in buckets for spec in each.weights + each.state for name in (spec.name, *spec.aliases)
    }
    if lost := [name for each in buckets for name in each.dropped if name in read]:
        raise ValueError(
            f"One bucket sets the attribute {lost[0]}, and another reads it. Register it as a buffer."
        )
