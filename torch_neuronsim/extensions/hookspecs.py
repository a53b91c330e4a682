"""The hooks by which plugins, the built-in ones too, extend the compiler. docs/plugins.md has examples."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from torch.fx import GraphModule

    from ..compiler.context import Context, Phase
    from ..compiler.lowering import Lowering
    from ..compiler.passes import GraphPass, ProgramPass
    from ..compiler.patterns import Pattern
    from ..compiler.plan import Group, Kernel, KernelCall
    from ..machine.targets import Target

PROJECT = "torch_neuronsim"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def neuronsim_targets() -> Iterable[Target]:
    """Chips that the `target` option may name."""


@hookspec
def neuronsim_decompositions() -> Mapping[Any, Callable[..., Any]]:
    """Ops written in terms of other ops. A function may return NotImplemented to leave its op whole."""


@hookspec
def neuronsim_lowerings() -> Iterable[Lowering]:
    """Ops that run on the device. A vendor's lowering of an op replaces the built-in one."""


@hookspec
def neuronsim_graph_passes() -> Iterable[GraphPass]:
    """Passes over the ATen graph. All plugins' passes run, in the order that `after` and `before` give."""


@hookspec
def neuronsim_fusion_patterns() -> Iterable[Pattern]:
    """Runs of ops to replace. Each pattern is applied as a graph pass of its own name."""


@hookspec(firstresult=True)
def neuronsim_generate_kernel(group: Group, context: Context) -> KernelCall | None:
    """The kernel for one fused group. The first result that is not None is taken."""


@hookspec
def neuronsim_program_passes() -> Iterable[ProgramPass]:
    """Passes over each block of instructions, ordered as graph passes are."""


@hookspec
def neuronsim_compiled(graph_module: GraphModule, context: Context, kernels: list[Kernel]) -> None:
    """Observes a graph that was compiled, after all passes. A graph found in the cache is not compiled."""


@hookspec
def neuronsim_around_run(phase: Phase) -> AbstractContextManager[object] | None:
    """Observes runs: the context manager that it returns surrounds one call of a compiled graph."""
