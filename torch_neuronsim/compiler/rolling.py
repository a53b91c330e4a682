"""Rolls runs of calls into loops, so that neither a program nor its timeline grows with a tensor's length.

call a(x+0);  call a(x+512);  call a(x+1024);  call a(x+1536)   ->   loop r0 < 4: call a(x+r0*512)
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ..machine import control
from ..machine.control import Affine, Fork, If, Index, Loop
from ..machine.program import Call, shifted

_LONGEST_BODY = 8
# Fewer turns are timed faster one by one.
_FEWEST_TURNS = 6


def rolled(body: Sequence[Any]) -> tuple[Any, ...]:
    used = (
        step.counter if isinstance(step, Loop) else getattr(step, "register", -1)
        for step in control.walk(body)
    )
    register = max(used, default=-1) + 1
    steps = (
        Fork(tuple(_rolled(x, register) for x in step.branches)) if isinstance(step, Fork) else step
        for step in body
    )
    return _rolled(tuple(steps), register)


def _rolled(body: tuple[Any, ...], register: int) -> tuple[Any, ...]:
    """Each round rolls one level of a nest, with a register of its own."""
    if len(body) < _FEWEST_TURNS:
        return body
    shorter = tuple(_roll_once(body, register))
    return body if len(shorter) == len(body) else _rolled(shorter, register + 1)


def _roll_once(body: tuple[Any, ...], register: int) -> Iterator[Any]:
    shapes, start = list(map(_shape, body)), 0
    while start < len(body):
        runs = (_run(body, shapes, start, period) for period in range(1, _LONGEST_BODY + 1))
        period, turns, strides = next((run for run in runs if run[1] >= _FEWEST_TURNS), (1, 1, []))
        if turns == 1:
            yield body[start]
        else:
            moves = ({n: Affine.of(register) * stride for n, stride in each.items()} for each in strides)
            steps = (shifted([step], move)[0] for step, move in zip(body[start:], moves, strict=False))
            yield Loop(register, turns, tuple(steps))
        start += period * turns


def _run(
    body: tuple[Any, ...], shapes: list[Hashable], start: int, period: int
) -> tuple[int, int, list[dict[int, int]]]:
    """The period, how often that many steps repeat from `start`, and how far each moves its arguments."""
    strides: list[dict[int, int]] = []
    for turns in itertools.count(1):
        first = start + turns * period
        if shapes[first : first + period] != shapes[start : start + period] or first + period > len(body):
            break
        moves = [_move(body[n - period], body[n]) for n in range(first, first + period)]
        if None in moves or (strides and moves != strides):
            break
        strides = moves  # type: ignore[assignment]
    return period, turns, strides


def _shape(step: Any) -> Hashable:
    """Equal for steps that differ only in where their arguments lie."""
    if isinstance(step, Call):
        return step.block
    if isinstance(step, Loop) and not step.assumption and not any(isinstance(x, If) for x in step.body):
        return step.counter, step.turns, *map(_shape, step.body)
    return object()


def _move(earlier: Any, later: Any) -> dict[int, int] | None:
    """How far each argument lies further on in every call of the later step, if that is one constant."""
    found: dict[int, Index] | None = None
    pairs = zip(control.walk([earlier]), control.walk([later]), strict=True)
    for before, after in (pair for pair in pairs if isinstance(pair[0], Call)):
        steps = {n: after.shifts.get(n, 0) - before.shifts.get(n, 0) for n in (*before.shifts, *after.shifts)}
        move = {n: step for n, step in steps.items() if step != 0}
        if found not in (None, move) or any(isinstance(step, Affine) for step in move.values()):
            return None
        found = move
    return found  # type: ignore[return-value]
