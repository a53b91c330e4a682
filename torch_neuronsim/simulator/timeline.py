"""Predicted time: a program's blocks played one after another, each starting while the last still run."""

import weakref
from collections import Counter, deque
from typing import NamedTuple

from ..machine.costs import picoseconds
from ..machine.memory import Memory
from ..machine.program import Block, Call, Program
from ..machine.targets import Target
from .score import Resource, Score, State, Usage

# How many blocks the queues can hold at once. A bound keeps the state small, so that it repeats.
_BLOCKS_IN_FLIGHT = 4

_scores: weakref.WeakKeyDictionary[Block, Score] = weakref.WeakKeyDictionary()


class Timing(NamedTuple):
    """A program's usage, its whole time, and when each of its launches ends."""

    usage: Usage
    device_ps: int
    launch_ends_ps: list[int]


def _score(block: Block, target: Target) -> Score:
    score = _scores.get(block)
    if score is None or score.target != target:
        score = _scores[block] = Score(block, target)
    return score


class _Lane:
    """One core's place in time. `in_hbm` has the times of the program's buffers, which all cores share."""

    def __init__(self, in_hbm: dict[Resource, int]) -> None:
        self._state = State()
        self._ready: dict[Memory, dict[Resource, int]] = {
            Memory.HBM: in_hbm,
            Memory.SBUF: {},
            Memory.PSUM: {},
        }
        self._ends = deque([0] * _BLOCKS_IN_FLIGHT, _BLOCKS_IN_FLIGHT)
        self.throttled_ps = 0

    @property
    def end(self) -> int:
        return self._ends[-1]

    def play(self, score: Score, call: Call) -> None:
        now, ready = self._ends[0], self._ready
        awaited = [ready[resource.memory].get(_in_program(resource, call), 0) for resource in score.awaited]
        outcome = score.play(self._state, tuple([time - now if time > now else 0 for time in awaited]))
        for resource, time in zip(score.released, outcome.released, strict=True):
            times, resource = ready[resource.memory], _in_program(resource, call)
            times[resource] = max(times.get(resource, 0), now + time)
        self.throttled_ps += outcome.throttled_ps
        self._ends.append(max(self.end, now + outcome.end))
        self._state = outcome.state.later(self._ends[0] - now)


def play(program: Program, target: Target) -> Timing:
    in_hbm: dict[Resource, int] = {}
    lanes = [_Lane(in_hbm) for _ in range(target.cores)]
    runs: Counter[Score] = Counter()
    launch_ends = []
    for launch in program.launches:
        for call in launch.calls:
            runs[score := _score(call.block, target)] += 1
            lanes[call.core].play(score, call)
        launch_ends.append(max(lane.end for lane in lanes))
    usage = Usage(active_ps=Counter(tensor=sum(lane.throttled_ps for lane in lanes)))
    for score, times in runs.items():
        usage.add(score.usage, times)
    return Timing(usage, max(lane.end for lane in lanes) + picoseconds(target.start_ns), launch_ends)


def _in_program(resource: Resource, call: Call) -> Resource:
    """An argument of a block is a buffer of the program."""
    return (
        resource._replace(number=call.bases[resource.number][0])
        if resource.memory is Memory.HBM
        else resource
    )
