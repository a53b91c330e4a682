"""The tensors that a model holds, by name, and how a trace borrows their places."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._torch.modules import is_persistent, stores

_TABLES = (list, dict, collections.OrderedDict, collections.defaultdict)
_IN_EVERY_MODULE = frozenset(vars(nn.Module()))


@dataclass(eq=False)
class Holding:
    """One tensor, under every name that it has. `places` are where it is a parameter or a buffer."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    is_in_state_dict: bool = False


class Holdings:
    """The parameters, buffers and attributes of a model's modules, and what their lists and dicts hold."""

    def __init__(self, model: Callable[..., Any]) -> None:
        roots = _roots(model)
        # A lone module keeps the names of its state dict.
        self.modules = [
            pair
            for name, root in roots.items()
            for pair in root.named_modules(prefix=name if len(roots) > 1 else "", remove_duplicate=False)
        ]
        self._found: dict[int, Holding] = {}
        tables = (table for _, module in self.modules for table in stores(module))
        self._tables: dict[int, Any] = {id(table): table for table in tables if isinstance(table, dict)}
        plain = [(path, each) for path, each in self.modules if not isinstance(each, torch.jit.ScriptModule)]
        for path, module in plain:
            self._find_attributes(path, module, has_state_dict="" in roots)
        for path, module in plain:
            for key, item in vars(module).items():
                if key not in _IN_EVERY_MODULE:
                    self._find_inside(_joined(path, key), item)
        self.all = list(self._found.values())

    def by_name(self) -> dict[str, torch.Tensor]:
        return {name: holding.tensor for holding in self.all for name in holding.names}

    @contextlib.contextmanager
    def replaced(self, stand_ins: Sequence[torch.Tensor]) -> Iterator[None]:
        """Afterwards every attribute, list and dict is as it was, whatever the block put there."""
        by_identity = dict(zip(self._found, stand_ins, strict=True))

        def lent(item: Any) -> Any:
            return tuple(map(lent, item)) if type(item) is tuple else by_identity.get(id(item), item)

        saved = [(table, table.copy()) for table in self._tables.values()]
        try:
            for table, before in saved:
                for key, item in _items(before):
                    table[key] = lent(item)
            # Fake tensors cannot pass through the methods that scripting made. A module makes them anew.
            for table in (vars(module) for _, module in self.modules):
                for key in [key for key, held in table.items() if isinstance(held, torch.ScriptMethod)]:
                    del table[key]
            yield
        finally:
            for table, before in saved:
                table.clear()
                (table.extend if isinstance(table, list) else table.update)(before)

    def _find_attributes(self, path: str, module: nn.Module, has_state_dict: bool) -> None:
        for table in stores(module):
            for key, tensor in table.items():
                if isinstance(tensor, torch.Tensor):
                    holding = self._found.setdefault(id(tensor), Holding(tensor))
                    holding.names.append(_joined(path, key))
                    if table is not vars(module):
                        holding.places.append((table, key))
                        holding.is_in_state_dict |= has_state_dict and is_persistent(module, key)

    def _find_inside(self, name: str, item: Any) -> None:
        if isinstance(item, torch.Tensor):
            self._found.setdefault(id(item), Holding(item, [name]))
        elif type(item) is tuple or (type(item) in _TABLES and id(item) not in self._tables):
            if type(item) is not tuple:
                self._tables[id(item)] = item
            for key, part in _items(item):
                self._find_inside(_joined(name, key), part)


def _roots(model: Any) -> dict[str, nn.Module]:
    """The module that is called, with no name, or else those that a function or an object names."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, nn.Module):
        return {"": owner}
    named: dict[Any, Any]
    if isinstance(owner, functools.partial):
        named = {**_roots(owner.func), **dict(enumerate(owner.args)), **owner.keywords}
    elif inspect.isfunction(owner):
        variables = inspect.getclosurevars(owner)
        named = {**variables.globals, **variables.nonlocals}
    else:
        named = getattr(owner, "__dict__", {})
    return {str(name): each for name, each in named.items() if isinstance(each, nn.Module)}


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)
