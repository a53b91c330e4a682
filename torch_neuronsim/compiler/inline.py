"""Puts the plans of a higher-order op's subgraphs into the region that holds the op.

Their launches join its body. What they do before their device regions, which is to prepare weights and launch
arguments, is hoisted out of every loop and branch.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from torch.fx import Node
from torch.fx.node import map_aggregate

from ..machine import control
from ..machine.control import Read
from .context import Place
from .graph import Layout
from .plan import ControlFlow, HostStep, LaunchSpec, Region, Slot, Subplan, TensorSpec
from .sizes import Size, normalize


@dataclass(eq=False)
class Borrowed:
    """A tensor of a subplan that is none of its inputs."""

    spec: TensorSpec


class Inliner:
    """`tensors` are the op's, in the region's numbers. `number` gives a further one's, and `slot_of` a node's slot."""

    def __init__(
        self,
        flow: ControlFlow,
        tensors: Sequence[tuple[int, Layout]],
        number: Callable[[Borrowed], int],
        slot_of: Callable[[Node], int],
        new_slots: Iterator[int],
    ) -> None:
        self._flow, self._tensors, self._number = flow, tensors, number
        self._slot_of, self._new_slots = slot_of, new_slots
        self.hoisted: list[Region | HostStep] = []
        self.constants: dict[int, Any] = {}

    def body(self) -> tuple[Any, ...]:
        return tuple(self._inlined(self._flow.steps))

    def _inlined(self, steps: Sequence[Any]) -> Iterator[Any]:
        for step in steps:
            if isinstance(step, Subplan):
                yield from self._launches(step)
            elif isinstance(step, Read):
                buffer, layout = self._tensors[step.buffer]
                yield Read(step.register, buffer, layout.offset)
            else:
                yield control.with_parts(step, [tuple(self._inlined(part)) for part in control.parts(step)])

    def _launches(self, subplan: Subplan) -> tuple[Any, ...]:
        plan, inputs = subplan
        (region,) = (each for each in plan.regions if each.place is Place.DEVICE)
        before = cast(list[Region | HostStep], [step for step in plan.steps if step is not region])

        @functools.cache
        def slot(own: int) -> int:
            return (
                self._slot_of(self._flow.tensors[inputs[own][0]][0])
                if own in inputs
                else next(self._new_slots)
            )

        def respecified(spec: TensorSpec) -> TensorSpec:
            recipe = spec.recipe and spec.recipe._replace(weights=tuple(map(slot, spec.recipe.weights)))
            return spec if spec.slot is None else spec._replace(slot=slot(spec.slot), recipe=recipe)

        @functools.cache
        def place(buffer: int) -> tuple[int, Size]:
            spec = region.tensors[buffer]
            if spec.slot is None or spec.slot not in inputs:
                return self._number(Borrowed(respecified(spec))), 0
            position, shift = inputs[spec.slot]
            outer, layout = self._tensors[position]
            return outer, layout.offset + shift

        def relocated(step: LaunchSpec | Read) -> LaunchSpec | Read:
            if isinstance(step, Read):
                buffer, start = place(step.buffer)
                return Read(step.register, buffer, normalize(start + step.offset))
            tensors = ((*place(buffer), layout) for buffer, layout in step.tensors)
            return step._replace(
                tensors=tuple((n, x._replace(offset=normalize(at + x.offset))) for n, at, x in tensors)
            )

        self.constants |= {slot(own): constant for own, constant in plan.constants.items()}
        for step in before:
            if isinstance(step, Region):
                self.hoisted.append(replace(step, tensors=list(map(respecified, step.tensors))))
            else:
                args, kwargs = map_aggregate(
                    (step.args, step.kwargs), lambda x: Slot(slot(x.index)) if isinstance(x, Slot) else x
                )
                self.hoisted.append(HostStep(step.function, args, kwargs, slot(step.slot)))
        return control.mapped(region.body, relocated)
