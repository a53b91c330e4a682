"""Explanations: what the compiler did with a model, and why."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compiler.context import Guard
from ..compiler.plan import Fallback, Plan, Region
from ..runtime import events
from .dry_run import dry_run


@dataclass
class Explanation:
    """Print it to read it."""

    _plans: list[Plan]

    @property
    def fallbacks(self) -> list[Fallback]:
        """The ops that run on the host, each with `op`, `reason` and `line`."""
        return [fallback for plan in self._plans for fallback in plan.fallbacks]

    @property
    def fusions(self) -> list[tuple[str, ...]]:
        """The ops of each kernel launch, in order."""
        return [launch.ops for plan in self._plans for region in plan.regions for launch in region.launches]

    @property
    def guards(self) -> list[Guard]:
        """The guards that passes added, each with `guard`, `added_by` and `reason`."""
        return [guard for plan in self._plans for guard in plan.guards]

    def __str__(self) -> str:
        lines = []
        for number, plan in enumerate(self._plans):
            lines.append(f"graph {number} ({plan.phase})")
            for step in plan.steps:
                if isinstance(step, Region):
                    lines.append(f"  {step.place} region, {len(step.launches)} kernels")
                    fused = Counter((launch.kernel.name, launch.ops) for launch in step.launches)
                    lines += [
                        f"    {count:3} x {name}: {', '.join(ops)}" for (name, ops), count in fused.items()
                    ]
                elif step.fallback:
                    lines.append(f"  host: {step.fallback}")
            lines += [f"  not fused ({n} x): {text}" for text, n in Counter(plan.declined_fusions).items()]
            lines += [
                f"  guard {each.guard}, added by {each.added_by}: {each.reason}" for each in plan.guards
            ]
        return "\n".join(lines) or "No graph was compiled: the model runs no tensor op that Dynamo can trace."

    __repr__ = __str__


def explain(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    train: bool = False,
) -> Explanation:
    """Regions, fusions, fallbacks and guards, with their reasons. The model is not run or changed."""
    plans: dict[Plan, None] = {}

    def hear(event: events.Event) -> None:
        if isinstance(event, events.PlanRun):
            plans[event.plan] = None

    with events.listening(hear):
        dry_run(model, args, kwargs, {**(options or {}), "fallback": "allow"}, train)
    return Explanation(list(plans))
