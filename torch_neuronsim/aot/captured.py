"""A traced model as plain data: its graph, and what the graph takes and gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch

from . import archive, listing, ranges
from .structure import Structure, unflatten


class Spec(NamedTuple):
    """A tensor that the graph takes. Along `dynamic` axes, `shape` is only an example."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    dynamic: tuple[int, ...] = ()
    # The other names of a tied weight.
    aliases: tuple[str, ...] = ()

    def shape_with(self, sizes: Iterator[Any]) -> tuple[Any, ...]:
        return tuple(next(sizes) if axis in self.dynamic else n for axis, n in enumerate(self.shape))

    def find(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        return next((tensors[name] for name in (self.name, *self.aliases) if name in tensors), None)


@dataclass(frozen=True, eq=False, repr=False)
class Captured:
    """The graph takes the weights, the state and the inputs, in that order, and writes the state in place."""

    graph: list[Any]
    weights: tuple[Spec, ...]
    state: tuple[Spec, ...]
    inputs: tuple[Spec, ...]
    # The values of the weights that no state dict holds, such as buffers that are not persistent.
    constants: dict[str, torch.Tensor]
    # The positions of the inputs that the graph writes to.
    written_inputs: tuple[int, ...]
    # A dict from the name of each argument that was given to its tensors.
    arguments: Structure
    outputs: Structure
    conditions: tuple[sympy.Basic, ...]

    def __repr__(self) -> str:
        shapes = ", ".join(f"{spec.name}: {list(spec.shape)}" for spec in self.inputs)
        return f"Captured({shapes}; {len(self.graph)} nodes)"

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        return unflatten(self.outputs, outputs)

    def dynamic_sizes(self, shapes: Sequence[Sequence[int]] | None = None) -> tuple[int, ...]:
        """The size of each dynamic axis, in the given shapes of the inputs or in the example's."""
        pairs = zip(self.inputs, shapes or [spec.shape for spec in self.inputs], strict=True)
        return tuple(shape[axis] for spec, shape in pairs for axis in spec.dynamic)

    def mismatch(self, shapes: Sequence[Sequence[int]]) -> str | None:
        """Why the graph does not serve inputs of these shapes, if it does not."""
        if len(shapes) != len(self.inputs):
            return f"The model was traced with {len(self.inputs)} input tensors, and got {len(shapes)}."
        for spec, shape in zip(self.inputs, shapes, strict=True):
            fixed = ["*" if axis in spec.dynamic else n for axis, n in enumerate(spec.shape)]
            if len(shape) != len(fixed) or any(a not in ("*", b) for a, b in zip(fixed, shape, strict=True)):
                traced = ", ".join(map(str, fixed))
                return (
                    f"Input {spec.name!r} has shape {list(shape)}, and the model was traced for [{traced}]."
                )
        unmet = ranges.first_unmet(self.conditions, self.dynamic_sizes(shapes))
        if unmet is None:
            return None
        names = (sympy.Symbol(f"{spec.name}.shape[{axis}]") for spec in self.inputs for axis in spec.dynamic)
        needed = unmet.xreplace(ranges.bound(names))
        return f"The inputs have shapes {list(map(list, shapes))}, and the trace holds only where {needed}."

    def weights_from(self, checkpoint: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Copies of the weights, in the traced dtypes. One error lists all that are missing or misshapen."""
        found, faults = {}, []
        for spec in self.weights:
            given = spec.find(checkpoint)
            if given is None:
                faults += [] if spec.name in self.constants else [f"{spec.name} is missing"]
            elif not isinstance(given, torch.Tensor) or given.is_meta:
                faults.append(f"{spec.name} has no values")
            elif given.shape != spec.shape:
                faults.append(f"{spec.name} has shape {list(given.shape)}, not {list(spec.shape)}")
            else:
                found[spec] = given.detach()
        if faults:
            raise ValueError("The weights do not match the traced model:\n  " + "\n  ".join(faults))
        return {s.name: torch.empty(s.shape, dtype=s.dtype, device="cpu").copy_(x) for s, x in found.items()}

    def to_bytes(self) -> bytes:
        return archive.pack("graph", vars(self) | {"conditions": list(map(ranges.encode, self.conditions))})

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The graph") -> Captured:
        with archive.unpacked(data, "graph", name) as fields:
            for group in ("weights", "state", "inputs"):
                fields[group] = tuple(map(_spec, fields[group]))
            captured = cls(**fields | {"conditions": tuple(map(ranges.decode, fields["conditions"]))})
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
            captured.unflatten(graph.output_node().args[0])  # type: ignore[arg-type]
            return captured


def _spec(fields: Any) -> Spec:
    match fields:
        case [str(), tuple(shape), torch.dtype(), tuple(dynamic), tuple(aliases)] if (
            all(type(size) is int and size >= 0 for size in shape)
            and set(dynamic) <= set(range(len(shape)))
            and all(isinstance(name, str) for name in aliases)
        ):
            return Spec(*fields)
    raise ValueError(f"{fields!r} does not describe a tensor")
