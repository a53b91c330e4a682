"""One timeline over all the ranks of a pipeline, from what each pass cost on its own rank."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ..runtime.events import Note, Span
from .scheduler import Pass


class Cost(NamedTuple):
    """Work on one core. It takes over `freed_bytes` of what the rank holds, and leaves `kept_bytes` behind."""

    busy_s: float
    send_s: float
    working_bytes: int
    freed_bytes: int
    kept_bytes: int


class Ledger(NamedTuple):
    """One rank's step: what it holds at the start, its passes in order, and the work after all ranks' passes."""

    held_bytes: int
    passes: list[tuple[Pass, Cost]]
    closing: list[tuple[str, Cost]]

    @property
    def peak_bytes(self) -> int:
        held = peak = self.held_bytes
        for _, cost in (*self.passes, *self.closing):
            held -= cost.freed_bytes
            peak = max(peak, held + max(cost.working_bytes, cost.kept_bytes))
            held += cost.kept_bytes
        return peak


def play(ledgers: Sequence[Ledger], capacity_bytes: int) -> Note:
    """A pass starts when its core is free and its input has arrived. Sends queue, and overlap with compute."""
    spans = _passes(ledgers)
    drained = max(span.end_s for span in spans)
    for place, ledger in enumerate(ledgers):
        now = drained
        for name, cost in ledger.closing:
            spans.append(Span(f"pipeline rank {place}", name, now, now := now + cost.busy_s))
    busy = sum(cost.busy_s for ledger in ledgers for _, cost in ledger.passes)
    peaks = [ledger.peak_bytes for ledger in ledgers]
    figures = {
        "step_time_s": max(span.end_s for span in spans),
        "pipeline_bubble_fraction": max(0.0, 1 - busy / (drained * len(ledgers))) if drained else 0.0,
        "rank_peak_hbm_bytes": peaks,
        "peak_hbm_bytes": max(peaks),
        "fits": max(peaks) <= capacity_bytes,
    }
    return Note(figures, sorted(spans, key=lambda span: (span.track, span.start_s)))


def _passes(ledgers: Sequence[Ledger]) -> list[Span]:
    queues = [deque(ledger.passes) for ledger in ledgers]
    awaited = {step.following for queue in queues for step, _ in queue}
    arrivals: dict[Pass, float] = {}
    cores, links = [0.0] * len(queues), [0.0] * len(queues)
    spans = []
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
