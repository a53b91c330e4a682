"""Makes AWS's import names resolve to this package. Nothing is installed under those names."""

import functools
import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

__all__ = ["install"]

# AWS's packages, and those of ours that supply each. AWS_MODULES in ours gives the names of each module.
_ROOTS = {
    "torch_neuronx": ("tracing",),
    "neuronx_distributed": ("parallel", "serving", "pipeline", "training"),
    "neuronx_distributed_inference": ("generation",),
    "torch_xla": ("xla",),
    "nki": ("nki",),
}


def install() -> None:
    """From now on AWS's packages, such as `torch_neuronx`, import ours. It imports nothing itself."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if imported := [root for root in _ROOTS if sys.modules.get(root)]:
        raise RuntimeError(
            f"Another {imported[0]} is imported already. Call torch_neuronsim.compat.install() before that "
            "import, or start the script with `neuronsim run`."
        )
    sys.meta_path.insert(0, _Finder())


@functools.cache
def _modules(root: str) -> dict[str, dict[str, object]]:
    if root in ("torch_xla", "neuronx_distributed"):
        importlib.import_module(f"{__package__}.xla").install()
    merged: dict[str, dict[str, object]] = {root: {}}
    for supplier in _ROOTS[root]:
        for name, names in importlib.import_module(f"{__package__}.{supplier}").AWS_MODULES.items():
            merged.setdefault(name, {}).update(names)
            while name := name.rpartition(".")[0]:
                merged.setdefault(name, {})
    return merged


def _names_in(module: str) -> dict[str, object] | None:
    return _modules(module.partition(".")[0]).get(module)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _ROOTS:
            return None
        if name not in _ROOTS and _names_in(name) is None:
            # With `name=` set, `from ... import` would put its own message in the place of this one.
            raise ModuleNotFoundError(_lacking(name))
        return ModuleSpec(name, self, origin="torch-neuronsim", is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        names = _names_in(module.__name__) or {}
        public = [name for name in names if not name.startswith("_")]
        vars(module).update(names, __all__=public, __getattr__=functools.partial(_submodule, module.__name__))


def _submodule(parent: str, name: str) -> ModuleType:
    if _names_in(f"{parent}.{name}") is None:
        raise AttributeError(_lacking(f"{parent}.{name}"))
    return importlib.import_module(f"{parent}.{name}")


def _lacking(name: str) -> str:
    return (
        f"torch-neuronsim, which stands in for AWS's packages here, does not provide {name}. "
        "Its docs/aws-api.md lists what it does provide."
    )
