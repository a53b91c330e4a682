"""Predicted time: a program's blocks played one after another, each starting while the last still run."""

import weakref
from collections import Counter, deque
from typing import NamedTuple

from ..machine.costs import picoseconds
from ..machine.memory import Memory
from ..machine.program import Block, Program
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


def play(program: Program, target: Target) -> Timing:
    state, usage = State(), Usage()
    ready: dict[Resource, int] = {}
    runs: Counter[Score] = Counter()
    recent_ends = deque([0] * _BLOCKS_IN_FLIGHT, _BLOCKS_IN_FLIGHT)
    launch_ends = []
    for launch in program.launches:
        for block, bases in launch.calls:
            score, now = _score(block, target), recent_ends[0]
            runs[score] += 1
            awaited = [ready.get(_in_program(resource, bases), 0) for resource in score.awaited]
            outcome = score.play(state, tuple([time - now if time > now else 0 for time in awaited]))
            for resource, time in zip(score.released, outcome.released, strict=True):
                resource = _in_program(resource, bases)
                ready[resource] = max(ready.get(resource, 0), now + time)
            usage.active_ps["tensor"] += outcome.throttled_ps
            recent_ends.append(max(recent_ends[-1], now + outcome.end))
            state = outcome.state.later(recent_ends[0] - now)
        launch_ends.append(recent_ends[-1])
    for score, times in runs.items():
        usage.add(score.usage, times)
    return Timing(usage, recent_ends[-1] + picoseconds(target.start_ns), launch_ends)


def _in_program(resource: Resource, bases: tuple[tuple[int, int], ...]) -> Resource:
    """An argument of a block is a buffer of the program."""
    return resource._replace(number=bases[resource.number][0]) if resource.memory is Memory.HBM else resource
