"""Predicted time: the program's instructions played on in-order queues that wait for each other.

Times are whole picoseconds, so that a block met again in the same state is recognised exactly.
"""

from __future__ import annotations

import bisect
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..machine.dependences import QUEUES, address_range, queue_of, semaphore_waits
from ..machine.instruction import Engine, Instruction
from ..machine.isa.dma import Transfer
from ..machine.isa.tensor import NcMatmul
from ..machine.memory import Memory
from ..machine.program import Block, Program
from ..machine.targets import PARTITIONS, PSUM_BANK_BYTES, Target

# Between blocks, on-chip memory is tracked in pieces of this size.
_GRANULE_BYTES = {Memory.SBUF: 4096, Memory.PSUM: PSUM_BANK_BYTES}
_FIRST_DMA_QUEUE = QUEUES.index("load")
_MAX_REMEMBERED_STATES = 64

# Something that passes from block to block: a granule, or an argument's last write or last use.
_Resource = tuple[Memory | str, int]


@dataclass
class Usage:
    """What a block or a program does, whatever the order."""

    instructions: int = 0
    matmul_flops: int = 0
    hbm_read_bytes: int = 0
    hbm_write_bytes: int = 0
    peak_sbuf_bytes: int = 0
    active_ps: Counter[str] = field(default_factory=Counter)

    def add(self, other: Usage, times: int = 1) -> None:
        self.instructions += times * other.instructions
        self.matmul_flops += times * other.matmul_flops
        self.hbm_read_bytes += times * other.hbm_read_bytes
        self.hbm_write_bytes += times * other.hbm_write_bytes
        self.peak_sbuf_bytes = max(self.peak_sbuf_bytes, other.peak_sbuf_bytes)
        self.active_ps.update({engine: times * busy for engine, busy in other.active_ps.items()})


class Timing(NamedTuple):
    """A program's usage, and when each of its launches ends."""

    usage: Usage
    launch_ends_ps: list[int]

    @property
    def device_ps(self) -> int:
        return self.launch_ends_ps[-1] if self.launch_ends_ps else 0


class _Calendar:
    """A resource shared by queues. Work takes the earliest free time, in the gaps of what is booked."""

    def __init__(self, edges: tuple[int, ...]) -> None:
        self.edges = list(edges)  # start, end, start, end, ... of the busy stretches

    def book(self, ready: int, duration: int) -> int:
        """Returns the time at which the work ends."""
        edges = self.edges
        first = index = bisect.bisect_right(edges, ready)
        now = ready
        if index % 2:
            now, index = edges[index], index + 1
        while index < len(edges) and edges[index] - now < duration:
            duration -= edges[index] - now
            now, index = edges[index + 1], index + 2
        edges[first:index] = [now + duration] if first % 2 else [ready, now + duration]
        return now + duration


class _State(NamedTuple):
    """The core between two blocks, in times from the earliest moment that the second may start."""

    queues: tuple[int, ...]
    calendars: tuple[tuple[int, ...], ...]

    def later(self, elapsed: int) -> _State:
        calendars = []
        for edges in self.calendars:
            past = bisect.bisect_right(edges, elapsed) // 2 * 2
            calendars.append(tuple(max(0, edge - elapsed) for edge in edges[past:]))
        return _State(tuple(max(0, time - elapsed) for time in self.queues), tuple(calendars))


class _Outcome(NamedTuple):
    state: _State
    released: list[int]
    end: int


