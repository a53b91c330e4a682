"""Looks through `torch.compile`, so that a report on a compiled model adds no graph to it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo.eval_frame import OptimizedModule, innermost_backend


class Uncompiled(NamedTuple):
    """A model, with the `dynamic` that it was compiled with, and the options if those were our backend's."""

    model: Callable[..., Any]
    options: dict[str, Any]
    dynamic: bool


@contextlib.contextmanager
def uncompiled(model: Callable[..., Any], ours: Callable[..., Any]) -> Iterator[Uncompiled]:
    """A module that was compiled in place, whole or its `forward` alone, is plain inside the block."""
    if isinstance(model, OptimizedModule):
        yield _settings(model._orig_mod, model.dynamo_ctx, ours)
        return
    attributes = vars(model) if isinstance(model, torch.nn.Module) else {}
    name = next((n for n in ("forward", "_compiled_call_impl") if _context(attributes.get(n))), None)
    compiled: Any = attributes[name] if name else model
    if not (context := _context(compiled)):
        yield Uncompiled(model, {}, False)
    elif name is None:
        yield _settings(compiled._torchdynamo_orig_callable, context, ours)
    else:
        attributes[name] = compiled._torchdynamo_orig_callable if name == "forward" else None
        try:
            yield _settings(model, context, ours)
        finally:
            attributes[name] = compiled


def _context(function: Any) -> Any:
    """Dynamo's settings, if the function is what `torch.compile` returned."""
    if inspect.isfunction(function) and getattr(function, "_torchdynamo_wrapper_id", None) == id(function):
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        return cells["self"].cell_contents if "self" in cells else None
    return None


def _settings(model: Callable[..., Any], context: Any, ours: Callable[..., Any]) -> Uncompiled:
    backend: Any = innermost_backend(context.callback)
    is_ours = getattr(backend, "compiler_fn", None) is ours
    return Uncompiled(model, backend.kwargs.get("options", {}) if is_ours else {}, bool(context._dynamic))
