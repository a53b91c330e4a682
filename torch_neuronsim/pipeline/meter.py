"""Reads the cost of each piece of a rank's step off the programs that it ran."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from ..compiler.plan import Role
from ..machine.targets import Target
from ..reports.memory import footprint
from ..reports.recording import profile_of
from ..runtime import events
from ..simulator.timing.timeline import simulate
from .scheduler import Pass
from .timeline import Cost, Ledger
from .wire import Form, Parcel, Route


class Reading(NamedTuple):
    cost: Cost
    heard: list[events.Event]


class Meter:
    """The weights and gradients of `stages` stay in HBM, and so does whatever autograd saves, until its backward."""

    def __init__(self, stages: nn.Module, target: Target, route_of: Callable[[Pass], Route]) -> None:
        self._stages, self.target, self._route_of = stages, target, route_of
        self._weight_bytes = sum(storages([*stages.parameters(), *stages.buffers()]).values())
        self.state_bytes = sum(self._resident().values()) - self._weight_bytes
        self.passes: dict[Pass, Reading] = {}
        self.closing: dict[str, Reading] = {}

    def measure_pass(self, step: Pass, run: Callable[[], Parcel | None]) -> Parcel | None:
        parcel, (cost, heard) = self.measure(run)
        cost = cost._replace(sent_bytes=sum(form.nbytes for form in parcel.forms) if parcel else 0)
        if parcel and (route := self._route_of(step)).sender != route.receiver:
            cost = cost._replace(
                send_s=simulate(parcel.program(route), self.target).launch_ends_ps[-1] * 1e-12
            )
        self.passes[step] = Reading(cost, heard)
        return parcel

    def measure_closing(self, name: str, run: Callable[[], object]) -> None:
        _, reading = self.measure(run)
        if reading.cost.busy_s:
            self.closing[name] = reading

    def ledger(self) -> Ledger:
        passes = {step: each.cost for step, each in self.passes.items()}
        closing = {name: each.cost for name, each in self.closing.items()}
        return Ledger(passes, closing, self._weight_bytes, self.state_bytes)

    def measure(self, run: Callable[[], Any], state: Sequence[Tensor] = ()) -> tuple[Any, Reading]:
        """`state` is what else stays in HBM, and so is no working memory."""
        before, heard, saved = self._resident(), list[events.Event](), dict[int, int]()
        resident = before | storages(state)

        def note(tensor: Tensor) -> Tensor:
            storage = _torch.storage_identity(tensor)
            saved[storage] = max(saved.get(storage, 0), Form.of(tensor).nbytes)
            return tensor.detach()

        with events.listening(heard.append), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            result = run()
        heard = [_on_device(x, resident) if isinstance(x, events.ProgramRun) else x for x in heard]
        working = footprint(heard)
        cost = Cost(
            profile_of(heard).summary()["latency_s"],
            working_bytes=sum(working.values()) - working[Role.WEIGHT],
            saved_bytes=sum(nbytes for storage, nbytes in saved.items() if storage not in before),
            grown_bytes=sum(self._resident().values()) - sum(before.values()),
        )
        return result, Reading(cost, heard)

    def _resident(self) -> dict[int, int]:
        parameters = list(self._stages.parameters())
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        return storages([*parameters, *gradients, *self._stages.buffers()])


def storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    """The bytes of each allocation under these tensors."""
    return {_torch.storage_identity(x): x.untyped_storage().nbytes() for x in tensors}


def _on_device(run: events.ProgramRun, resident: dict[int, int]) -> events.ProgramRun:
    """A graph cannot know that its inputs and results stay in HBM, or which of them the rank holds in any case."""
    inputs = {
        buffer: (Role.WEIGHT if identity[0] in resident else Role.ACTIVATION, identity)  # type: ignore[index]
        for buffer, (_, identity) in run.inputs.items()
    }
    return run if run.is_load else run._replace(inputs=inputs, transferred_bytes=0)
