"""Ops written in terms of the few that have lowerings: PyTorch's rules for Core ATen, then our own."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from torch_neuronsim._torch import core_aten_decompositions, tree_leaves

from ..support import unsupported_tensor
from .registry import RULES, WHOLE
from .strides import with_strides_of

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_family.name}", __name__)


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    rules = dict(core_aten_decompositions()) | RULES
    return {op: functools.partial(_apply, op, rule) for op, rule in rules.items() if op not in WHOLE}


def _apply(op: Any, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An op that must run on the host stays whole, so that it is reported by its name and gives eager's bits."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    # A float64 tensor with no axes may stand for a Python float.
    if any(unsupported_tensor(x) and (x.dim() or x.dtype is not torch.float64) for x in tensors):
        return NotImplemented
    result = rule(*args, **kwargs)
    return result if result is NotImplemented else with_strides_of(op, args, kwargs, result)
