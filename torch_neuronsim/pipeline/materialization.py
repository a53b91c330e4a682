"""Gives storage to the stages of a model that was built on the meta device."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..parallel.utils import in_place_of
from .stages import named_tensors


def _replace_tensors(model: nn.Module, stages: nn.Module, old: Iterable[Tensor]) -> None:
    """Put empty tensors on the host in the place of these. Ties and sharding attributes survive."""
    new = {x: in_place_of(x, torch.empty(x.shape, dtype=x.dtype, device="cpu")) for x in old}
    for module in {*model.modules(), *stages.modules()}:
        for name, tensor in named_tensors(module, recurse=False):
            if tensor in new:
                setattr(module, name, new[tensor])


def materialize(model: nn.Module, stages: nn.Module, param_init_fn: Callable[..., Any] | None) -> None:
    """`param_init_fn` fills each module of the stages. Without it, a module is filled as when it was built."""
    meta = {x for _, x in named_tensors(stages) if x.is_meta}
    if not meta:
        return
    local = set(stages.modules())
    # A tensor that a stage uses directly is filled by the module that owns it.
    owned = {x for stage in stages.children() for _, x in named_tensors(stage, recurse=False)} & meta
    modules = [
        m for m in model.modules() if m in local or owned & {x for _, x in named_tensors(m, recurse=False)}
    ]
    unfilled = {
        module
        for module in modules
        for _, x in named_tensors(module, recurse=False)
        if x.is_meta and not (param_init_fn and isinstance(x, nn.Parameter))
    }
    resets = [_reset_of(model, module, param_init_fn is None) for module in modules if module in unfilled]
    _replace_tensors(model, stages, meta)
    with torch.no_grad():
        for reset in resets:
            reset()
        for module in modules if param_init_fn else ():
            _call(param_init_fn, module)  # type: ignore[arg-type]


def _reset_of(model: nn.Module, module: nn.Module, is_needed: bool) -> Callable[[], Any]:
    reset = getattr(module, "init_weight_cpu", None)
    # A Hugging Face model fills all its modules with one method.
    if reset is None and (fill := getattr(model, "_init_weights", None)):
        reset = functools.partial(fill, module)
    reset = reset or getattr(module, "reset_parameters", None)
    if reset is None and is_needed:
        raise ValueError(
            f"A {type(module).__name__} is on the meta device and has no reset_parameters(). "
            "Pass a param_init_fn that fills it."
        )
    return reset or (lambda: None)


def _call(param_init_fn: Callable[..., Any], module: nn.Module) -> None:
    """AWS documents it as taking the module, and calls it with a device too."""
    try:
        arguments = inspect.signature(param_init_fn).bind(module, torch.device("cpu")).args
    except TypeError:
        arguments = (module,)
    param_init_fn(*arguments)
