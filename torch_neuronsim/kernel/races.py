"""Finds where a rank's two cores touch the same HBM between two barriers, and one of them writes.

The executor runs one core's branch of a fork and then the other's. Where that would put a late access before an early
one, the fork is cut in two, so that racing accesses take the order of their places in the two programs.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..machine import control, patterns
from ..machine.control import Fork
from ..machine.instruction import Instruction, Role
from ..machine.memory import Argument, View
from ..machine.program import Call
from .checker import Finding, unrolled
from .coverage import MAX_TRACKED_ELEMENTS


class _Access(NamedTuple):
    """`place` counts the instructions before it in its branch."""

    place: int
    instruction: Instruction
    role: Role
    view: View


def ordered(steps: Sequence[Any], arguments: Sequence[View], findings: list[Finding]) -> Iterator[Any]:
    """The steps with their forks cut. Each race is added to `findings`."""
    for step in steps:
        if not isinstance(step, Fork):
            yield control.with_parts(
                step, [tuple(ordered(x, arguments, findings)) for x in control.parts(step)]
            )
            continue
        first, second = map(_accesses, step.branches)
        cuts = set()
        for buffer in (buffer for buffer in first if buffer in second):
            places = [access.place for access in first[buffer]]
            for theirs, ours in _races(first[buffer], second[buffer], arguments[buffer.position]):
                findings.append(_finding(theirs, ours))
                if ours.place < theirs.place:
                    cuts.add(places[bisect.bisect(places, ours.place)])
        yield from map(Fork, zip(*(_cut(branch, sorted(cuts)) for branch in step.branches), strict=True))


def _length(step: Any) -> int:
    return sum(len(each.block.instructions) for each in control.walk([step]) if isinstance(each, Call))


def _is_divisible(step: Any, branch: Sequence[Any]) -> bool:
    return isinstance(step, Call) and sum(getattr(each, "block", None) is step.block for each in branch) == 1


def _accesses(branch: Sequence[Any]) -> dict[Argument, list[_Access]]:
    found, start = defaultdict(list), 0
    for step in branch:
        for block, shifts in unrolled([step], defaultdict(int)):
            for position, instruction in enumerate(block.instructions):
                for role, view in instruction.operands() if instruction.engine == "dma" else ():
                    if isinstance(view.storage, Argument):
                        moved = replace(view, offset=view.offset + shifts.get(view.storage.position, 0))
                        place = start + position * isinstance(step, Call)
                        found[view.storage].append(_Access(place, instruction, role, moved))
        start += _length(step)
    return found


def _races(first: list[_Access], second: list[_Access], whole: View) -> Iterator[tuple[_Access, _Access]]:
    """Each access of the second core that races, with the last of the first's that it races with.

    Two that are both indexed at run time are taken to be kept apart by their indices.
    """
    size = patterns.span(whole.shape, whole.strides)
    if size > MAX_TRACKED_ELEMENTS or not any(access.role.writes for access in (*first, *second)):
        return
    kinds = {(access.role.writes, access.role.partly) for access in second}
    # For each kind of access, the number from 1 of the last one to each element.
    latest: dict[tuple[bool, bool], np.ndarray] = defaultdict(lambda: np.zeros(size, np.int32))
    for number, access in enumerate(first, 1):
        if any(_conflict(kind := (access.role.writes, access.role.partly), other) for other in kinds):
            _elements(latest[kind], access.view)[...] = number
    for access in second:
        kind = access.role.writes, access.role.partly
        numbers = (
            _elements(x, access.view).max(initial=0) for other, x in latest.items() if _conflict(kind, other)
        )
        if number := max(numbers, default=0):
            yield first[number - 1], access


def _conflict(one: tuple[bool, bool], other: tuple[bool, bool]) -> bool:
    return (one[0] or other[0]) and not (one[1] and other[1])


def _elements(numbers: np.ndarray, view: View) -> np.ndarray:
    view = view.footprint()
    return np.ndarray(view.shape, np.int32, numbers, 4 * view.offset, [4 * stride for stride in view.strides])


def _finding(theirs: _Access, ours: _Access) -> Finding:
    where = "{}:{}".format(*theirs.instruction.site) if theirs.instruction.site else "another line"
    return Finding(
        ours.instruction.site,
        f"the cores race on {ours.view.name or 'a tensor'}: core 1 {_verb(ours.role)} elements here that core 0 "
        f"{_verb(theirs.role)} at {where}, with no barrier between; put nisa.core_barrier there, or give each core "
        "its own part",
    )


def _verb(role: Role) -> str:
    verb = "write" if role.writes else "read"
    return f"may {verb}" if role.partly else f"{verb}s"


def _cut(branch: Sequence[Any], places: list[int]) -> list[tuple[Any, ...]]:
    """The steps before the first place, those from there to the next, and so on."""
    pieces: list[list[Any]] = [[] for _ in range(len(places) + 1)]
    start = 0
    for step in branch:
        stop = start + _length(step)
        inside = [place for place in places if start < place < stop]
        if inside and _is_divisible(step, branch):
            for n, (low, high) in enumerate(itertools.pairwise([start, *inside, stop])):
                part = step.block.instructions[low - start : high - start]
                block = replace(step.block, name=f"{step.block.name}.{n}", instructions=part)
                pieces[bisect.bisect(places, low)].append(step._replace(block=block))
        else:
            pieces[bisect.bisect(places, start)].append(step)
        start = stop
    return list(map(tuple, pieces))
