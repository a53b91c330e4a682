"""The tensors that a model holds, by name, and their substitution while it is traced.

The substitution is in place. In a copy, a hook and a method that share a global would each see their own.
"""

import collections
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from .._torch.modules import is_persistent, stores
from .aliasing import is_view_of

_T = TypeVar("_T")

_TABLES = (list, collections.deque, dict, collections.OrderedDict, collections.defaultdict)
_IN_EVERY_MODULE = frozenset(vars(nn.Module()))
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "torch_neuronsim"})
_NO_HELPERS = (nn.Module, torch.Tensor, types.ModuleType, Mapping)
# An attribute may lead to much of the process, and a model keeps its tensors near.
_MAX_DEPTH = 8

# A table, then the keys that lead from it to a tensor.
Place = tuple[Any, ...]


@dataclass(eq=False)
class ModelTensor:
    """One tensor, under every name that it has. `base` is the one that it is a view of."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    is_registered: bool = False
    is_in_state_dict: bool = False
    base: "ModelTensor | None" = None

    def next_value(self, old: torch.Tensor) -> Any:
        """What the model has put in a place where `old` was, or else `old`."""
        present = (functools.reduce(_lookup, keys, table) for table, *keys in self.places)
        return next((each for each in present if each is not old), old)


class ModelTensors:
    """The parameters, buffers and attributes of a model's modules, and what their containers and helpers hold."""

    def __init__(self, model: Callable[..., Any]) -> None:
        owner = getattr(model, "__self__", model)
        variables = {} if isinstance(owner, nn.Module) else _variables(owner)
        roots = _roots(owner)
        # A lone module keeps the names of its state dict.
        self.modules = [
            pair
            for name, root in roots.items()
            for pair in root.named_modules(prefix=name if len(roots) > 1 else "", remove_duplicate=False)
        ]
        self._found: dict[int, ModelTensor] = {}
        self._tables: dict[int, tuple[str, Any]] = {
            id(table): (path, table)
            for path, module in self.modules
            for table in stores(module)
            if isinstance(table, dict)
        }
        for path, module in self.modules:
            self._find_attributes(path, module, has_state_dict="" in roots)
        for path, module in self.modules:
            for key, item in () if isinstance(module, torch.jit.ScriptModule) else vars(module).items():
                if key not in _IN_EVERY_MODULE and not isinstance(item, torch.Tensor):
                    self._find_inside(_joined(path, key), (vars(module), key), item, _MAX_DEPTH)
        self.all = list(self._found.values())
        self._find_bases()
        # A function's own variables are watched and restored, but their tensors stay constants.
        self._tables[id(variables)] = "", variables
        for key, item in _entries(variables).items():
            self._find_inside(key, (variables, key), item, _MAX_DEPTH)

    def by_name(self) -> dict[str, torch.Tensor]:
        return {name: entry.tensor for entry in self.all for name in entry.names}

    @contextlib.contextmanager
    def substituted(self, substitutes: Mapping[ModelTensor, torch.Tensor]) -> Iterator[None]:
        """Inside, the model holds the substitutes. Afterwards every attribute, list and dict is as it was."""
        by_identity = {id(entry.tensor): x for entry, x in substitutes.items()}
        saved = [(table, _entries(table)) for _, table in self._tables.values()]
        try:
            for table, before in saved:
                _fill(table, {key: _swapped(item, by_identity) for key, item in before.items()})
            # Fake tensors cannot pass through the methods that scripting made. A module makes them anew.
            for table in (vars(module) for _, module in self.modules):
                for key in [key for key, held in table.items() if isinstance(held, torch.ScriptMethod)]:
                    del table[key]
            self._on_entry = [_entries(table) for _, table in self._tables.values()]
            yield
        finally:
            for table, before in saved:
                _fill(table, before)

    def changes(self, expected: Mapping[int, torch.Tensor]) -> list[str]:
        """What has changed within `substituted`, but for the next values in `expected`, by the old one's id."""
        changed = []
        for (name, table), before in zip(self._tables.values(), self._on_entry, strict=True):
            now = _entries(table)
            for key in before | now:
                is_same = _is_same(_swapped(before.get(key, ...), expected), now.get(key, ...))
                if not is_same and not isinstance(now.get(key), torch.ScriptMethod):
                    changed.append(_joined(name, key))
        return changed

    def wrap_changed_ints(self, wrap: Callable[[int], _T]) -> list[_T]:
        """Puts `wrap(n)` in the place of each int that has changed within `substituted`."""
        wrapped = []
        for (_, table), before in zip(self._tables.values(), self._on_entry, strict=True):
            for key, now in _entries(table).items():
                if type(now) is int and not _is_same(before.get(key), now):
                    wrapped.append(wrap(now))
                    table[key] = wrapped[-1]
        return wrapped

    def _add(self, name: str, tensor: torch.Tensor) -> ModelTensor:
        entry = self._found.setdefault(id(tensor), ModelTensor(tensor))
        entry.names.append(name)
        return entry

    def _find_attributes(self, path: str, module: nn.Module, has_state_dict: bool) -> None:
        for table in stores(module):
            for key, tensor in table.items():
                if isinstance(tensor, torch.Tensor):
                    entry = self._add(_joined(path, key), tensor)
                    if isinstance(table, dict):
                        entry.places.append((table, key))
                    if table is not vars(module):
                        entry.is_registered = True
                        entry.is_in_state_dict |= has_state_dict and is_persistent(module, key)

    def _find_inside(self, name: str, place: Place, item: Any, depth: int) -> None:
        if isinstance(item, torch.Tensor):
            self._found.setdefault(id(item), ModelTensor(item, [name])).places.append(place)
            return
        table = vars(item) if _is_helper(item) else item
        if depth and (type(item) is tuple or (type(table) in _TABLES and id(table) not in self._tables)):
            if type(item) is not tuple:
                self._tables[id(table)] = name, table
            for key, part in _entries(table).items():
                if not isinstance(part, int | float | str):
                    self._find_inside(_joined(name, key), (*place, key), part, depth - 1)

    def _find_bases(self) -> None:
        """What a state dict holds is given its values under its own name, so it never counts as a view."""
        bases = [entry for entry in self.all if entry.is_in_state_dict]
        others = [entry for entry in self.all if not entry.is_in_state_dict]
        for entry in sorted(others, key=lambda each: (-each.tensor.numel(), not each.is_registered)):
            entry.base = next((base for base in bases if is_view_of(entry.tensor, base.tensor)), None)
            if entry.base is None:
                bases.append(entry)


