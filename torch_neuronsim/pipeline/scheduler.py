"""The order in which one rank runs the forward and backward passes of its microbatches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class PipelineTask:
    """`model_chunk` says which of the rank's stages is meant."""

    mb: int
    model_chunk: int = 0


class ForwardPreprocessTask(PipelineTask):
    """Receive activations."""


class ForwardStepTask(PipelineTask):
    pass


class ForwardPostprocessTask(PipelineTask):
    """Send activations."""


class BackwardPreprocessTask(PipelineTask):
    """Receive gradients."""


class BackwardStepTask(PipelineTask):
    pass


class BackwardPostprocessTask(PipelineTask):
    """Send gradients."""


@dataclass(frozen=True)
class ReduceGradsTask:
    """Sum the gradients of tied weights, and average all over the replicas."""


class Pass(NamedTuple):
    """One microbatch going through one stage, which is numbered over the whole pipeline."""

    is_backward: bool
    stage: int
    mb: int

    @property
    def following(self) -> "Pass":
        """The pass that takes what this one sends."""
        return self._replace(stage=self.stage + (-1 if self.is_backward else 1))

    @property
    def preceding(self) -> "Pass":
        return self._replace(stage=self.stage + (1 if self.is_backward else -1))

    def __str__(self) -> str:
        return f"{'backward' if self.is_backward else 'forward'} {self.mb} of stage {self.stage}"


_FORWARD = ForwardPreprocessTask, ForwardStepTask, ForwardPostprocessTask
_BACKWARD = BackwardPreprocessTask, BackwardStepTask, BackwardPostprocessTask


class PipeSchedule:
    """`stages` counts the pipeline's ranks, and `stage_id` is this one's place among them."""

    num_model_chunks = 1

    def __init__(self, num_microbatches: int, stages: int, stage_id: int) -> None:
        if num_microbatches < 1:
            raise ValueError(f"num_microbatches must be 1 or more, not {num_microbatches}")
        if not 0 <= stage_id < stages:
            raise ValueError(f"A pipeline of {stages} ranks has no rank {stage_id}")
        self.num_microbatches, self.stages, self.stage_id = num_microbatches, stages, stage_id

    def _passes(self) -> list[Pass]:
        raise NotImplementedError

    def steps(self) -> Iterator[list[PipelineTask | ReduceGradsTask]]:
        """A list for each pass: its receive, its work and its send."""
        for is_backward, stage, mb in (passes := self._passes()):
            yield [task(mb, stage // self.stages) for task in (_BACKWARD if is_backward else _FORWARD)]
        if passes[-1].is_backward:
            yield [ReduceGradsTask()]

    def __iter__(self) -> Iterator[list[PipelineTask | ReduceGradsTask]]:
        return self.steps()

    def _in_order(self, is_backward: bool) -> list[Pass]:
        """As many microbatches as there are ranks go through every chunk before the next ones start."""
        ranks, count = self.stages, self.num_microbatches
        chunks = range(self.num_model_chunks)[:: -1 if is_backward else 1]
        return [
            Pass(is_backward, chunk * ranks + self.stage_id, mb)
            for first in range(0, count, ranks)
            for chunk in chunks
            for mb in range(first, min(first + ranks, count))
        ]

    def _alternating(self, warm_up: int) -> list[Pass]:
        forwards, backwards = self._in_order(False), self._in_order(True)
        pairs = list(zip(forwards[warm_up:], backwards, strict=False))
        return [*forwards[:warm_up], *(each for pair in pairs for each in pair), *backwards[len(pairs) :]]


class InferenceSchedule(PipeSchedule):
    """The forwards alone."""

    def _passes(self) -> list[Pass]:
        return self._in_order(False)


class Train1F1BSchedule(PipeSchedule):
    """Enough forwards to fill the later ranks, then one forward and one backward in turn."""

    def _passes(self) -> list[Pass]:
        return self._alternating(self.stages - self.stage_id - 1)


class TrainInterleavedSchedule(PipeSchedule):
    """The same for ranks that each hold several short stages, so that the pipeline fills sooner."""

    def __init__(self, num_microbatches: int, num_model_chunks: int, stages: int, stage_id: int) -> None:
        super().__init__(num_microbatches, stages, stage_id)
        if num_microbatches % stages:
            raise ValueError(
                f"Interleaving needs num_microbatches ({num_microbatches}) to be a multiple of the "
                f"pipeline-parallel size ({stages})"
            )
        self.num_model_chunks = num_model_chunks

    def _passes(self) -> list[Pass]:
        ranks, chunks = self.stages, self.num_model_chunks
        if self.num_microbatches == ranks:
            return self._alternating(ranks * chunks)
        return self._alternating(2 * (ranks - self.stage_id - 1) + (chunks - 1) * ranks)


def training_passes(microbatches: int, chunks: int, ranks: int, rank: int) -> list[Pass]:
    if chunks == 1:
        return Train1F1BSchedule(microbatches, ranks, rank)._passes()
    return TrainInterleavedSchedule(microbatches, chunks, ranks, rank)._passes()


def inference_passes(microbatches: int, chunks: int, ranks: int, rank: int) -> list[Pass]:
    schedule = InferenceSchedule(microbatches, ranks, rank)
    schedule.num_model_chunks = chunks
    return schedule._passes()


__all__ = [name for name in dir() if name.endswith(("Task", "Schedule"))]
