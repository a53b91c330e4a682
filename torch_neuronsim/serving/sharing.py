"""How the buckets of a model share one core's HBM: one layout of each weight, and a check that all fits."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from .._torch import FakeTensorMode
from ..aot import Executable, Spec
from ..compiler.context import Place
from ..reports.profile import Profile
from ..runtime import events


def rearranged_weights(executable: Executable) -> set[str]:
    """The weights from which the load program makes a packed, cast or folded copy."""
    plans = (event.plan for event in executable._dry_run if isinstance(event, events.PlanRun))
    loads = (region for plan in plans for region in plan.regions if region.place is Place.LOAD)
    slots = {slot for region in loads for made in region.outputs for slot in region.tensors[made].made_from}
    return {spec.name for slot, spec in enumerate(executable.captured.weights) if slot in slots}


def weights_read_as_stored(executable: Executable) -> set[str]:
    return {spec.name for spec in executable.captured.weights} - rearranged_weights(executable)


def sharing(executable: Executable, as_stored: Collection[str]) -> Executable:
    """The executable, compiled again if it would keep a copy of its own of one of these tensors."""
    if not as_stored or rearranged_weights(executable).isdisjoint(as_stored):
        return executable
    return Executable(executable.captured, executable.options, shared={*executable.shared, *as_stored})


def check_fit(executables: Sequence[Executable], state: Iterable[Spec]) -> None:
    """All weights and state stay loaded, and one bucket runs at a time."""
    footprints = [executable.footprint() for executable in executables]
    together = dict(footprints[0] if len(executables) == 1 else _footprint_of_all(executables))
    together["state"] = sum(torch.Size(spec.shape).numel() * spec.dtype.itemsize for spec in state)
    min(executables, key=lambda executable: executable.target.rank_hbm_bytes).check_fits(together)


def _footprint_of_all(executables: Sequence[Executable]) -> Mapping[str, int]:
    def fake(spec: Spec) -> torch.Tensor:
        return torch.empty(spec.shape, dtype=spec.dtype, device="cpu")

    heard: list[events.Event] = []
    made: dict[Spec, torch.Tensor] = {}
    with FakeTensorMode(allow_non_fake_inputs=True), events.muted(heard.append):
        for executable in executables:
            graph = executable.captured
            held = {spec.name: made.setdefault(spec, fake(spec)) for spec in graph.weights + graph.state}
            executable.run(held, {}, [fake(spec) for spec in graph.inputs])
    return Profile(heard)._hbm_at_peak()
