"""One timeline over all the ranks of a pipeline, from what each pass cost on its own rank."""

from collections import deque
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


class Ledger(NamedTuple):
    """One rank's step: its passes in order, the work after all ranks' passes, and what it holds at the start."""

    passes: Mapping[Pass, Cost]
    closing: Mapping[str, Cost] = {}
    weight_bytes: int = 0
    state_bytes: int = 0

    @property
    def busy_s(self) -> float:
        return sum(cost.busy_s for cost in self.passes.values())

    def hbm_at_peak(self) -> dict[str, int]:
        state, saved, peak = self.state_bytes, 0, (self.state_bytes, 0)
        for work, cost in (*self.passes.items(), *self.closing.items()):
            if isinstance(work, Pass) and work.is_backward:
                # What was saved for it is now a part of its working memory.
                saved -= self.passes[work._replace(is_backward=False)].saved_bytes
            during = state, saved + cost.working_bytes
            state, saved = state + cost.grown_bytes, saved + cost.saved_bytes
            peak = max(peak, during, (state, saved), key=sum)
        return {"weights": self.weight_bytes, "state": peak[0], "activations": peak[1], "scratch": 0}


def play(ledgers: Sequence[Ledger], capacity_bytes: int) -> Note:
    """A pass starts when its core is free and its input has arrived. Sends queue, and overlap with compute."""
    spans = _passes(ledgers)
    drained = max(span.end_s for span in spans)
    for place, ledger in enumerate(ledgers):
        now = drained
        for name, cost in ledger.closing.items():
            spans.append(Span(f"pipeline rank {place}", name, now, now := now + cost.busy_s))
    busy = sum(ledger.busy_s for ledger in ledgers)
    held = [ledger.hbm_at_peak() for ledger in ledgers]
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


def _passes(ledgers: Sequence[Ledger]) -> list[Span]:
    queues = [deque(ledger.passes.items()) for ledger in ledgers]
    awaited = {step.following for queue in queues for step, _ in queue}
    arrivals: dict[Pass, float] = {}
    cores, links = [0.0] * len(queues), [0.0] * len(queues)
    spans: list[Span] = []
    while any(queues):
        before = len(spans)
        for place, queue in enumerate(queues):
            while queue and (queue[0][0] in arrivals or queue[0][0] not in awaited):
                step, cost = queue.popleft()
                start = max(cores[place], arrivals.get(step, 0.0))
                arrival = cores[place] = start + cost.busy_s
                spans.append(Span(f"pipeline rank {place}", str(step), start, arrival))
                if cost.send_s:
                    start = max(links[place], arrival)
                    arrival = links[place] = start + cost.send_s
                    spans.append(Span(f"pipeline rank {place} sends", str(step), start, arrival))
                arrivals[step.following] = arrival
        assert len(spans) > before, "the ranks' schedules wait for each other"
    return spans
