"""What the runtime tells those who are watching, such as an open profile."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from ..compiler.plan import Plan, Role
from ..machine.program import Program
from ..machine.targets import Target


class ProgramRun(NamedTuple):
    """`inputs` gives each input buffer's role, and a key that is equal wherever it is the same memory."""

    program: Program
    target: Target
    inputs: Mapping[int, tuple[Role, Hashable]]
    transferred_bytes: int = 0
    is_load: bool = False


class PlanRun(NamedTuple):
    plan: Plan


Event = ProgramRun | PlanRun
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


@contextmanager
def muted(but: Listener = lambda _: None) -> Iterator[None]:
    """Keep this thread's runs from every listener but one."""
    token = _own.set((but,))
    try:
        yield
    finally:
        _own.reset(token)


def announce(event: Callable[[], Event]) -> None:
    """Tell this thread's listeners or, if it has none, everyone's: it may be a worker of theirs."""
    if listeners := _own.get() or tuple(_everyone):
        happened = event()
        with _lock:
            for listener in listeners:
                listener(happened)
