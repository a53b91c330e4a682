"""Turns a block into fewer, larger steps with the same result.

    load a;  transpose a[0], a[1];  copy;  load b;  matmul k=0;  matmul k=1
        ->   one matmul over both k, which reads a and b where they lie in HBM

Two rules do it. A run of like instructions whose operands advance evenly is stacked into one. And a
tile that only holds a copy of unchanging HBM is read through to its source, which makes the copy dead.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..machine import patterns
from ..machine.alias import Alias, same_shape
from ..machine.dependences import overlaps_itself
from ..machine.instruction import Instruction
from ..machine.isa.tensor import NcMatmul
from ..machine.memory import Argument, Tile, View
from ..machine.program import Block
from ..machine.targets import Target


@dataclass(slots=True)
class Step:
    """An instruction's meaning applied to views. With no instruction, a copy of bits."""

    instruction: Instruction | None
    views: list[View]
    writes: Sequence[bool]


def one_by_one(block: Block) -> list[Step]:
    return [_step(instruction) for instruction in block.instructions]


def _step(instruction: Instruction) -> Step:
    operands = instruction.operands()
    return Step(instruction, [view for _, view in operands], [role.writes for role, _ in operands])


def merged(block: Block, target: Target) -> list[Step]:
    steps = []
    for instruction in block.instructions:
        step, source = _step(instruction), instruction.moved(target)
        is_plain = not (instruction.checked and overlaps_itself(instruction))
        if source and is_plain and (pair := same_shape(step.views[0], source)):
            step = Step(None, list(pair), (True, False))
        steps.append(step)
    return _stack(_forward(_stack(steps, matmuls=False)), matmuls=True)


def redirected(steps: list[Step], aliases: Mapping[int, Alias]) -> list[Step] | None:
    """The steps with some arguments read through aliases, or None if one cannot be."""
    result = []
    for step in steps:
        views = list(step.views)
        for index, view in enumerate(views):
            if isinstance(view.buffer, Argument) and view.buffer.position in aliases:
                through = aliases[view.buffer.position].read(view, view.buffer)
                if through is None or step.writes[index]:
                    return None
                views[index] = through
        result.append(Step(step.instruction, views, step.writes))
    return result


def _stack(steps: list[Step], matmuls: bool) -> list[Step]:
    result, start = [], 0
    while start < len(steps):
        first, stop = steps[start], start + 1
        if stop < len(steps) and (first.instruction is None or matmuls):
            advance = _advance(first, steps[stop])
            while advance and stop < len(steps) and _advance(steps[stop - 1], steps[stop]) == advance:
                stop += 1
        if stop > start + 1 and advance:
            views = [
                View(v.buffer, v.dtype, (stop - start, *v.shape), (delta, *v.strides), v.offset)
                for v, delta in zip(first.views, advance, strict=True)
            ]
            # Matmuls share their destination, and the new axis is summed over.
            first = Step(
                first.instruction, [first.views[0], *views[1:]] if first.instruction else views, first.writes
            )
        result.append(first)
        start = stop
    return result


def _advance(step: Step, after: Step) -> list[int] | None:
    """How far each operand moves from one step to the next, if the two can run as one."""
    first, second = step.instruction, after.instruction
    summing = isinstance(first, NcMatmul) and isinstance(second, NcMatmul) and second.accumulate
    if not summing and (first or second):
        return None
    deltas = []
    for view, later in zip(step.views, after.views, strict=True):
        if view.buffer is not later.buffer or view.dtype is not later.dtype or later.offset < view.offset:
            return None
        if view.shape != later.shape or view.strides != later.strides:
            return None
        if isinstance(view.buffer, Tile) and later.offset // view.pitch != view.offset // view.pitch:
            return None
        deltas.append(later.offset - view.offset)
    dst, src = step.views[:2]
    if summing:
        # A narrower sum is rounded at each step.
        return None if deltas[0] or dst.dtype.itemsize < 4 else deltas
    start, stop = dst.byte_range()
    apart = isinstance(dst.buffer, Tile) and stop - start <= deltas[0] * dst.dtype.itemsize
    return deltas if apart and dst.buffer is not src.buffer else None


class _Write(NamedTuple):
    start: int
    stop: int
    position: int
    copy: tuple[Alias, View] | None


def _forward(steps: list[Step]) -> list[Step]:
    changing = {view.buffer for step in steps for view, w in zip(step.views, step.writes, strict=True) if w}
    history: dict[Tile, list[_Write]] = {}
    unread: set[int] = set()
    for position, step in enumerate(steps):
        for index, view in enumerate(step.views):
            if isinstance(view.buffer, Tile) and (writes := history.get(view.buffer)):
                start, stop = _bounds(view)
                overlapping = [write for write in writes if write.start < stop and start < write.stop]
                through = None if step.writes[index] else _read_through(view, overlapping)
                if through:
                    step.views[index] = through
                else:
                    unread.difference_update(write.position for write in overlapping)
        for view, is_written in zip(step.views, step.writes, strict=True):
            if is_written and isinstance(view.buffer, Tile):
                src = step.views[-1]
                constant = (
                    step.instruction is None
                    and isinstance(src.buffer, Argument)
                    and src.buffer not in changing
                )
                alias = Alias.of_copy(view, src) if constant else None
                if alias and not view.buffer.resident:
                    unread.add(position)
                if alias or view.buffer in history:
                    write = _Write(*_bounds(view), position, (alias, src) if alias else None)
                    history.setdefault(view.buffer, []).append(write)
    return [step for position, step in enumerate(steps) if position not in unread]


def _bounds(view: View) -> tuple[int, int]:
    """Bounds within a partition, for a view whose partition axis may be anywhere."""
    pitch = view.pitch
    start = view.offset % pitch
    length = patterns.span(view.shape, [stride % pitch for stride in view.strides])
    return start * view.dtype.itemsize, (start + length) * view.dtype.itemsize


def _read_through(view: View, overlapping: list[_Write]) -> View | None:
    if not overlapping or overlapping[-1].copy is None:
        return None
    alias, source = overlapping[-1].copy
    assert isinstance(source.buffer, Argument)
    return alias.read(view, source.buffer) if source.dtype is view.dtype else None
