"""XLA_USE_BF16 and XLA_DOWNCAST_BF16: a model on the core is bfloat16, and its caller still deals in float32."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import training, tree_map_only
from ..aws_flags import bf16_variable

# By `id`, because tensors compare by their elements.
_original_dtypes: dict[int, torch.dtype] = {}
_is_on_core = ContextVar("is_inside", default=False)


def stored_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the core holds a tensor that a script declares as `dtype`."""
    variable = bf16_variable()
    if not variable or dtype not in (torch.float32, torch.float64):
        return dtype
    return torch.float32 if (dtype, variable) == (torch.float64, "XLA_DOWNCAST_BF16") else torch.bfloat16


def narrow(model: nn.Module) -> None:
    for tensor in _tensors(model):
        dtype = stored_dtype(tensor.dtype)
        if id(tensor) not in _original_dtypes and dtype != tensor.dtype:
            _original_dtypes[id(tensor)] = tensor.dtype
            weakref.finalize(tensor, _original_dtypes.pop, id(tensor), None)
            _convert(tensor, dtype)


def restore(model: nn.Module) -> None:
    for tensor in _tensors(model):
        if dtype := _original_dtypes.pop(id(tensor), None):
            _convert(tensor, dtype)


def is_narrowed(model: nn.Module) -> bool:
    return bool(_original_dtypes) and any(id(tensor) in _original_dtypes for tensor in _tensors(model))


def autocast() -> AbstractContextManager[Any]:
    """The model's code may still make float32 tensors, and multiply them by its weights."""
    is_needed = bf16_variable() and not torch.is_autocast_enabled("cpu")
    return torch.autocast("cpu", torch.bfloat16) if is_needed else nullcontext()


def call_from_host(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Narrow the tensors among the arguments and widen the results, as a transfer to and from the core does."""
    if training.is_being_traced() or _is_on_core.get() or not bf16_variable():
        return function(*args, **kwargs)
    given = [x for x in (*args, *kwargs.values()) if type(x) is Tensor and stored_dtype(x.dtype) != x.dtype]
    # An inference tensor would not count the writes to it.
    with torch.inference_mode(False):
        sent = {id(x): x.to(stored_dtype(x.dtype)) for x in given}
    token = _is_on_core.set(True)
    try:
        result = function(
            *(sent.get(id(x), x) for x in args), **{name: sent.get(id(x), x) for name, x in kwargs.items()}
        )
    finally:
        _is_on_core.reset(token)
    for x in given:
        if training.write_count(sent[id(x)]):
            x.copy_(sent[id(x)])
    return tree_map_only(Tensor, lambda x: x.float() if x.dtype is torch.bfloat16 else x, result)


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _convert(tensor: Tensor, dtype: torch.dtype) -> None:
    """In place, so that ties and an optimizer's references hold."""
    grad, tensor.grad = tensor.grad, None
    tensor.data = tensor.data.to(dtype)
    tensor.grad = None if grad is None else grad.to(tensor.grad_dtype or dtype)
