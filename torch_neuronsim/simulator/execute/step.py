"""Steps, which the executor runs: an instruction's meaning, on views that may differ from the instruction's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...machine import patterns
from ...machine.instruction import Instruction
from ...machine.memory import Tile, View


@dataclass(slots=True)
class Step:
    """With no instruction, a copy of bits. The partition axis of a view may be anywhere, or be none of its axes."""

    instruction: Instruction | None
    views: list[View]
    writes: Sequence[bool]

    @classmethod
    def of(cls, instruction: Instruction) -> Step:
        operands = instruction.operands()
        return cls(instruction, [view for _, view in operands], [role.writes for role, _ in operands])

    def on(self, views: list[View]) -> Step:
        return Step(self.instruction, views, self.writes)


def bounds(view: View) -> tuple[int, int]:
    """The bytes that a view of a tile touches within a partition."""
    pitch = view.pitch
    start = view.offset % pitch
    length = patterns.span(view.shape, [stride % pitch for stride in view.strides])
    return start * view.dtype.itemsize, (start + length) * view.dtype.itemsize


def is_addressable(view: View) -> bool:
    """A tile's partitions only seem to lie end to end, so no axis may run on from one into the next."""
    return not isinstance(view.storage, Tile) or bounds(view)[1] <= view.storage.partition_bytes
