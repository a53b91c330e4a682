"""Joins the programs of a grid into one kernel, in which a rank's two cores run side by side between their barriers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..machine import control
from ..machine.control import Fork, Loop
from ..machine.errors import ProgramError
from ..machine.memory import Memory
from ..machine.program import Call

Steps = Sequence[Any]


class Barrier(NamedTuple):
    """Where a program waits for the other."""


def meets(step: Any) -> bool:
    return any(isinstance(each, Barrier) for each in control.walk([step]))


def sharing_collectives(programs: Sequence[Steps]) -> list[list[Any]]:
    """A collective that both programs call on the same HBM is the rank's. They meet around it, and one runs it."""

    def signature(step: Any) -> str | None:
        if not (isinstance(step, Call) and step.block.is_collective):
            return None
        (collective,) = step.block.instructions
        return repr(collective) if collective.dst.memory is Memory.HBM else None  # type: ignore[attr-defined]

    def with_meetings(steps: Steps, runs: bool) -> Iterator[Any]:
        for step in steps:
            if signature(step) in shared:
                yield from (Barrier(), *[step] * runs, Barrier())
            elif held := control.parts(step):
                yield control.with_parts(step, [tuple(with_meetings(part, runs)) for part in held])
            else:
                yield step

    first, second = (set(map(signature, control.walk(steps))) for steps in programs)
    shared = first & second - {None}
    return [list(with_meetings(steps, not number)) for number, steps in enumerate(programs)]


def joined(lanes: Sequence[Steps], name: str) -> Iterator[Any]:
    """A loop with barriers in it becomes one loop, with the first core's count."""
    meetings = [[step for step in lane if meets(step)] for lane in lanes]
    if len({tuple(map(type, each)) for each in meetings}) > 1:
        counts = sorted({sum(isinstance(step, Barrier) for step in control.walk(lane)) for lane in lanes})
        raise ProgramError(
            f"the programs of {name} wait for each other {counts} times, or in other loops, so one would wait for "
            "ever; let all of them reach each core_barrier and sendrecv"
        )
    rests = [iter(lane) for lane in lanes]
    for meeting in (*zip(*meetings, strict=True), None):
        stage = (itertools.takewhile(lambda step: not meets(step), rest) for rest in rests)
        if any(branches := tuple(tuple(control.on_one_core(list(steps))) for steps in stage)):
            yield Fork(branches)
        if meeting and isinstance(meeting[0], Loop):
            yield meeting[0]._replace(body=tuple(joined([loop.body for loop in meeting], name)))


def lane(steps: Steps, core: int) -> tuple[Any, ...]:
    """What one core runs of a kernel."""

    def own(step: Any) -> Steps:
        if isinstance(step, Fork):
            return step.branches[core] if core < len(step.branches) else ()
        if held := control.parts(step):
            return [control.with_parts(step, [lane(part, core) for part in held])]
        return [step] if core == 0 else ()

    return tuple(each for step in steps for each in own(step))
