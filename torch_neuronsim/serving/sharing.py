"""How the buckets of a model share one core's HBM: one layout of each weight, and a check that all fits."""

from collections.abc import Collection, Iterable, Sequence

import torch

from ..aot.executable import Executable, joint_footprint
from ..aot.specs import Spec
from ..compiler.context import Place
from ..runtime import events
from ..runtime.fit import check_fits


def rearranged_weights(executable: Executable) -> set[str]:
    """The weights from which the load program makes a packed, cast or folded copy."""
    plans = (event.plan for event in executable.dry_run if isinstance(event, events.PlanRun))
    loads = (region for plan in plans for region in plan.regions if region.place is Place.LOAD)
    recipes = (region.tensors[made].recipe for region in loads for made in region.outputs)
    slots = {slot for recipe in recipes if recipe for slot in recipe.weights}
    return {spec.name for slot, spec in enumerate(executable.captured.weights) if slot in slots}


def weights_read_as_stored(executable: Executable) -> set[str]:
    return {spec.name for spec in executable.captured.weights} - rearranged_weights(executable)


def reading_as_stored(executable: Executable, as_stored: Collection[str]) -> Executable:
    """The executable, compiled again if it would keep a copy of its own of one of these tensors."""
    if not as_stored or rearranged_weights(executable).isdisjoint(as_stored):
        return executable
    return Executable(executable.captured, executable.options, shared={*executable.shared, *as_stored})


def check_buckets_fit(executables: Sequence[Executable], state: Iterable[Spec]) -> None:
    """All weights and state stay loaded, and one bucket runs at a time."""
    together = joint_footprint([(executable, {}) for executable in executables])
    together["state"] = sum(torch.Size(spec.shape).numel() * spec.dtype.itemsize for spec in state)
    for each in executables:
        check_fits(together, each.target, alone=not each.captured.groups)
