"""Hears what the runtime announces, and works out each part of the record when it is first asked for."""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from ..compiler.plan import Plan
from ..frontend.dynamo import recompiles
from ..machine.costs import picoseconds
from ..machine.program import Program
from ..machine.targets import Target
from ..reports.memory import Occupancy
from ..runtime import events
from ..simulator.timing.advice import advise
from ..simulator.timing.block import Usage
from ..simulator.timing.timeline import Timing, simulate
from . import describe, record
from .breakdown import bound_by, figures
from .profile import Profile

_timings: weakref.WeakKeyDictionary[Program, Timing] = weakref.WeakKeyDictionary()


@contextmanager
def profile() -> Iterator[Profile]:
    """Record every simulated run inside the block."""
    recording = Recording()
    with events.listening(recording.hear):
        yield Profile(recording)


def profile_of(heard: Iterable[events.Event]) -> Profile:
    recording = Recording()
    for event in heard:
        recording.hear(event)
    return Profile(recording)


def _timing(run: events.ProgramRun) -> Timing:
    if run.program not in _timings:
        _timings[run.program] = simulate(run.program, run.target)
    return _timings[run.program]


class Recording:
    """It has the attributes of a `Record`. Hearing an event times nothing, so it costs a run almost nothing."""

    def __init__(self) -> None:
        self._programs: dict[Program, tuple[int, events.ProgramRun]] = {}
        self._runs: list[record.Run] = []
        self._loads: dict[Hashable, events.ProgramRun] = {}
        self._plans: Counter[Plan] = Counter()
        self._occupancy = Occupancy()
        self._figures: dict[str, Any] = {}
        self._spans: list[record.Span] = []
        self._spans_end_ps = 0

    def hear(self, event: events.Event) -> None:
        for outdated in ("ledger", "timeline"):
            vars(self).pop(outdated, None)
        if isinstance(event, events.PlanRun):
            self._plans[event.plan] += 1
        elif isinstance(event, events.Note):
            self._note(event)
        elif event.is_load:
            self._loads[event.program, tuple(event.inputs.values())] = event
        else:
            number, _ = self._programs.setdefault(event.program, (len(self._programs), event))
            self._runs.append(describe.run(number, event))
            self._occupancy.add(event)

    def _note(self, note: events.Note) -> None:
        self._figures |= note.figures
        origin = self._spans_end_ps
        for track, name, start_s, end_s in note.spans:
            start, end = origin + picoseconds(start_s * 1e9), origin + picoseconds(end_s * 1e9)
            self._spans.append(record.Span(track, name, start, end - start))
            self._spans_end_ps = max(self._spans_end_ps, end)

    @property
    def _distinct(self) -> list[events.ProgramRun]:
        return [run for _, run in self._programs.values()]

    @property
    def _targets(self) -> list[Target]:
        return list(dict.fromkeys(run.target for run in self._distinct))

    @property
    def summary(self) -> dict[str, Any]:
        usage, device_ps, start_up_ps, kernels = Usage(), 0, 0, 0
        repeats, targets = Counter(run.program for run in self._runs), self._targets
        for number, run in self._programs.values():
            timing, times = _timing(run), repeats[number]
            usage.add(timing.usage, times)
            device_ps += times * timing.device_ps
            start_up_ps += times * picoseconds(run.target.start_ns)
            kernels += times * len(run.program.launches)
        launch_ps, transfer_ps = (
            sum(x.launch_ps for x in self._runs),
            sum(x.send_ps + x.fetch_ps for x in self._runs),
        )
        work, cores = usage.work, max((target.cores for target in targets), default=1)
        hbm = self._occupancy.bytes_at_peak()
        capacity = min((target.hbm_capacity(alone=not work.collective_ps) for target in targets), default=0)
        host_ops: Counter[str] = Counter()
        for fallback in self._fallbacks():
            host_ops[fallback.op] += fallback.calls
        totals = record.Totals(
            **figures(work, device_ps, cores),
            target=", ".join(dict.fromkeys(target.name for target in targets)),
            latency_s=(device_ps + launch_ps + transfer_ps) * 1e-12,
            load_time_s=sum(_timing(load).device_ps for load in self._loads.values()) * 1e-12,
            bound_by=bound_by(work, device_ps - start_up_ps, cores, launch_ps + start_up_ps, transfer_ps),
            kernels=kernels,
            collective_time_s=work.collective_ps * 1e-12,
            peak_hbm_bytes=sum(hbm.values()),
            hbm_bytes=hbm,
            hbm_capacity_bytes=capacity,
            peak_sbuf_bytes=usage.peak_sbuf_bytes,
            fits=sum(hbm.values()) <= capacity,
            host_ops=dict(host_ops),
        )
        return totals._asdict() | self._figures

    @cached_property
    def ledger(self) -> record.Ledger:
        kernels = describe.Kernels()
        programs = [
            describe.program(run, _timing(run), self._occupancy.levels(run.program), kernels)
            for run in self._distinct
        ]
        causes = (cause for history in recompiles.histories(self._plans) for cause in history.recompiles)
        return record.Ledger(
            list(map(describe.chip, self._targets)),
            kernels.listed,
            programs,
            list(self._runs),
            self._occupancy.tensors_at_peak(),
            self._fallbacks(),
            [record.Recompile(*cause) for cause in causes],
            list(self._spans),
            self._advice(),
        )

    def _advice(self) -> list[record.Advice]:
        repeats = Counter(run.program for run in self._runs)
        found = (
            record.Advice("{}:{}".format(*each.site), each.kind, repeats[number] * each.wasted_ps, each.text)
            for number, run in self._programs.values()
            for each in advise(run.program, run.target)
        )
        return sorted(found, key=lambda each: -each.wasted_ps)

    @cached_property
    def timeline(self) -> record.Timeline:
        return describe.timeline(self._distinct)

    def _fallbacks(self) -> list[record.Fallback]:
        calls: Counter[tuple[str, str, str]] = Counter()
        for plan, times in self._plans.items():
            for fallback in plan.fallbacks:
                calls[fallback] += times
        return [record.Fallback(*fallback, times) for fallback, times in calls.items()]
