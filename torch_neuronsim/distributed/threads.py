"""Several ranks in one process. Each has a thread, and they take turns on the simulator between collectives."""

import contextvars
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from ..machine import fabric
from ..machine.errors import ProgramError
from . import processes

_Result = TypeVar("_Result")


class _Abandoned(Exception):
    """Another rank failed."""


@dataclass
class _Meeting:
    """One collective of one group."""

    agenda: Hashable
    parts: dict[int, torch.Tensor] = field(default_factory=dict)
    results: dict[int, torch.Tensor] = field(default_factory=dict)


class _World:
    def __init__(self, ranks: range, hosts: Mapping[int, int]) -> None:
        self.ranks, self.hosts = ranks, hosts
        self.changed = threading.Condition()
        self.running = set(ranks)
        self.failure: BaseException | None = None
        self.meetings: dict[Hashable, _Meeting] = {}
        self.waiting: set[int] = set()

    def leave(self, rank: int, failure: BaseException | None) -> None:
        with self.changed:
            self.running.discard(rank)
            self.failure = self.failure or failure
            self.changed.notify_all()


class _Member:
    def __init__(self, world: _World, rank: int) -> None:
        self.rank, self._world = rank, world
        self._attended: Counter[tuple[int, ...]] = Counter()

    def exchange(self, kind: str, op: str, values: torch.Tensor, groups: fabric.Groups) -> torch.Tensor:
        world, group = self._world, fabric.own_group(groups)
        self._attended[group] += 1
        key, agenda = (group, self._attended[group]), (kind, op, values.dtype, tuple(values.shape))
        expected = {rank for rank in group if rank in world.ranks or rank not in world.hosts}
        with world.changed:
            meeting = world.meetings.setdefault(key, _Meeting(agenda))
            if meeting.agenda != agenda:
                raise ProgramError(
                    f"rank {self.rank} is at {agenda} and others of its group at {meeting.agenda}"
                )
            meeting.parts[self.rank] = values
            world.waiting.add(self.rank)
            if is_last := meeting.parts.keys() == expected:
                del world.meetings[key]
                world.waiting -= expected
        if is_last:
            # Without the lock, so that other groups go on while this one waits for other processes.
            parts = processes.gather(f"{kind} ({op})", meeting.parts, group, world.hosts)
            meeting.results = dict(zip(group, fabric.combined(kind, op, parts), strict=True))
        with world.changed:
            if is_last:
                world.changed.notify_all()
            world.changed.wait_for(lambda: meeting.results or world.failure or world.waiting >= world.running)
            if meeting.results:
                return meeting.results[self.rank]
            if world.failure:
                raise _Abandoned
            absent = sorted(expected - meeting.parts.keys())
            raise ProgramError(
                f"rank {self.rank} waits at an {kind} that ranks {absent} never reach; "
                "every rank of a group must run, and run the same collectives"
            )

    def send(self, data: torch.Tensor, peer: int, channel: int) -> None:
        raise ProgramError("ranks that share a process exchange tensors only by collectives")


def run_on_threads(
    work: Callable[[int], _Result], ranks: range, hosts: Mapping[int, int] | None = None
) -> list[_Result]:
    """`work(rank)` for each rank, joined by one fabric. If one raises, all stop and its error is raised.

    The first rank runs on the calling thread. If the world goes on in other processes,
    `hosts` gives the process of each of its ranks.
    """
    world, results, grad = _World(ranks, hosts or {}), {}, torch.is_grad_enabled()

    def serve(rank: int) -> None:
        failure = None
        try:
            with fabric.joined(_Member(world, rank)), torch.set_grad_enabled(grad):
                results[rank] = work(rank)
        except BaseException as error:
            failure = error
        world.leave(rank, failure)

    others = [
        threading.Thread(target=contextvars.copy_context().run, args=(serve, rank)) for rank in ranks[1:]
    ]
    for thread in others:
        thread.start()
    serve(ranks[0])
    for thread in others:
        thread.join()
    if world.failure:
        raise world.failure
    return [results[rank] for rank in ranks]