class _FunctionVariables(collections.UserDict[str, Any]):
    """The globals and the enclosing functions' variables that a function names."""

    def __init__(self, function: types.FunctionType) -> None:
        self._globals = function.__globals__
        self._names = [name for name in function.__code__.co_names if name in self._globals]
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        found = {name: self._globals[name] for name in self._names}
        for name, cell in self._cells.items():
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
        return found

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value


def _variables(owner: Any) -> Any:
    """The table of what a function, a partial or another callable object names."""
    if isinstance(owner, functools.partial):
        return {**_roots(owner.func), **dict(enumerate(owner.args)), **owner.keywords}
    if inspect.isfunction(owner):
        return _FunctionVariables(owner)
    return vars(owner) if _is_helper(owner) else {}


def _roots(model: Any) -> dict[str, nn.Module]:
    """The module that is called, with no name, or else those that a function or an object names."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, nn.Module):
        return {"": owner}
    return {str(name): each for name, each in _variables(owner).items() if isinstance(each, nn.Module)}


def _is_helper(item: object) -> bool:
    """Whether it is a plain object of the model's author, such as a cache."""
    package = str(type(item).__module__).partition(".")[0]
    is_own = type(item) is types.SimpleNamespace or package not in _LIBRARIES
    return is_own and not isinstance(item, _NO_HELPERS) and type(getattr(item, "__dict__", None)) is dict


def _entries(table: Any) -> dict[Any, Any]:
    return dict(table.items() if isinstance(table, Mapping) else enumerate(table))


def _lookup(container: Any, key: Any) -> Any:
    table = vars(container) if _is_helper(container) else container
    return _entries(table).get(key) if isinstance(table, (tuple, *_TABLES)) else None


def _fill(table: Any, entries: dict[Any, Any]) -> None:
    now = _entries(table)
    if now.keys() != entries.keys() and not isinstance(table, _FunctionVariables):
        table.clear()
        if isinstance(table, dict):
            table.update(entries)
        else:
            table.extend(entries.values())
        return
    for key, item in entries.items():
        if now[key] is not item:
            table[key] = item


def _swapped(item: Any, by_identity: Mapping[int, torch.Tensor]) -> Any:
    if type(item) is not tuple:
        return by_identity.get(id(item), item)
    parts = tuple(_swapped(part, by_identity) for part in item)
    return item if all(new is old for new, old in zip(parts, item, strict=True)) else parts


def _is_same(before: Any, now: Any) -> bool:
    if type(before) is tuple and type(now) is tuple:
        return len(before) == len(now) and all(map(_is_same, before, now))
    return before is now or (type(before) is type(now) in (int, float, str) and before == now)


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)
