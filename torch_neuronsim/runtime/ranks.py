"""Runs several ranks in this process, and puts them on one timeline."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import TypeVar

from ..distributed import timeline
from ..distributed.threads import run_on_threads
from . import events
from .latency import rank_steps

_Result = TypeVar("_Result")


def run_ranks(
    work: Callable[[int], _Result], ranks: range, hosts: Mapping[int, int] | None = None
) -> list[_Result]:
    """`work(rank)` for each rank. Profiles get the first rank's events, and its waits for the others."""
    if not events.subscribers() or len(ranks) == 1:
        with events.muted() if len(ranks) > 1 else nullcontext():
            return run_on_threads(work, ranks, hosts)
    logs: dict[int, events.Log] = {}

    def record(rank: int) -> _Result:
        with events.recording(exclusive=rank != ranks[0]) as logs[rank]:
            return work(rank)

    results = run_on_threads(record, ranks, hosts)
    # Ranks that run the same programs never wait for each other.
    if len({_programs(log) for log in logs.values()}) > 1:
        schedule = timeline.simulate({rank: rank_steps(logs[rank], rank) for rank in ranks})
        events.emit(events.WorldRun(schedule, ranks[0], {rank: f"rank {rank}" for rank in ranks}))
    return results


def _programs(log: Sequence[events.Event]) -> tuple[object, ...]:
    """Ranks that were compiled apart share their kernels."""
    runs = (event for event in log if isinstance(event, events.ProgramRun))
    return tuple((run.decisions, *(launch.body for launch in run.program.launches)) for run in runs)
