"""What a traced graph expects of each tensor, and the check of a checkpoint against that."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

Tensors: TypeAlias = dict[str, torch.Tensor]
# One for each rank.
Checkpoints: TypeAlias = Sequence[Mapping[str, torch.Tensor]]


class Spec(NamedTuple):
    """A tensor that the graph takes. Along `dynamic` axes, `shape` is only an example."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    dynamic: tuple[int, ...] = ()
    # The other names of a tied weight.
    aliases: tuple[str, ...] = ()

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def shape_with(self, sizes: Iterator[Any]) -> tuple[Any, ...]:
        return tuple(next(sizes) if axis in self.dynamic else n for axis, n in enumerate(self.shape))

    def find(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        return next((tensors[name] for name in (self.name, *self.aliases) if name in tensors), None)

    def admits(self, shape: Sequence[int]) -> bool:
        sizes = enumerate(zip(self.shape, shape, strict=False))
        return len(shape) == len(self.shape) and all(a == b or axis in self.dynamic for axis, (a, b) in sizes)

    def pattern(self) -> str:
        """Such as `[2, *, 64]`."""
        return f"[{', '.join('*' if axis in self.dynamic else str(n) for axis, n in enumerate(self.shape))}]"

    def fault(self, tensors: Mapping[str, torch.Tensor]) -> str | None:
        if (given := self.find(tensors)) is None:
            return f"{self.name} is missing"
        if not has_values(given):
            return f"{self.name} has no values"
        if given.shape != self.shape:
            return f"{self.name} has shape {list(given.shape)}, not {self.pattern()}"
        return None

    @classmethod
    def decode(cls, fields: Any) -> Spec:
        match fields:
            case [str(), tuple(shape), torch.dtype(), tuple(dynamic), tuple(aliases)] if (
                all(type(size) is int and size >= 0 for size in shape)
                and set(dynamic) <= set(range(len(shape)))
                and all(isinstance(name, str) for name in aliases)
            ):
                return cls(*fields)
        raise ValueError(f"{fields!r} does not describe a tensor")


def check_checkpoints(
    ranks: Checkpoints,
    specs: Collection[Spec],
    optional: Collection[str],
    subject: str = "The weights do not match the traced model",
) -> None:
    """One error lists every fault, with the ranks that have it unless all do."""
    faults: dict[str, list[int]] = {}
    for rank, tensors in enumerate(ranks):
        for spec in specs:
            is_left_out = spec.name in optional and spec.find(tensors) is None
            if not is_left_out and (fault := spec.fault(tensors)):
                faults.setdefault(fault, []).append(rank)
    if faults:
        lines = (text if len(at) == len(ranks) else f"{text} (ranks {at})" for text, at in faults.items())
        raise ValueError("\n  ".join([f"{subject}:", *lines]))


def states_in(ranks: Checkpoints, specs: Collection[Spec]) -> list[Tensors]:
    """Copies of the state that each checkpoint has. Zeros of any shape pass, as an unsharded cache's would."""

    def given(spec: Spec, tensors: Mapping[str, torch.Tensor]) -> Tensors:
        x = spec.find(tensors)
        if x is None or not has_values(x):
            return {}
        return {spec.name: x if x.shape == spec.shape or x.any() else torch.zeros(spec.shape)}

    found = [{name: x for spec in specs for name, x in given(spec, tensors).items()} for tensors in ranks]
    check_checkpoints(found, specs, optional={spec.name for spec in specs})
    return [{s.name: copy_as(own[s.name], s.dtype) for s in specs if s.name in own} for own in found]


def has_values(item: object) -> bool:
    return isinstance(item, torch.Tensor) and not item.is_meta


def copy_as(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A dense copy, which may be written to outside inference mode."""
    with torch.inference_mode(False):
        return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor.detach())
