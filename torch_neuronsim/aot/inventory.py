"""Which weights and state the buckets of one module share, and how each rank gets its copies."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from .buckets import Bucket
from .captured import check_dropped
from .specs import Checkpoints, Spec, Tensors, check_checkpoints, copy_as, has_values, states_in


@dataclass
class Inventory:
    """The tensors that a model's buckets take between them. What any bucket writes is state for all."""

    weights: dict[str, Spec] = field(default_factory=dict)
    state: dict[str, Spec] = field(default_factory=dict)
    # Values from the trace, for weights that no state dict holds.
    constants: Tensors = field(default_factory=dict)
    written_parameters: set[str] = field(default_factory=set)
    traced_state: Tensors = field(default_factory=dict)

    @classmethod
    def of(cls, buckets: Mapping[str, Bucket]) -> "Inventory":
        found, first = cls(), dict[str, tuple[str, Spec]]()
        check_dropped([bucket.graph for bucket in buckets.values()])
        for key, bucket in buckets.items():
            graph = bucket.graph
            for spec in graph.weights + graph.state:
                other, known = first.setdefault(spec.name, (key, spec))
                is_own_constant = spec.name in graph.constants and spec.name in found.constants
                if (known.shape, known.dtype) != (spec.shape, spec.dtype) and not is_own_constant:
                    raise ValueError(
                        f"{spec.name} is {_described(known)} in bucket {other!r} and {_described(spec)} in "
                        f"{key!r}. Buckets share their weights and state, so trace them from one model."
                    )
            found.weights |= {spec.name: spec for spec in graph.weights}
            found.state |= {spec.name: spec for spec in graph.state}
            found.constants |= graph.constants
            found.written_parameters.update(bucket.written_parameters)
            found.traced_state |= bucket.traced_state
        found.weights = {name: spec for name, spec in found.weights.items() if name not in found.state}
        return found

    def canonical_name(self, name: str) -> str:
        """The one name under which a tied tensor is kept."""
        specs = (*self.weights.values(), *self.state.values())
        return next((spec.name for spec in specs if name in spec.aliases), name)

    def from_checkpoints(self) -> list[Spec]:
        return [*self.weights.values(), *(self.state[name] for name in sorted(self.written_parameters))]

    def copy_weights(self, checkpoints: Checkpoints, also_state: Collection[str] = ()) -> list[Tensors]:
        """Ranks that are given one tensor share its copy, so a weight is replaced and never written to."""
        specs = self.from_checkpoints()
        check_checkpoints(checkpoints, specs, optional={*self.constants, *also_state})
        known = {name for spec in specs for name in (spec.name, *spec.aliases)}
        for given in (each for each in checkpoints if known.isdisjoint(each)):
            # A function's weights are all optional, so a wrong prefix would leave them as they were traced.
            for key, name in itertools.product(given, sorted(known)):
                if name.endswith(f".{key}") or key.endswith(f".{name}"):
                    raise ValueError(
                        f"The weights have {key}, which the traced model calls {name}. Rename them."
                    )
        copies: dict[tuple[int, torch.dtype], tuple[torch.Tensor, torch.Tensor]] = {}

        def copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
            if (key := (id(tensor), dtype)) not in copies:
                copies[key] = tensor, copy_as(tensor, dtype)
            return copies[key][1]

        def weights_of(given: Mapping[str, torch.Tensor]) -> Tensors:
            used = {s.name: copy(x, s.dtype) for s in specs if (x := s.find(given)) is not None}
            # A bucket that is added later may need these.
            others = {name: x for name, x in given.items() if name not in known and has_values(x)}
            return used | {name: copy(x, x.dtype) for name, x in others.items()}

        return list(map(weights_of, checkpoints))

    def new_state(self, initial: Checkpoints, weights: Sequence[Tensors]) -> list[Tensors]:
        """From the initializer, or else the checkpoint, or else the trace. A parameter's is the checkpoint's."""
        if len(initial) != len(weights):
            raise ValueError(
                f"The state initializer gives {len(initial)} dicts for {len(weights)} local ranks."
            )
        specs = self.weights | self.state
        check_checkpoints(initial, specs.values(), specs, "The state initializer does not match the model")
        states = []
        initialized = {self.canonical_name(name) for given in initial for name in given}
        stored = states_in(weights, [spec for name, spec in self.state.items() if name not in initialized])
        for given, own, own_stored in zip(initial, weights, stored, strict=True):
            values = (
                self.traced_state | own_stored | {self.canonical_name(name): x for name, x in given.items()}
            )
            values |= {name: own[name] for name in self.written_parameters}
            state = {
                name: copy_as(x, specs[name].dtype if name in specs else x.dtype)
                for name, x in values.items()
            }
            absent = (spec for name, spec in self.state.items() if name not in state)
            states.append(state | {spec.name: torch.zeros(spec.shape, dtype=spec.dtype) for spec in absent})
        return states


def _described(spec: Spec) -> str:
    return f"{spec.dtype}{list(spec.shape)}"
