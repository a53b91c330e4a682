"""Calls one plugin's hooks, and checks what they return."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pluggy
import torch

from .._torch import OpOverload, OpOverloadPacket, overload_of
from ..compiler.lowering import Lowering
from ..compiler.passes import GraphPass, ProgramPass, with_plugin
from ..compiler.patterns import Pattern, as_pass
from ..errors import PluginError, blaming, suggest
from ..machine.targets import Target
from . import hookspecs
from .discovery import Plugin
from .fingerprint import fingerprint

HOOKS = [name for name in vars(hookspecs) if name.startswith("neuronsim_")]
OBSERVERS = ("neuronsim_compiled", "neuronsim_around_run")
_LISTS: dict[str, type] = {
    "neuronsim_targets": Target,
    "neuronsim_lowerings": Lowering,
    "neuronsim_graph_passes": GraphPass,
    "neuronsim_fusion_patterns": Pattern,
    "neuronsim_program_passes": ProgramPass,
}


@dataclass(frozen=True)
class Contributions:
    """What one plugin supplies. `functions` are its hooks that can change what is compiled."""

    plugin: Plugin
    functions: list[Callable[..., Any]]
    targets: dict[str, Target]
    decompositions: Mapping[Any, Callable[..., Any]]
    lowerings: dict[Any, Lowering]
    graph_passes: list[GraphPass]
    program_passes: list[ProgramPass]

    @property
    def packages(self) -> list[str]:
        """Those in which the plugin's own code lies."""
        hooks = self.plugin.hooks
        parts = [getattr(hooks, field, None) for field in ("run", "rule", "replacement")]
        modules = [getattr(each, "__module__", None) for each in (hooks, *parts, *self.functions)]
        modules.append(hooks.__name__ if isinstance(hooks, types.ModuleType) else None)
        return sorted({module.partition(".")[0] for module in modules if module})

    def fingerprint(self) -> str | None:
        supplied = self.functions, self.decompositions, self.lowerings, self.graph_passes, self.program_passes
        return fingerprint(self.packages, supplied) if any(supplied) else ""

    def lowerings_fingerprint(self) -> str | None:
        return fingerprint(self.packages, self.lowerings) if self.lowerings else ""

    @property
    def passes(self) -> list[GraphPass | ProgramPass]:
        return [*self.graph_passes, *self.program_passes]


def new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    return manager


def collect_contributions(plugin: Plugin, manager: pluggy.PluginManager) -> Contributions:
    """Register the plugin, and call each of its hooks that lists something."""
    try:
        return _collect(plugin, manager)
    except Exception as error:
        if plugin.is_builtin:
            raise
        raise blaming(f"Plugin {plugin.name!r} cannot be used", error, plugin.name) from error


def _collect(plugin: Plugin, manager: pluggy.PluginManager) -> Contributions:
    # A pass, a pattern, a lowering or a target is a plugin by itself.
    given: dict[str, Any] = {
        hook: [plugin.hooks] for hook, kind in _LISTS.items() if isinstance(plugin.hooks, kind)
    }
    functions = {} if given else _register(plugin, manager)
    for hook in (*_LISTS, "neuronsim_decompositions"):
        if hook in functions:
            given[hook] = functions[hook]()
    targets, lowerings, graph_passes, patterns, program_passes = (_listed(given.get(h), h) for h in _LISTS)
    decompositions = given.get("neuronsim_decompositions") or {}
    graph_passes += map(as_pass, patterns)
    if not plugin.is_builtin:
        if not isinstance(decompositions, Mapping) or not all(map(callable, decompositions.values())):
            raise PluginError("neuronsim_decompositions must return a dict from ops to functions")
        decompositions = {op: rule for key, rule in decompositions.items() for op in _overloads(key)}
        lowerings = [replace(each, op=op) for each in lowerings for op in _overloads(each.op)]
        graph_passes = [with_plugin(each, plugin.name) for each in graph_passes]
        program_passes = [with_plugin(each, plugin.name) for each in program_passes]
    return Contributions(
        plugin,
        [function for hook, function in functions.items() if hook not in OBSERVERS],
        {target.name: target for target in targets},
        decompositions,
        {lowering.op: lowering for lowering in lowerings},
        graph_passes,
        program_passes,
    )


def _register(plugin: Plugin, manager: pluggy.PluginManager) -> dict[str, Callable[..., Any]]:
    manager.register(plugin.hooks, plugin.name)
    functions: dict[str, Callable[..., Any]] = {}
    for caller in manager.get_hookcallers(plugin.hooks) or ():
        for each in (each for each in caller.get_hookimpls() if each.plugin is plugin.hooks):
            if caller.name not in HOOKS and not each.optionalhook:
                raise PluginError(f"There is no hook {caller.name!r}. {suggest(caller.name, HOOKS)}")
            if caller.name in functions:
                raise PluginError(f"It implements {caller.name} twice; return both results in one list")
            functions[caller.name] = each.function
    for hook in HOOKS:
        if hook not in functions and hasattr(plugin.hooks, hook):
            raise PluginError(f"Its {hook} is not marked; put @torch_neuronsim.hookimpl above it")
    if not functions:
        raise PluginError(f"It has no function marked @torch_neuronsim.hookimpl. Hooks: {', '.join(HOOKS)}")
    return functions


def _listed(returned: Any, hook: str) -> list[Any]:
    kind = _LISTS[hook]
    items = [] if returned is None else list(returned) if isinstance(returned, Iterable) else [returned]
    for item in items:
        if not isinstance(item, kind):
            raise PluginError(f"{hook} must return a list of {kind.__name__}, and gave {item!r}")
    return items


def _overloads(op: object) -> list[OpOverload]:
    if isinstance(op, torch.library.CustomOpDef):
        op = overload_of(op)
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    if not isinstance(op, OpOverload):
        raise PluginError(f"{op!r} is no operator; name one such as torch.ops.aten.gelu.default")
    return [op]
