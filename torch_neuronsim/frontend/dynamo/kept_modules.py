"""Holds `keep_float32` to the names in the whole model, of which a graph after a graph break sees only a part."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.fx import GraphModule
from torch.nn import Module

from ..._torch import WHOLE_LAYERS, dynamo
from ...compiler import graph
from ...errors import OptionError
from ...options import Options
from .scope import running_call


def name_kept_modules(module: GraphModule, options: Options) -> None:
    """Refuse a name that no module has, and name the graph's modules from the model's root."""
    function, names = running_call().function, _module_names()
    # Our own surfaces hand one set of options to each part of a model.
    if names and not str(getattr(function, "__module__", "")).startswith("torch_neuronsim."):
        paths = (graph.origin(node).module for node in module.graph.nodes)
        options.check_kept_modules({*names.values(), *paths} - {""})

    prefixes = _prefixes(names, dynamo.frame_locals())
    own = {"self": ("L['self']", Module)} if "self" in prefixes else {}
    for node in (
        node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes
    ):
        stack = own | node.meta.get("nn_module_stack", {})
        node.meta["nn_module_stack"] = {
            key: (_from_root(path, prefixes), cls) for key, (path, cls) in stack.items()
        }

    for node in (node for node in module.graph.nodes if node.target in WHOLE_LAYERS):
        _check_undivided(graph.origin(node).module, names.values(), options)

    # Dynamo shares one graph among layers of one class, which may differ in what is kept.
    def kept(frame_locals: Mapping[str, Any]) -> object:
        found = _prefixes(_module_names(), frame_locals)
        return {
            variable: [
                options.narrows(name) for name, _ in frame_locals[variable].named_modules(prefix=prefix)
            ]
            for variable, prefix in found.items()
        }

    expected = kept(dynamo.frame_locals())
    dynamo.add_guard(
        lambda frame_locals: kept(frame_locals) == expected, "keep_float32 names the same modules"
    )


def _check_undivided(layer: str, names: Iterable[str], options: Options) -> None:
    for name in names:
        if (not layer or name.startswith(f"{layer}.")) and options.narrows(name) != options.narrows(layer):
            raise OptionError(
                f"keep_float32 names {name!r}, and PyTorch runs the layer that holds it as one op. Keep the whole "
                "layer, or call torch.backends.mha.set_fastpath_enabled(False)."
            )


def _module_names() -> dict[int, str]:
    return {id(module): name for model in running_call().models() for name, module in model.named_modules()}


def _prefixes(names: Mapping[int, str], frame_locals: Mapping[str, Any]) -> dict[str, str]:
    """For each variable that holds a part of the model, the part's name."""
    return {variable: names[id(held)] for variable, held in frame_locals.items() if names.get(id(held))}


def _from_root(path: str, prefixes: Mapping[str, str]) -> str:
    for variable, prefix in prefixes.items():
        if path.startswith(root := f"L[{variable!r}]"):
            return f"L['self'].{prefix}{path.removeprefix(root)}"
    return path
