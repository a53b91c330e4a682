"""Explanations: what the compiler did with a model, and why."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ..compiler.guards import Guard
from ..compiler.plan import Fallback, Region, SizeRead
from ..frontend.dynamo import graph_breaks, recompiles
from ..frontend.estimate.dry_run import dry_run
from ..runtime import events

_RECOMPILE = "recompiled when this failed: {guard}, added by {added_by}: {reason}"


class Explanation:
    """Print it to read it."""

    def __init__(self, log: Iterable[events.Event]) -> None:
        self._plans = list(dict.fromkeys(each.plan for each in log if isinstance(each, events.PlanRun)))
        self._histories = recompiles.histories(self._plans)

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
        """What passes added to any graph of the model, each with `guard`, `added_by` and `reason`."""
        added = [plan.guards for plan in self._plans] + [history.guards for history in self._histories]
        return list(dict.fromkeys(guard for guards in added for guard in guards))

    @property
    def recompiles(self) -> list[dict[str, str]]:
        """Those of `stats()["recompiles"]` that were of the model's functions."""
        return [cause._asdict() for history in self._histories for cause in history.recompiles]

    def __str__(self) -> str:
        lines = []
        numbers = itertools.count()
        for plan in self._plans:
            is_graph = not isinstance(plan, graph_breaks.EagerOp)
            lines.append(f"graph {next(numbers)} ({plan.phase})" if is_graph else "between graphs")
            for step in plan.steps:
                if isinstance(step, Region):
                    lines.append(f"  {step.place} region, {len(step.launches)} kernels")
                    fused = Counter((launch.kernel.name, launch.ops) for launch in step.launches)
                    lines += [
                        f"    {count:3} x {name}: {', '.join(ops)}" for (name, ops), count in fused.items()
                    ]
                elif isinstance(step, SizeRead):
                    lines.append(f"  wait for the size {step.symbol}, which depends on data")
                elif step.fallback:
                    lines.append(f"  host: {step.fallback}")
            lines += [f"  not fused ({n} x): {text}" for text, n in Counter(plan.declined_fusions).items()]
        lines += [f"guard {each.guard}, added by {each.added_by}: {each.reason}" for each in self.guards]
        lines += [_RECOMPILE.format(**each) for each in self.recompiles]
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
    """Regions, fusions, fallbacks, guards and recompiles, with their reasons. The model is not run or changed.

    A model that is compiled already is explained under the options that it was compiled with.
    """
    return Explanation(
        dry_run(model, args, kwargs, {**(options or {}), "fallback": "allow"}, train, every_layer=True)
    )
