"""Finds the plugins, and gathers their answers into what one compile uses."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pluggy

from . import hookspecs
from .compiler.lowering import Lowering
from .compiler.passes import GraphPass, ProgramPass, in_order
from .errors import OptionError, suggest
from .machine.targets import TARGETS, Target
from .options import Options

DEFAULT_PLUGINS = ("neuronsim_passes", "neuronsim_codegen")


@dataclass(frozen=True, eq=False)
class Toolchain:
    """The options, and everything that the plugins supply under them."""

    options: Options
    target: Target
    decompositions: dict[Any, Callable[..., Any]]
    lowerings: dict[Any, Lowering]
    graph_passes: tuple[GraphPass, ...]
    program_passes: tuple[ProgramPass, ...]
    hook: pluggy.HookRelay

    @property
    def tracing_decompositions(self) -> dict[Any, Callable[..., Any]]:
        """Those of ops with no lowering. The others apply later, to nodes that their lowering refuses."""
        return {op: function for op, function in self.decompositions.items() if op not in self.lowerings}

    @classmethod
    def of(cls, options: Options) -> Toolchain:
        manager = pluggy.PluginManager(hookspecs.PROJECT)
        manager.add_hookspecs(hookspecs)
        for name in DEFAULT_PLUGINS:
            manager.register(importlib.import_module(name), name)
        manager.load_setuptools_entrypoints(hookspecs.PROJECT)
        for plugin in options.plugins:
            manager.register(plugin)
        hook = manager.hook

        def answers(caller: pluggy.HookCaller) -> Iterator[Any]:
            # pluggy asks the latest plugin first, and later answers replace earlier ones here.
            for answer in reversed(caller()):
                yield from answer.items() if isinstance(answer, dict) else answer

        targets = {target.name: target for target in (*TARGETS, *answers(hook.neuronsim_targets))}
        if options.target not in targets:
            raise OptionError(f"Unknown target {options.target!r}. {suggest(options.target, targets)}")
        decompositions = {
            op: function
            for op, function in answers(hook.neuronsim_decompositions)
            if not options.sends_to_host(op.name())
        }
        graph_passes = in_order(list(answers(hook.neuronsim_graph_passes)), default_before="decompose")
        program_passes = in_order(list(answers(hook.neuronsim_program_passes)), default_before="allocate")
        return cls(
            options,
            targets[options.target],
            decompositions,
            {lowering.op: lowering for lowering in answers(hook.neuronsim_lowerings)},
            tuple(each for each in graph_passes if each.name not in options.disable),
            tuple(each for each in program_passes if each.name not in options.disable),
            hook,
        )
