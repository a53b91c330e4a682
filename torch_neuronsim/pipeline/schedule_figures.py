"""A pipeline's step on the timeline of all ranks, with the figures that only a pipeline has."""

from collections.abc import Mapping, Sequence

from ..distributed import timeline
from ..runtime import events

# The phases that follow a rank's passes.
REDUCTION, UPDATE = "reduce gradients", "optimizer"


def scheduled(steps: Mapping[int, Sequence[timeline.Step]], own: int) -> list[events.Event]:
    """`steps` has those of each rank of one pipeline, in its order. The events end the log of the rank `own`."""
    schedule = timeline.simulate(steps)
    ranks = schedule.ranks.values()
    passes = [span for rank in ranks for span in rank.work if span.phase not in (REDUCTION, UPDATE)]
    drained_ps = max((span.end_ps for span in passes), default=0)
    busy_ps = sum(span.end_ps - span.start_ps for span in passes)
    figures = {
        "step_time_s": schedule.end_ps * 1e-12,
        "pipeline_bubble_fraction": 1 - busy_ps / (drained_ps * len(ranks)) if drained_ps else 0.0,
        "rank_peak_hbm_bytes": [sum(rank.hbm_bytes.values()) for rank in ranks],
    }
    tracks = {rank: f"pipeline rank {place}" for place, rank in enumerate(steps)}
    return [events.WorldRun(schedule, own, tracks), events.Annotation(figures)]
