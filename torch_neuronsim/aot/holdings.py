"""The tensors that a model holds, by name, and how a trace borrows their places."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._torch.modules import is_persistent, stores


@dataclass(eq=False)
class Holding:
    """One tensor, under every name that it has."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    is_registered: bool = False
    is_in_state_dict: bool = False


class Holdings:
    """Those of a module, of a method's module, or of the modules that a function names."""

    def __init__(self, model: Callable[..., Any]) -> None:
        owner = getattr(model, "__self__", model)
        roots = {"": owner}
        if inspect.isfunction(model):
            variables = inspect.getclosurevars(model)
            named = {**variables.globals, **variables.nonlocals}
            roots = {name: each for name, each in named.items() if isinstance(each, nn.Module)}
            # A lone module keeps the names of its state dict.
            roots = {"": roots.popitem()[1]} if len(roots) == 1 else roots
        self.modules = [
            pair
            for prefix, root in roots.items()
            if isinstance(root, nn.Module)
            for pair in root.named_modules(prefix=prefix, remove_duplicate=False)
        ]
        found: dict[int, Holding] = {}
        for path, module in self.modules:
            if isinstance(module, torch.jit.ScriptModule):
                continue
            for table in stores(module):
                for key, tensor in table.items():
                    if isinstance(tensor, torch.Tensor):
                        holding = found.setdefault(id(tensor), Holding(tensor))
                        holding.names.append(f"{path}.{key}" if path else key)
                        holding.places.append((table, key))
                        if table is not vars(module):
                            holding.is_registered = True
                            is_saved = is_persistent(module, key)
                            holding.is_in_state_dict |= is_saved and isinstance(owner, nn.Module)
        self.all = list(found.values())

    def by_name(self) -> dict[str, torch.Tensor]:
        return {name: holding.tensor for holding in self.all for name in holding.names}

    @contextlib.contextmanager
    def replaced(self, stand_ins: Sequence[torch.Tensor]) -> Iterator[None]:
        """Afterwards every attribute of every module is as it was, whatever the block assigned."""
        tables = [table for _, module in self.modules for table in stores(module) if isinstance(table, dict)]
        saved = [dict(table) for table in tables]
        try:
            # Fake tensors cannot pass through the methods that scripting made. A module makes them anew.
            for table in tables:
                for key in [key for key, held in table.items() if isinstance(held, torch.ScriptMethod)]:
                    del table[key]
            for holding, stand_in in zip(self.all, stand_ins, strict=True):
                for table, key in holding.places:
                    table[key] = stand_in
            yield
        finally:
            for table, before in zip(tables, saved, strict=True):
                table.clear()
                table.update(before)
