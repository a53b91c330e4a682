"""Runs a user's function over its grid, on tensors that have only shapes."""

import inspect
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...kernel import serialization
from ...kernel.user_builder import UserKernelBuilder
from ...machine.errors import ProgramError
from ...machine.memory import Argument, Rows, View
from ...machine.targets import Target
from .arguments import Parameter, Structure, flatten, unflatten


class Traced(NamedTuple):
    """The kernel is not checked yet. Among the leaves of what it returns, each tensor is a view of HBM."""

    builder: UserKernelBuilder
    structure: Structure
    leaves: list[Any]

    @property
    def results(self) -> list[View]:
        return [leaf for leaf in self.leaves if isinstance(leaf, View)]

    def written(self) -> set[int]:
        """The positions of the tensors in HBM that it writes to."""
        operands = (
            pair
            for block in self.builder.blocks
            for each in block.instructions
            if each.engine == "dma"
            for pair in each.operands()
        )
        return {
            view.storage.position
            for role, view in operands
            if role.writes and isinstance(view.storage, Argument)
        }

    def text(self, **more: Any) -> str:
        """All that the kernel does, as JSON."""
        content = serialization.encode(self.builder.steps)
        return json.dumps(content | more, separators=(",", ":"), default=_plain)


def _plain(item: Any) -> Any:
    if not hasattr(item, "item") or math.prod(item.shape) != 1:
        raise ProgramError(
            f"an instruction is given a {type(item).__name__}; give it a tile or a number, and pass tensors to "
            "the kernel as arguments"
        )
    return item.item()


def trace(
    fn: Callable[..., Any], grid: tuple[int, ...], structure: Structure, leaves: Sequence[Any], target: Target
) -> Traced:
    """`structure` is that of (args, kwargs). Leaves that are one Parameter object are one tensor."""
    builder = UserKernelBuilder(name_of(fn), target, grid)
    names = _names(fn, *unflatten(structure, leaves))
    views: dict[int, View] = {}
    for leaf in leaves:
        if isinstance(leaf, Parameter) and id(leaf) not in views:
            views[id(leaf)] = builder.argument(*leaf, names.get(id(leaf), ""))
    given = [views.get(id(leaf), leaf) for leaf in leaves]

    def program() -> Any:
        args, kwargs = unflatten(structure, given)
        return fn(*args, **kwargs)

    returned: list[Any] = []
    result = flatten(builder.trace(program), returned)
    for leaf in returned:
        if isinstance(leaf, Rows) or (isinstance(leaf, View) and not isinstance(leaf.storage, Argument)):
            raise ProgramError(
                f"{builder.name} returns a tensor that is indirect or in {leaf.memory}; store it to a tensor in "
                "nl.shared_hbm, and return that"
            )
    return Traced(builder, result, returned)


def name_of(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", "kernel")


def _names(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int, str]:
    return {id(given): name for name, given in inspect.signature(fn).bind(*args, **kwargs).arguments.items()}
