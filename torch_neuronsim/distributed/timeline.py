"""One timeline for all ranks. Each takes its steps in order, and waits for others at collectives and receives.

A rank that is left out is taken to equal the ones that it meets, so a large world costs what its distinct ranks do.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..machine.errors import ProgramError


class Compute(NamedTuple):
    """Work on the rank's core, with the most HBM that the rank holds meanwhile, by kind."""

    phase: str
    time_ps: int
    hbm_bytes: Mapping[str, int] = {}


class Collective(NamedTuple):
    """The start of a collective, whose own time is in the work that follows."""

    group: tuple[int, ...]


class Send(NamedTuple):
    """Sends queue on the rank's link, and overlap with its work."""

    phase: str
    peer: int
    channel: int
    time_ps: int
    nbytes: int = 0


class Receive(NamedTuple):
    peer: int
    channel: int


Step = Compute | Collective | Send | Receive


class Span(NamedTuple):
    phase: str
    start_ps: int
    end_ps: int


class RankSchedule(NamedTuple):
    """When a rank works and sends, for how long it works, and its HBM at the fullest moment."""

    work: list[Span]
    sends: list[Span]
    busy_ps: int
    hbm_bytes: dict[str, int]


class Schedule(NamedTuple):
    ranks: dict[int, RankSchedule]

    @property
    def end_ps(self) -> int:
        return max(
            (span.end_ps for rank in self.ranks.values() for span in rank.work + rank.sends), default=0
        )


class _Message(NamedTuple):
    departure_ps: int
    arrival_ps: int
    nbytes: int


class _Rank:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = deque(steps)
        self.now_ps = self.link_free_ps = 0
        self.work: list[tuple[Span, Compute]] = []
        self.sends: list[Span] = []
        # A message is in its sender's HBM until it has arrived, and in its receiver's from its departure.
        self.buffers: list[_Message] = []

    def schedule(self) -> RankSchedule:
        in_flight = [0] * len(self.work)
        for since, until, nbytes in self.buffers:
            first = bisect_right(self.work, since, key=lambda each: each[0].end_ps)
            for number in range(first, bisect_left(self.work, until, key=lambda each: each[0].start_ps)):
                in_flight[number] += nbytes
        levels = (
            {**step.hbm_bytes, "activations": step.hbm_bytes.get("activations", 0) + nbytes}
            for (_, step), nbytes in zip(self.work, in_flight, strict=True)
        )
        return RankSchedule(
            list(_joined(span for span, _ in self.work)),
            self.sends,
            sum(step.time_ps for _, step in self.work),
            max(levels, key=lambda level: sum(level.values()), default={}),
        )


def simulate(steps: Mapping[int, Sequence[Step]]) -> Schedule:
    ranks = {number: _Rank(own) for number, own in steps.items()}
    messages: dict[tuple[int, int, int], deque[_Message]] = defaultdict(deque)

    def advance(number: int, rank: _Rank) -> bool:
        """Take the rank's next step, unless it must wait for a rank that is not there yet."""
        match step := rank.steps[0]:
            case Compute(phase, time_ps):
                rank.work.append((Span(phase, rank.now_ps, rank.now_ps + time_ps), step))
                rank.now_ps += time_ps
            case Send(phase, peer, channel, time_ps, nbytes):
                departure = max(rank.link_free_ps, rank.now_ps)
                rank.link_free_ps = departure + time_ps
                rank.sends += [Span(phase, departure, rank.link_free_ps)] * (time_ps > 0)
                rank.buffers.append(_Message(rank.now_ps, rank.link_free_ps, nbytes))
                messages[number, peer, channel].append(_Message(departure, rank.link_free_ps, nbytes))
            case Receive(peer, channel):
                if not messages[peer, number, channel]:
                    return False
                departure, arrival, nbytes = messages[peer, number, channel].popleft()
                rank.now_ps = max(rank.now_ps, arrival)
                rank.buffers.append(_Message(departure, rank.now_ps, nbytes))
            case Collective(group):
                others = [ranks[member] for member in ranks.keys() - {number} if member in group]
                if not all(other.steps and other.steps[0] == step for other in others):
                    return False
                rank.now_ps = max(each.now_ps for each in (rank, *others))
                for other in others:
                    other.now_ps = rank.now_ps
                    other.steps.popleft()
        rank.steps.popleft()
        return True

    while waiting := [number for number, rank in ranks.items() if rank.steps]:
        left = sum(len(rank.steps) for rank in ranks.values())
        for number in waiting:
            while ranks[number].steps and advance(number, ranks[number]):
                pass
        if left == sum(len(rank.steps) for rank in ranks.values()):
            raise ProgramError(
                f"ranks {waiting} wait for each other; each must run the same collectives in order"
            )
    return Schedule({number: rank.schedule() for number, rank in ranks.items()})


def _joined(spans: Iterator[Span]) -> Iterator[Span]:
    """One span for each unbroken stretch of a phase."""
    last = next(spans, None)
    for span in spans:
        assert last is not None
        if (span.phase, span.start_ps) == (last.phase, last.end_ps):
            last = last._replace(end_ps=span.end_ps)
        else:
            yield last
            last = span
    yield from filter(None, [last])
