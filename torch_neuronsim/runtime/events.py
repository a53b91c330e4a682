"""What the runtime tells those who are watching, such as an open profile."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..compiler.plan import Plan, Region, Role
from ..compiler.sizes import Bindings
from ..machine.program import Program
from ..machine.targets import Target


class ProgramRun(NamedTuple):
    """`inputs` gives each input buffer's role, and a key that is equal wherever it is the same memory.

    `source` is what the program was bound from, unless it is a kernel that ran by itself.
    """

    program: Program
    target: Target
    inputs: Mapping[int, tuple[Role, Hashable]]
    transferred_bytes: int = 0
    is_load: bool = False
    source: tuple[Region, Bindings] | None = None


class PlanRun(NamedTuple):
    plan: Plan


class Span(NamedTuple):
    """A named stretch of predicted time. Those of one track do not overlap."""

    track: str
    name: str
    start_s: float
    end_s: float


class Note(NamedTuple):
    """What only a layer above the runtime knows, such as a pipeline's schedule or the time of a first token.

    `figures` are JSON values, which join the summary in the place of any of the same name. `spans` count
    from the end of those of the last note.
    """

    figures: Mapping[str, Any] = {}
    spans: Sequence[Span] = ()


Event = ProgramRun | PlanRun | Note
Listener = Callable[[Event], None]

_own: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())
_everyone: list[Listener] = []
_lock = threading.Lock()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _own.set((*_own.get(), listener))
    with _lock:
        _everyone.append(listener)
    try:
        yield
    finally:
        _own.reset(token)
        with _lock:
            _everyone.remove(listener)


def _deaf(event: Event) -> None:
    pass


@contextmanager
def muted(but: Listener = _deaf) -> Iterator[None]:
    """Keep this thread's runs from every listener but one."""
    token = _own.set((but,))
    try:
        yield
    finally:
        _own.reset(token)


def _audience() -> tuple[Listener, ...]:
    """This thread's listeners or, if it has none, everyone's: it may be a worker of theirs."""
    return _own.get() or tuple(_everyone)


def is_heard() -> bool:
    return any(listener is not _deaf for listener in _audience())


def announce(event: Callable[[], Event]) -> None:
    if listeners := _audience():
        happened = event()
        with _lock:
            for listener in listeners:
                listener(happened)