class _Score:
    """A block, prepared for playing."""

    def __init__(self, block: Block, target: Target) -> None:
        self.target = target
        self.usage = Usage(instructions=len(block.instructions))
        self.outcomes: dict[tuple[_State, tuple[int, ...]], _Outcome] = {}
        first: dict[_Resource, dict[int, int]] = {}
        last: dict[_Resource, dict[int, int]] = {}
        notes = []
        for position, instruction in enumerate(block.instructions):
            queue = queue_of(instruction)
            notes.append((queue, *self._cost(instruction)))
            awaited, released = self._resources(instruction)
            for resource in awaited:
                first.setdefault(resource, {}).setdefault(queue, position)
            for resource in released:
                last.setdefault(resource, {})[queue] = position
        self.awaited, self.released = list(first), list(last)
        self.releasers = [tuple(users.values()) for users in last.values()]
        # The times of awaited resources follow the instructions' own in one list, so both are plain waits.
        waits = [list(each) for each in semaphore_waits(block)]
        for slot, users in enumerate(first.values(), len(notes)):
            for position in users.values():
                waits[position].append(slot)
        self.notes = [(*note, tuple(each)) for note, each in zip(notes, waits, strict=True)]

    def _cost(self, instruction: Instruction) -> tuple[int, int]:
        """Picoseconds for which the engine is busy, and from then until the result can be read."""
        target, usage = self.target, self.usage
        if isinstance(instruction, Transfer):
            read, written = instruction.hbm_bytes()
            usage.hbm_read_bytes += read
            usage.hbm_write_bytes += written
            busy, latency = instruction.transfer_ns(target), target.dma_latency_ns - target.dma_issue_ns
        else:
            ghz = getattr(target, f"{instruction.engine}_ghz")
            on_array = instruction.engine == Engine.tensor
            busy = instruction.cycles(target) / ghz
            latency = target.tensor_latency_ns if on_array else target.lane_latency_cycles / ghz
        if isinstance(instruction, NcMatmul):
            usage.matmul_flops += instruction.flops
        usage.active_ps[str(instruction.engine)] += round(busy * 1000)
        return round(busy * 1000), max(0, round(latency * 1000))

    def _resources(self, instruction: Instruction) -> tuple[list[_Resource], list[_Resource]]:
        awaited: list[_Resource] = []
        released: list[_Resource] = []
        for role, view in instruction.operands():
            space, start, stop = address_range(view)
            if isinstance(space, Memory):
                size = _GRANULE_BYTES[space]
                granules = [(space, index) for index in range(start // size, (stop - 1) // size + 1)]
                awaited += granules if role.writes else ()
                released += granules
                if space is Memory.SBUF:
                    self.usage.peak_sbuf_bytes = max(self.usage.peak_sbuf_bytes, stop * PARTITIONS)
            elif role.writes:
                awaited.append(("read", space))
                released.append(("written", space))
            else:
                awaited.append(("written", space))
                released.append(("read", space))
        return awaited, released

    def play(self, state: _State, available: tuple[int, ...]) -> _Outcome:
        if (state, available) not in self.outcomes:
            if len(self.outcomes) >= _MAX_REMEMBERED_STATES:
                self.outcomes.clear()
            self.outcomes[state, available] = self._play(state, available)
        return self.outcomes[state, available]

    def _play(self, state: _State, available: tuple[int, ...]) -> _Outcome:
        free = list(state.queues)
        descriptors, engines = map(_Calendar, state.calendars)
        issue = round(self.target.dma_issue_ns * 1000)
        moved = [0] * len(QUEUES)
        done = [0] * len(self.notes) + list(available)
        for position, (queue, busy, latency, waits) in enumerate(self.notes):
            start = free[queue]
            for other in waits:
                if done[other] > start:
                    start = done[other]
            if queue < _FIRST_DMA_QUEUE:
                free[queue] = end = start + busy
            else:
                free[queue] = descriptors.book(start, issue)
                moved[queue] = end = engines.book(max(free[queue], moved[queue]), busy)
            done[position] = end + latency
        after = _State(tuple(free), (tuple(descriptors.edges), tuple(engines.edges)))
        released = [max(done[position] for position in users) for users in self.releasers]
        return _Outcome(after, released, max(done[: len(self.notes)], default=0))


_scores: weakref.WeakKeyDictionary[Block, _Score] = weakref.WeakKeyDictionary()


def _score(block: Block, target: Target) -> _Score:
    score = _scores.get(block)
    if score is None or score.target != target:
        score = _scores[block] = _Score(block, target)
    return score


def play(program: Program, target: Target) -> Timing:
    """Time a program. A block may start once the block before its predecessor has ended."""
    state = _State((0,) * len(QUEUES), ((), ()))
    ready: dict[_Resource, int] = {}
    runs: Counter[_Score] = Counter()
    now = end = 0
    ends = []
    for launch in program.launches:
        for block, bases in launch.calls:
            score = _score(block, target)
            runs[score] += 1
            awaited = (ready.get(_in_program(resource, bases), 0) for resource in score.awaited)
            outcome = score.play(state, tuple(max(0, time - now) for time in awaited))
            for resource, time in zip(score.released, outcome.released, strict=True):
                resource = _in_program(resource, bases)
                ready[resource] = max(ready.get(resource, 0), now + time)
            state = outcome.state.later(end - now)
            now, end = end, max(end, now + outcome.end)
        ends.append(end)
    usage = Usage()
    for score, times in runs.items():
        usage.add(score.usage, times)
    return Timing(usage, ends)


def _in_program(resource: _Resource, bases: tuple[tuple[int, int], ...]) -> _Resource:
    kind, index = resource
    return resource if isinstance(kind, Memory) else (kind, bases[index][0])
