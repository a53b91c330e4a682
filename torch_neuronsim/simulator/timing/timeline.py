"""Predicted time: a program's blocks simulated one after another, each starting while the last still run."""

import functools
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from ...machine.costs import picoseconds
from ...machine.memory import Memory
from ...machine.program import Block, Call, Program
from ...machine.targets import Target
from .block import BlockSchedule, BlockTiming, Outcome, Resource, State, Usage
from .work import Work

# How many blocks the queues can hold at once. A bound keeps the state small, so that it repeats.
_BLOCKS_IN_FLIGHT = 4

_schedules: weakref.WeakKeyDictionary[Block, BlockSchedule] = weakref.WeakKeyDictionary()


class Timing(NamedTuple):
    """A program's usage, its whole time, and the end and the usage of each launch. Ends leave out start-up."""

    usage: Usage
    device_ps: int
    launch_ends_ps: list[int]
    launch_usages: list[Usage]


class _TimedCall(NamedTuple):
    """A call, with the state that it found on its core. The other times count from `at_ps`."""

    schedule: BlockSchedule
    core: int
    at_ps: int
    state: State
    available: tuple[int, ...]
    outcome: Outcome


def _schedule_of(block: Block, target: Target) -> BlockSchedule:
    schedule = _schedules.get(block)
    if schedule is None or schedule.target != target:
        schedule = _schedules[block] = BlockSchedule(block, target)
    return schedule


class _CoreTimeline:
    """The state of one core between blocks. `in_hbm` has the times of the program's buffers, which all cores share."""

    def __init__(self, in_hbm: dict[Resource, int]) -> None:
        self._state = State()
        self._ready: dict[Memory, dict[Resource, int]] = {
            Memory.HBM: in_hbm,
            Memory.SBUF: {},
            Memory.PSUM: {},
        }
        self._ends = deque([0] * _BLOCKS_IN_FLIGHT, _BLOCKS_IN_FLIGHT)

    def run(self, schedule: BlockSchedule, call: Call) -> _TimedCall:
        now, state, ready = self._ends[0], self._state, self._ready
        awaited = [
            ready[resource.memory].get(_in_program(resource, call), 0) for resource in schedule.awaited
        ]
        available = tuple([time - now if time > now else 0 for time in awaited])
        outcome = schedule.simulate(state, available)
        for resource, time in zip(schedule.released, outcome.released, strict=True):
            times, resource = ready[resource.memory], _in_program(resource, call)
            times[resource] = max(times.get(resource, 0), now + time)
        self._ends.append(max(self._ends[-1], now + outcome.end))
        self._state = outcome.state.later(self._ends[0] - now)
        return _TimedCall(schedule, call.core, now, state, available, outcome)


def _timed_calls(program: Program, target: Target) -> Iterator[list[_TimedCall]]:
    """The simulated calls, a list for each launch."""
    in_hbm: dict[Resource, int] = {}
    cores = [_CoreTimeline(in_hbm) for _ in range(target.cores)]
    for launch in program.launches:
        yield [cores[call.core].run(_schedule_of(call.block, target), call) for call in launch.calls]


def simulate(program: Program, target: Target) -> Timing:
    total, end, ends, usages = Usage(), 0, [], []
    for calls in _timed_calls(program, target):
        usage = Usage(Work(tensor_ps=sum(call.outcome.throttled_ps for call in calls)))
        for schedule, times in Counter(call.schedule for call in calls).items():
            usage.add(schedule.usage, times)
        total.add(usage)
        usages.append(usage)
        end = max([end, *(call.at_ps + call.outcome.end for call in calls)])
        ends.append(end)
    return Timing(total, end + picoseconds(target.start_ns), ends, usages)


def block_timings(program: Program, target: Target) -> Iterator[tuple[int, int, int, BlockTiming]]:
    """Each call's launch, its core, the time from which its timing counts, and the timing. Equal ones are shared."""
    timing = functools.cache(BlockSchedule.timing)
    for launch, calls in enumerate(_timed_calls(program, target)):
        for call in calls:
            yield launch, call.core, call.at_ps, timing(call.schedule, call.state, call.available)


def _in_program(resource: Resource, call: Call) -> Resource:
    """An argument of a block is a buffer of the program."""
    return (
        resource._replace(number=call.bases[resource.number][0])
        if resource.memory is Memory.HBM
        else resource
    )
