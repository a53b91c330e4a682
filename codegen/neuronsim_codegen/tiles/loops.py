"""Loops over tiles, and over steps that share a block."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from torch_neuronsim.kernel import builder
from torch_neuronsim.machine.control import Affine, Assumption, Index
from torch_neuronsim.machine.memory import View
from torch_neuronsim.machine.targets import Target

_Step = TypeVar("_Step")
Starts = Sequence[tuple[View, int]]


def target() -> Target:
    return builder.current().target


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def pieces(span: range | int, size: int) -> list[range]:
    """Cut a range, or the first so many numbers, into ranges of `size` and a shorter last one."""
    span = range(span) if isinstance(span, int) else span
    return [span[start : start + size] for start in range(0, len(span), size)]


def step_size(count: int, most: int, unit: int = 1) -> int:
    """The size of equal steps over `count`: whole units, at most `most`, and as many for each core."""
    cores = target().cores
    steps = cores * ceil_div(ceil_div(count, most), cores)
    return unit * ceil_div(count, unit * steps) if count else most


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)


def shared(steps: Sequence[_Step], locate: Callable[[_Step], tuple[Hashable, Starts]]) -> Iterator[_Step]:
    """See `Builder.shared`."""
    return builder.current().shared(steps, locate)


def loop(count: Index, assumption: Assumption | None = None) -> AbstractContextManager[Affine]:
    """See `Builder.loop`, and likewise for the functions below."""
    return builder.current().loop(count, assumption)


def turns(count: Index) -> Iterator[Index]:
    """The counter of a loop, as one item that stands for all."""
    if isinstance(count, int) and count <= 1:
        yield from range(count)
    else:
        with loop(count) as counter:
            yield counter


def looped(span: range, size: int) -> Iterator[tuple[range, Index]]:
    """Like `pieces`, but the first stands for all the whole ones, which lie `size` times the turn further on."""
    whole = len(span) // size
    yield from ((span[:size], turn) for turn in turns(whole))
    yield from ((rest, 0) for rest in pieces(span[whole * size :], size))


def when(condition: Index, assumption: Assumption | None = None) -> AbstractContextManager[None]:
    return builder.current().when(condition, assumption)


def read(element: View, offset: Index = 0) -> Affine:
    return builder.current().read(element, offset)


def moved(*shifts: tuple[View | None, Index]) -> AbstractContextManager[None]:
    return builder.current().moved((view, shift) for view, shift in shifts if view)


def on_core(core: int) -> AbstractContextManager[None]:
    return builder.current().on_core(core)


def residents() -> AbstractContextManager[Callable[[View], View]]:
    return builder.current().residents()
