"""Runs several ranks in this process."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TypeVar

from ..distributed.threads import run_on_threads
from . import events

_Result = TypeVar("_Result")


def run_ranks(
    work: Callable[[int], _Result], ranks: range, hosts: Mapping[int, int] | None = None
) -> list[_Result]:
    def run(rank: int) -> _Result:
        with nullcontext() if rank == ranks[0] else events.muted():
            return work(rank)

    return run_on_threads(run, ranks, hosts)
