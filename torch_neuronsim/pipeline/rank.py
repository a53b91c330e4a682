"""One rank's share of a pipeline, and its walk through a schedule."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..distributed import channels, processes
from ..extensions.toolchain import load_toolchain
from ..machine.targets import Target
from ..parallel import core, grads
from ..parallel.grid import grid
from ..runtime import events
from . import batches, timeline, wire
from .meter import Meter
from .scheduler import Pass
from .stages import Partition, Stage
from .ties import Ties
from .wire import Parcel, Route
from .worker import Worker, accumulating

_FORWARD, _BACKWARD, _LEDGERS = range(3)


class Rank:
    """Stage `s` belongs to the rank at place `s % size` of its pipeline."""

    def __init__(self, partition: Partition, averages: bool) -> None:
        self.partition, self._averages = partition, averages
        self.rank, self._pipelines = grid().rank, grid().axes["pipeline"]
        self.peers, self.place = self._pipelines.members(self.rank), self._pipelines.place(self.rank)
        indices = range(self.place, len(partition), len(self.peers))
        self.stages = nn.ModuleList(Stage(partition, index) for index in indices)

    @functools.cached_property
    def ties(self) -> Ties:
        """Found when first asked for, once the weights have storage."""
        return Ties(self.partition, self._pipelines, self.place)

    @property
    def target(self) -> Target:
        return load_toolchain(core.current_options()).target

    def route_of(self, step: Pass) -> Route:
        sender, receiver = (self.peers[each.stage % len(self.peers)] for each in (step, step.following))
        return Route(sender, receiver, _BACKWARD if step.is_backward else _FORWARD)

    def worker(self, batch: Mapping[str, Any], microbatches: int, training: bool, only_loss: bool) -> Worker:
        """Checks all that any rank could refuse, so that they all do."""
        parts = batches.split(batch, self.partition.input_names, microbatches)
        self.partition.piece(len(self.partition) - 1, training, only_loss)
        self.stages.train(training)
        return Worker(self.stages, len(self.partition), parts, only_loss)  # type: ignore[arg-type]

    def meter(self) -> Meter:
        return Meter(self.stages, self.target, self.route_of)

    def reduce_gradients(self) -> None:
        with torch.autocast("cpu", enabled=False):
            self.ties.sum_gradients()
            if self._averages:
                grads.average_gradients(self.stages.parameters())

    def run(self, passes: Sequence[Pass], worker: Worker) -> None:
        """If any rank of the pipeline has a profile open, all are metered, and the profile hears of the whole."""
        trains = passes[-1].is_backward
        meter = self.meter() if self._agree(trains, len(worker.microbatches)) else None
        target, own = self.target, dict[Pass, Parcel]()
        # The tied gradients of earlier steps are sums already.
        with accumulating(self.ties.groups if trains else ()):
            for step in passes:
                run = functools.partial(worker.run, step, self._input_of(step, own))
                if parcel := meter.measure_pass(step, run) if meter else run():
                    if len(self.peers) == 1:
                        own[step.following] = parcel
                    else:
                        wire.send(parcel, self.route_of(step), target)
            channels.settle()
            if trains and meter:
                meter.measure_closing("reduce gradients", self.reduce_gradients)
            elif trains:
                self.reduce_gradients()
        if meter:
            ledgers = self._gather(meter.ledger())
            events.announce(lambda: timeline.play(ledgers, target.hbm_capacity(alone=False)))

    def _input_of(self, step: Pass, own: dict[Pass, Parcel]) -> Parcel | None:
        """`own` has what a lone rank's stages hand to each other."""
        if len(self.peers) == 1 or not 0 <= step.preceding.stage < len(self.partition):
            return own.pop(step, None)
        return wire.receive(self.route_of(step.preceding), f"the input of {step}")

    def _agree(self, trains: bool, microbatches: int) -> bool:
        """Ranks that differ in what they are about to run all raise here. Says whether any has a profile open."""
        if len(self.peers) == 1:
            return events.is_heard()
        if not processes.are_joined():
            raise RuntimeError(
                f"A pipeline of {len(self.peers)} ranks needs as many processes. Start the script with torchrun, "
                "or use estimate_step() for its time and memory."
            )
        agenda = (
            f"run_{'train' if trains else 'eval'} ({microbatches} microbatches, cut at {self.partition.cuts})"
        )
        return any(processes.gather(agenda, {self.rank: torch.tensor(events.is_heard())}, self.peers))

    def _gather(self, own: timeline.Ledger) -> list[timeline.Ledger]:
        for peer in set(self.peers) - {self.rank}:
            wire.send(Parcel.of(own), Route(self.rank, peer, _LEDGERS), self.target)
        ledgers = [
            own
            if peer == self.rank
            else wire.receive(Route(peer, self.rank, _LEDGERS), "its profile").opened()
            for peer in self.peers
        ]
        channels.settle()
        return ledgers
