"""The tensors in nested arguments and results."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from . import _torch


def tensors_in(nest: Any) -> list[torch.Tensor]:
    """Those of dicts, lists, tuples and dataclasses, at any depth. Dynamo can trace this."""
    if isinstance(nest, torch.Tensor):
        return [nest]
    if isinstance(nest, list | tuple):
        return [x for part in nest for x in tensors_in(part)]
    named = nest if isinstance(nest, dict) else _fields(nest)
    return [x for part in named.values() for x in tensors_in(part)]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nest: Any) -> Any:
    """As PyTorch maps a tree, and through dataclasses too."""

    def mapped(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return function(leaf)
        if not tensors_in(fields := _fields(leaf)):
            return leaf
        twin = copy.copy(leaf)
        for name, value in map_tensors(function, fields).items():
            object.__setattr__(twin, name, value)
        return twin

    return _torch.tree_map_only(object, mapped, nest)


def _fields(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name, None) for name in getattr(type(value), "__dataclass_fields__", ())}
