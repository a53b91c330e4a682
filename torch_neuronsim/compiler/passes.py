"""Passes as named records, and the order that their `after` and `before` give them."""

from __future__ import annotations

import copy
import graphlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch.fx import GraphModule

from ..errors import PluginError, blaming, suggest
from ..machine.program import Block
from .toposort import toposort

_Subject = TypeVar("_Subject")


@dataclass(frozen=True)
class _Pass(Generic[_Subject]):
    name: str
    run: Callable[[_Subject, Any], object]
    after: Sequence[str] = ()
    before: Sequence[str] = ()
    # The vendor's plugin that supplied the pass. It is empty for a built-in one.
    plugin: str = field(default="", init=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and callable(self.run)):
            raise TypeError(
                f"{type(self).__name__} takes a name and a function, not {self.name!r} and {self.run!r}"
            )
        for side in ("after", "before"):
            names = getattr(self, side) or ()
            names = (names,) if isinstance(names, str) else tuple(names)
            if not all(isinstance(name, str) for name in names):
                raise TypeError(f"`{side}` of pass {self.name!r} takes names of passes, not {names!r}")
            object.__setattr__(self, side, names)

    def __str__(self) -> str:
        return f"{self.name!r} of plugin {self.plugin!r}" if self.plugin else f"{self.name!r} (built in)"


class GraphPass(_Pass[GraphModule]):
    """`run(graph_module, context)` edits an ATen graph in place. Unordered, it runs before the built-in passes."""


class ProgramPass(_Pass[Block]):
    """`run(block, context)` edits `block.instructions`. Unordered, it runs before the built-in passes."""


Pass = TypeVar("Pass", bound=GraphPass | ProgramPass)


@contextmanager
def blamed(each: GraphPass | ProgramPass, verb: str) -> Iterator[None]:
    """Whatever goes wrong in the block is reported as the pass's doing."""
    try:
        yield
    except Exception as error:
        raise blaming(f"Pass {each} {verb}", error, each.name) from error


def with_plugin(each: Pass, plugin: str) -> Pass:
    labelled = copy.copy(each)
    object.__setattr__(labelled, "plugin", plugin)
    return labelled


def in_order(passes: Sequence[Pass], is_switched_off: Callable[[str], bool] = lambda _: False) -> list[Pass]:
    """Vendors' passes as early as they may run, with ties broken by name. Built-in ones keep their order."""
    named: dict[str, Pass] = {}
    for each in passes:
        if each.name in named:
            raise PluginError(
                f"Two passes have one name: {named[each.name]} and {each}. Rename one, or disable its plugin."
            )
        named[each.name] = each
    rank = {each.name: (0 if each.plugin else n + 1, each.name) for n, each in enumerate(passes)}
    earlier: dict[tuple[int, str], list[tuple[int, str]]] = {key: [] for key in rank.values()}
    for each in passes:
        for other in (*each.after, *each.before):
            if other not in named and not is_switched_off(other):
                raise PluginError(
                    f"Pass {each} is ordered against {other!r}, which is unknown. {suggest(other, named)}"
                )
        earlier[rank[each.name]] += [rank[other] for other in each.after if other in named]
        for other in named.keys() & each.before:
            earlier[rank[other]].append(rank[each.name])
    try:
        return [named[name] for _, name in toposort(earlier)]
    except graphlib.CycleError as error:
        cycle = ", before ".join(str(named[name]) for _, name in error.args[1])
        raise PluginError(f"Passes are ordered in a cycle: {cycle}. Drop an `after` or a `before`.") from None
