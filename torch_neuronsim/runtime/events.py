"""What the runtime emits as it works, and the logs that subscribe to it. Every report is made from such a log."""

import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..compiler.plan import Plan, Region, Role
from ..compiler.sizes import Bindings
from ..distributed.timeline import Schedule
from ..machine.program import Program
from ..machine.targets import Target
from ..simulator.timing.timeline import Decisions


@dataclass(eq=False, slots=True)
class Allocation:
    """Bytes of HBM that outlive a program.

    A result of the load program has the weights that it was made from as `sources`. A weight that no program
    names is known by its `label`: its dtype, shape and module.
    """

    role: Role
    nbytes: int
    elements: int
    sources: Sequence["Allocation"] = ()
    label: tuple[str, list[int], str] | None = None


class ProgramRun(NamedTuple):
    """`weights` and `tensors` have the allocation behind each input and output buffer. `new` are made for this run.

    `source` is what the program was bound from, unless it is a kernel that ran by itself. `decisions` are those that
    data made about its loops and branches, and None if it was not executed.
    """

    program: Program
    target: Target
    weights: Mapping[int, Allocation] = {}
    tensors: Mapping[int, Allocation] = {}
    new: Sequence[Allocation] = ()
    source: tuple[Region, Bindings] | None = None
    decisions: Decisions = None


class LoadRun(NamedTuple):
    """The one-time work on some weights."""

    program: Program
    target: Target
    weights: tuple[Allocation, ...]


class PlanRun(NamedTuple):
    plan: Plan


class Assumed(NamedTuple):
    """What a run without values took for a size that depends on them."""

    text: str


class Resident(NamedTuple):
    """Allocations that no program need name. Unless they are `new`, they were there before the log began."""

    allocations: Sequence[Allocation]
    new: bool = False


class Free(NamedTuple):
    allocation: Allocation


class Upload(NamedTuple):
    """From the host, for the next program."""

    nbytes: int


class Download(NamedTuple):
    """To the host, after the last program. A later one with the same `key` takes this one's place."""

    nbytes: int
    key: Hashable


class SendRun(NamedTuple):
    """A program of sends to another rank. The core goes on meanwhile."""

    program: Program
    target: Target
    peer: int
    channel: int


class Receive(NamedTuple):
    """The rank waits for what `peer` sends next on the channel."""

    peer: int
    channel: int


class Phase(NamedTuple):
    """Names the work that follows, in a schedule of several ranks."""

    name: str


class WorldRun(NamedTuple):
    """The last stretch of this rank's work, on the timeline of all ranks. `tracks` has the name of each rank's."""

    schedule: Schedule
    rank: int
    tracks: Mapping[int, str]


class Annotation(NamedTuple):
    """Further keys for the summary, with JSON values. They cannot replace any of its own."""

    figures: Mapping[str, Any]


Event = (
    ProgramRun | LoadRun | PlanRun | Assumed
    | Resident | Free | Upload | Download
    | SendRun | Receive | Phase | WorldRun
    | Annotation
)  # fmt: skip


class Log(list[Event]):
    """Events in order. `models` are those whose weights it has been told of."""

    def __init__(self, exclusive: bool) -> None:
        self.exclusive, self.models = exclusive, weakref.WeakSet[Any]()


_own: ContextVar[tuple[Log, ...] | None] = ContextVar("logs", default=None)
# By id. A finalizer may read it at any moment, so no lock guards it: each use is one step of the interpreter.
_open: dict[int, Log] = {}


@contextmanager
def recording(exclusive: bool = False) -> Iterator[Log]:
    """A log of this thread's events, and of any thread's that has no log: it may be a worker of this one.

    An `exclusive` log has this thread's alone, and keeps them from every other log.
    """
    log = Log(exclusive)
    token = _own.set((log,) if exclusive else (*(_own.get() or ()), log))
    _open[id(log)] = log
    try:
        yield log
    finally:
        del _open[id(log)]
        _own.reset(token)


@contextmanager
def muted() -> Iterator[None]:
    token = _own.set(())
    try:
        yield
    finally:
        _own.reset(token)


def subscribers() -> Sequence[Log]:
    own = _own.get()
    return [log for log in list(_open.values()) if not log.exclusive] if own is None else own


def emit(*events: Event) -> None:
    for log in subscribers():
        log.extend(events)


def emit_free(allocation: Allocation) -> None:
    """Any thread may drop a tensor, so every log is told."""
    for log in list(_open.values()):
        log.append(Free(allocation))
