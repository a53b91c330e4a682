"""Passes as named records, and the order that their `after` and `before` give them."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from ..errors import PluginError, suggest

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from ..machine.program import Block
    from .context import BlockContext, Context


@dataclass(frozen=True)
class GraphPass:
    """`run(graph_module, context)` edits an ATen graph in place. Unordered, it runs before 'decompose'."""

    name: str
    run: Callable[[GraphModule, Context], object]
    after: Sequence[str] = ()
    before: Sequence[str] = ()


@dataclass(frozen=True)
class ProgramPass:
    """`run(block, context)` edits `block.instructions`. Unordered, it runs before 'allocate'."""

    name: str
    run: Callable[[Block, BlockContext], object]
    after: Sequence[str] = ()
    before: Sequence[str] = ()


_Pass = TypeVar("_Pass", GraphPass, ProgramPass)


def in_order(passes: Sequence[_Pass], default_before: str) -> list[_Pass]:
    """Each pass as early as its constraints allow, with ties broken by name."""
    named: dict[str, _Pass] = {one.name: one for one in passes}
    earlier: dict[str, set[str]] = {name: set() for name in named}
    for each in passes:
        for other in (*each.after, *each.before):
            if other not in named:
                raise PluginError(f"Pass {each.name!r} is ordered against {other!r}. {suggest(other, named)}")
        earlier[each.name].update(each.after)
        for other in each.before or ([] if each.after or each.name == default_before else [default_before]):
            earlier[other].add(each.name)
    sorter = graphlib.TopologicalSorter(earlier)
    sorter.prepare()
    order: list[str] = []
    while sorter.is_active():
        ready = sorted(sorter.get_ready())
        order += ready
        sorter.done(*ready)
    return [named[name] for name in order]
