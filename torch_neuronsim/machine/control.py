"""Registers, and the loops and branches that they steer.

A tree of `Loop` and `If` holds a kernel's calls of blocks, and above that a program's launches of kernels.
Registers hold integers. Each kernel has its own, numbered from 0, and the program's have negative numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from .errors import ProgramError


@dataclass(frozen=True)
class Affine:
    """`constant`, plus each register of `terms` times its coefficient."""

    terms: tuple[tuple[int, int], ...]
    constant: int = 0

    @staticmethod
    def of(register: int) -> Affine:
        return Affine(((register, 1),))

    def __add__(self, other: Index) -> Index:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other)
        terms = dict(self.terms)
        terms |= {register: terms.get(register, 0) + factor for register, factor in other.terms}
        kept, constant = (
            tuple(sorted(term for term in terms.items() if term[1])),
            self.constant + other.constant,
        )
        return Affine(kept, constant) if kept else constant

    def __mul__(self, factor: int) -> Index:
        terms = tuple((register, factor * n) for register, n in self.terms)
        return Affine(terms, factor * self.constant) if factor else 0

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Index) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __str__(self) -> str:
        parts = [_name(register) + (f"*{factor}" if factor != 1 else "") for register, factor in self.terms]
        return "+".join([*parts, str(self.constant)] if self.constant else parts)


Index: TypeAlias = int | Affine


def _name(register: int) -> str:
    return f"r{register}" if register >= 0 else f"p{~register}"


def evaluate(index: Index, registers: Mapping[int, int]) -> int:
    if isinstance(index, int):
        return index
    return index.constant + sum(registers[register] * factor for register, factor in index.terms)


def registers_in(index: Index) -> set[int]:
    return set() if isinstance(index, int) else {register for register, _ in index.terms}


class Assumption(NamedTuple):
    """What an estimate takes for a count or a condition that depends on data: `values` in turn, and that in words."""

    values: tuple[int, ...]
    text: str

    def at(self, values: tuple[int, ...]) -> Assumption:
        """One that was made before sizes were known has `{}` in its text for the first value."""
        return Assumption(values, self.text.replace("{}", f"{values[0]:,}", 1))


class Read(NamedTuple):
    """Load a register with one integer or bool from HBM. In a kernel `buffer` is an argument's position."""

    register: int
    buffer: int
    offset: Index = 0


class Loop(NamedTuple):
    """Run the body with the register `counter` at 0, 1, 2 and so on, for as long as that is below `turns`.

    That bound is worked out before each turn, so a body that sets its registers makes a while loop.
    """

    counter: int
    turns: Index
    body: tuple[Any, ...]
    assumption: Assumption | None = None

    @property
    def decider(self) -> Index:
        return self.turns


class If(NamedTuple):
    """Run `then` if the condition is positive, and else `otherwise`."""

    condition: Index
    then: tuple[Any, ...]
    otherwise: tuple[Any, ...] = ()
    assumption: Assumption | None = None

    @property
    def decider(self) -> Index:
        return self.condition


class Fork(NamedTuple):
    """Each of a rank's cores runs one branch. They share only HBM, and no branch reads what another writes."""

    branches: tuple[tuple[Any, ...], ...]


def parts(step: Any) -> Sequence[tuple[Any, ...]]:
    """The bodies that a step holds."""
    if isinstance(step, Loop):
        return [step.body]
    if isinstance(step, If):
        return [step.then, step.otherwise]
    return step.branches if isinstance(step, Fork) else ()


def with_parts(step: Any, bodies: Sequence[tuple[Any, ...]]) -> Any:
    if isinstance(step, Loop):
        return step._replace(body=bodies[0])
    if isinstance(step, If):
        return step._replace(then=bodies[0], otherwise=bodies[1])
    return Fork(tuple(bodies)) if isinstance(step, Fork) else step


def walk(body: Sequence[Any]) -> Iterator[Any]:
    """Every step as it is written, each loop or branch before what it holds."""
    for step in body:
        yield step
        for part in parts(step):
            yield from walk(part)


def mapped(body: Sequence[Any], change: Callable[[Any], Any]) -> tuple[Any, ...]:
    """The same loops and branches around `change(step)` of each other step."""
    return tuple(
        with_parts(step, [mapped(part, change) for part in held]) if (held := parts(step)) else change(step)
        for step in body
    )


def on_one_core(body: Sequence[Any]) -> Iterator[Any]:
    """The steps, with the branches of each fork one after another."""
    for step in body:
        held = [tuple(on_one_core(part)) for part in parts(step)]
        yield from itertools.chain(*held) if isinstance(step, Fork) else [with_parts(step, held)]


def listing(
    body: Sequence[Any],
    leaf: Callable[[Any], Iterator[str]],
    buffer: Callable[[int], object],
) -> Iterator[str]:
    def indented(steps: Sequence[Any]) -> Iterator[str]:
        return (f"  {line}" for line in listing(steps, leaf, buffer))

    for step in body:
        match step:
            case Read(register, source, offset):
                yield f"{_name(register)} = read {buffer(source)}+{offset}"
            case Loop(index, count, steps):
                yield from (f"loop {_name(index)} < {count}:", *indented(steps))
            case If(condition, then, otherwise):
                yield from (
                    f"if {condition} > 0:",
                    *indented(then),
                    *["else:"] * bool(otherwise),
                    *indented(otherwise),
                )
            case Fork(branches):
                for core, steps in enumerate(branches):
                    yield from (f"on core {core}:", *indented(steps))
            case _:
                yield from leaf(step)


def verify_control(body: Sequence[Any], indices: Callable[[Any], Sequence[Index]], where: str) -> None:
    """Each register is set before its use, and what data decides has an assumption. `indices` gives a leaf's."""

    def require_set(index: Index, from_data: Mapping[int, bool]) -> bool:
        if unset := registers_in(index) - from_data.keys():
            raise ProgramError(f"{where} uses the register {_name(unset.pop())} before anything sets it")
        return any(from_data[register] for register in registers_in(index))

    def check(steps: Sequence[Any], from_data: dict[int, bool]) -> None:
        for step in steps:
            if isinstance(step, Fork):
                for branch in step.branches:
                    check(branch, from_data)
            elif isinstance(step, Loop | If):
                inner = from_data | ({step.counter: False} if isinstance(step, Loop) else {})
                if require_set(step.decider, inner) and not step.assumption:
                    raise ProgramError(
                        f"{where} has a loop or a branch that data steers, and no assumption for it"
                    )
                for part in parts(step):
                    check(part, dict(inner))
            elif isinstance(step, Read):
                require_set(step.offset, from_data)
                from_data[step.register] = True
            else:
                for index in indices(step):
                    require_set(index, from_data)

    check(body, {})
