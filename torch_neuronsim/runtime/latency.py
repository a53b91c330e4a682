"""The time of each program run in a log: on the core, and for the host's launch and transfers."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from ..distributed import timeline
from ..lru import LRUCache
from ..machine.costs import picoseconds
from ..machine.isa.collective import Collective
from ..machine.program import Program
from ..simulator.timing.timeline import Decisions, Timing, simulate
from . import events
from .occupancy import Occupancy

_timings: weakref.WeakKeyDictionary[Program, LRUCache[Decisions, Timing]] = weakref.WeakKeyDictionary()
_TIMINGS_A_PROGRAM = 256


def timing_of(run: events.ProgramRun | events.LoadRun | events.SendRun) -> Timing:
    decisions = getattr(run, "decisions", None)
    if run.program not in _timings:
        _timings[run.program] = LRUCache(_TIMINGS_A_PROGRAM)
    return _timings[run.program].get(decisions, lambda: simulate(run.program, run.target, decisions))


@dataclass
class HostTime:
    upload_ps: int
    launch_ps: int
    download_ps: int = 0


def host_times(log: Sequence[events.Event]) -> list[HostTime]:
    """One for each program run."""
    times: list[HostTime] = []
    downloads: dict[Hashable, tuple[HostTime, int]] = {}
    uploaded, bytes_per_ns = 0, 1.0
    for event in log:
        if isinstance(event, events.Upload):
            uploaded += event.nbytes
        elif isinstance(event, events.ProgramRun):
            bytes_per_ns = event.target.host_bytes_per_ns
            times.append(HostTime(picoseconds(uploaded / bytes_per_ns), picoseconds(event.target.launch_ns)))
            uploaded = 0
        elif isinstance(event, events.Download) and event.nbytes and times:
            downloads[event.key] = times[-1], picoseconds(event.nbytes / bytes_per_ns)
            times[-1].download_ps += downloads[event.key][1]
        elif isinstance(event, events.Download) and event.key in downloads:
            charged, time_ps = downloads.pop(event.key)
            charged.download_ps -= time_ps
    return times


def rank_steps(log: Sequence[events.Event], rank: int) -> list[timeline.Step]:
    """One rank's log, as its steps on the timeline of all ranks."""
    occupancy, runs = Occupancy(log), enumerate(host_times(log))
    steps: list[timeline.Step] = []
    phase = ""
    for event in log:
        match event:
            case events.Phase(name):
                phase = name
            case events.Receive(peer, channel):
                steps.append(timeline.Receive(peer, channel))
            case events.SendRun(program, _, peer, channel):
                nbytes = sum(buffer.nbytes for buffer in program.buffers)
                steps.append(timeline.Send(phase, peer, channel, timing_of(event).launch_ends_ps[-1], nbytes))
            case events.ProgramRun():
                number, host = next(runs)
                held, timing = occupancy.peak_of(number), timing_of(event)
                start_ps = host.upload_ps + host.launch_ps + picoseconds(event.target.start_ns)
                done_ps = -start_ps
                for at_ps, group in _collectives(event, rank):
                    steps += [timeline.Compute(phase, at_ps - done_ps, held), timeline.Collective(group)]
                    done_ps = at_ps
                end_ps = max(timing.launch_ends_ps, default=0) + host.download_ps
                steps.append(timeline.Compute(phase, end_ps - done_ps, held))
    return steps


def _collectives(run: events.ProgramRun, rank: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """When the rank reaches each collective of the program, and its group there."""
    timing = timing_of(run)
    for start_ps, number in zip([0, *timing.launch_ends_ps], timing.launches, strict=False):
        for block in run.program.launches[number].body.blocks:
            if block.is_collective and isinstance(collective := block.instructions[0], Collective):
                yield from ((start_ps, group) for group in collective.groups if rank in group)
