"""One timeline over all the ranks of a pipeline, from what each pass cost on its own rank."""

from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..runtime.events import Note, Span
from .scheduler import Pass


class Cost(NamedTuple):
    """Work on one core. It leaves `saved_bytes` for its backward, and `grown_bytes` of new gradients for good."""

    busy_s: float
    send_s: float = 0.0
    working_bytes: int = 0
    saved_bytes: int = 0
    grown_bytes: int = 0
    sent_bytes: int = 0


class Ledger(NamedTuple):
    """One rank's step: its passes in order, the work after all ranks' passes, and what it holds at the start."""

    passes: Mapping[Pass, Cost]
    closing: Mapping[str, Cost] = {}
    weight_bytes: int = 0
    state_bytes: int = 0

    @property
    def busy_s(self) -> float:
        return sum(cost.busy_s for cost in self.passes.values())

    def hbm_at_peak(self, parcel_bytes: Mapping[Pass, int]) -> dict[str, int]:
        """`parcel_bytes` is what the buffers of sends and receives hold during each pass."""
        state, saved, peak = self.state_bytes, 0, (self.state_bytes, 0)
        for work, cost in (*self.passes.items(), *self.closing.items()):
            if isinstance(work, Pass) and work.is_backward:
                # What was saved for it is now a part of its working memory.
                saved -= self.passes[work._replace(is_backward=False)].saved_bytes
            parcels = parcel_bytes.get(work, 0) if isinstance(work, Pass) else 0
            during = state, saved + cost.working_bytes + parcels
            state, saved = state + cost.grown_bytes, saved + cost.saved_bytes
            peak = max(peak, during, (state, saved), key=sum)
        return {"weights": self.weight_bytes, "state": peak[0], "activations": peak[1], "scratch": 0}


class _Times(NamedTuple):
    """When the rank at `place` runs a pass, and when the parcel that it makes is under way."""

    place: int
    start_s: float
    end_s: float
    departure_s: float
    arrival_s: float


def play(ledgers: Sequence[Ledger], capacity_bytes: int) -> Note:
    """A pass starts when its core is free and its input has arrived. Sends queue, and overlap with compute."""
    times, spans = _times(ledgers), []
    for step, (place, start, end, departure, arrival) in times.items():
        spans.append(Span(f"pipeline rank {place}", str(step), start, end))
        if arrival > departure:
            spans.append(Span(f"pipeline rank {place} sends", str(step), departure, arrival))
    drained = max(span.end_s for span in spans)
    for place, ledger in enumerate(ledgers):
        now = drained
        for name, cost in ledger.closing.items():
            spans.append(Span(f"pipeline rank {place}", name, now, now := now + cost.busy_s))
    busy = sum(ledger.busy_s for ledger in ledgers)
    parcel_bytes = _parcel_bytes(ledgers, times)
    held = [ledger.hbm_at_peak(parcel_bytes) for ledger in ledgers]
    peaks = [sum(each.values()) for each in held]
    figures = {
        "step_time_s": max(span.end_s for span in spans),
        "pipeline_bubble_fraction": max(0.0, 1 - busy / (drained * len(ledgers))) if drained else 0.0,
        "rank_peak_hbm_bytes": peaks,
        "peak_hbm_bytes": max(peaks),
        "hbm_bytes": held[peaks.index(max(peaks))],
        "fits": max(peaks) <= capacity_bytes,
    }
    return Note(figures, sorted(spans, key=lambda span: (span.track, span.start_s)))


def _times(ledgers: Sequence[Ledger]) -> dict[Pass, _Times]:
    queues = [deque(ledger.passes.items()) for ledger in ledgers]
    awaited = {step.following for queue in queues for step, _ in queue}
    arrivals: dict[Pass, float] = {}
    cores, links = [0.0] * len(queues), [0.0] * len(queues)
    times: dict[Pass, _Times] = {}
    while any(queues):
        before = len(times)
        for place, queue in enumerate(queues):
            while queue and (queue[0][0] in arrivals or queue[0][0] not in awaited):
                step, cost = queue.popleft()
                start = max(cores[place], arrivals.get(step, 0.0))
                end = departure = arrival = cores[place] = start + cost.busy_s
                if cost.send_s:
                    departure = max(links[place], end)
                    arrival = links[place] = departure + cost.send_s
                times[step] = _Times(place, start, end, departure, arrival)
                arrivals[step.following] = arrival
        assert len(times) > before, "the ranks' schedules wait for each other"
    return times


def _parcel_bytes(ledgers: Sequence[Ledger], times: Mapping[Pass, _Times]) -> Counter[Pass]:
    """A parcel is on its sender until it has arrived, and on its receiver from its departure until it is taken."""
    orders, held = [list(ledger.passes) for ledger in ledgers], Counter[Pass]()

    def hold(place: int, since_s: float, until_s: float, nbytes: int) -> None:
        first = bisect_right(orders[place], since_s, key=lambda step: times[step].end_s)
        last = bisect_left(orders[place], until_s, key=lambda step: times[step].start_s)
        held.update(dict.fromkeys(orders[place][first:last], nbytes))

    for step, made in times.items():
        if nbytes := ledgers[made.place].passes[step].sent_bytes:
            taken = times[step.following]
            hold(made.place, made.end_s, made.arrival_s, nbytes)
            hold(taken.place, made.departure_s, taken.start_s, nbytes)
    return held
