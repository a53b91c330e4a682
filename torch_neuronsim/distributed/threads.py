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
class _Rendezvous:
    """One collective of one group."""

    signature: Hashable
    parts: dict[int, torch.Tensor] = field(default_factory=dict)
    results: dict[int, torch.Tensor] = field(default_factory=dict)


class _World:
    def __init__(self, ranks: range, hosts: Mapping[int, int]) -> None:
        self.ranks, self.hosts = ranks, hosts
        self.changed = threading.Condition()
        self.running = set(ranks)
        self.failure: BaseException | None = None
        self.open_collectives: dict[Hashable, _Rendezvous] = {}
        self.waiting: set[int] = set()

    def leave(self, rank: int, failure: BaseException | None) -> None:
        with self.changed:
            self.running.discard(rank)
            self.failure = self.failure or failure
            self.changed.notify_all()


class _ThreadFabric:
    def __init__(self, world: _World, rank: int) -> None:
        self.rank, self._world = rank, world
        self._collective_counts: Counter[tuple[int, ...]] = Counter()

    def exchange(self, kind: str, op: str, values: torch.Tensor, groups: fabric.Groups) -> torch.Tensor:
        world, group = self._world, fabric.own_group(groups)
        self._collective_counts[group] += 1
        key, signature = (
            (group, self._collective_counts[group]),
            (kind, op, values.dtype, tuple(values.shape)),
        )
        expected = {rank for rank in group if rank in world.ranks or rank not in world.hosts}
        with world.changed:
            rendezvous = world.open_collectives.setdefault(key, _Rendezvous(signature))
            if rendezvous.signature != signature:
                raise ProgramError(
                    f"rank {self.rank} is at {signature} and others of its group at {rendezvous.signature}"
                )
            rendezvous.parts[self.rank] = values
            world.waiting.add(self.rank)
            if is_last := rendezvous.parts.keys() == expected:
                del world.open_collectives[key]
                world.waiting -= expected
        if is_last:
            # Without the lock, so that other groups go on while this one waits for other processes.
            parts = processes.gather(f"{kind} ({op})", rendezvous.parts, group, world.hosts)
            rendezvous.results = dict(zip(group, fabric.combined(kind, op, parts), strict=True))
        with world.changed:
            if is_last:
                world.changed.notify_all()
            world.changed.wait_for(
                lambda: rendezvous.results or world.failure or world.waiting >= world.running
            )
            if rendezvous.results:
                return rendezvous.results[self.rank]
            if world.failure:
                raise _Abandoned
            absent = sorted(expected - rendezvous.parts.keys())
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
            with fabric.joined(_ThreadFabric(world, rank)), torch.set_grad_enabled(grad):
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
