"""What `torch.compile` returns: surrounding its calls, and looking through it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import trace_rules
from torch._dynamo.eval_frame import OptimizeContext, OptimizedModule, innermost_backend, skip_code

from .training import is_being_traced


class Uncompiled(NamedTuple):
    """A model, with the `dynamic` that it was compiled with, and the options if those were our backend's."""

    model: Callable[..., Any]
    options: dict[str, Any]
    dynamic: bool


def around_each_call(ours: Callable[..., Any], scope: Callable[[dict[str, Any], Any], Any]) -> None:
    """For our backend alone, `torch.compile` gives `scope` the backend's keywords and what it compiles.

    Each call then goes through the result, as a thunk beside its arguments. Dynamo's own `backend_ctx_ctor`
    will not do: `torch.compile` hides it, and a dispatch mode that it opens corrupts the dispatcher's state.
    """
    compile_function = OptimizeContext.__call__

    def compile_in_scope(context: Any, function: Any) -> Any:
        compiled = compile_function(context, function)
        backend: Any = innermost_backend(context.callback)
        if getattr(backend, "compiler_fn", None) is not ours or not inspect.isfunction(compiled):
            return compiled
        surround = scope(backend.kwargs, function)

        def scoped(*args: Any, **kwargs: Any) -> Any:
            outer = set_eval_frame(None)
            try:
                call = functools.partial(compiled, *args, **kwargs)
                return call() if is_being_traced() else surround(call, [*args, *kwargs.values()])
            finally:
                set_eval_frame(outer)

        skip_code(scoped.__code__)
        functools.update_wrapper(scoped, compiled)
        vars(scoped).update(vars(compiled), _torchdynamo_wrapper_id=id(scoped), _unscoped=compiled)
        return scoped

    OptimizeContext.__call__ = compile_in_scope  # type: ignore[method-assign, assignment]


def uncompiled(model: Callable[..., Any], ours: Callable[..., Any]) -> Uncompiled:
    """A module that was compiled in place, whole or its `forward` alone, is returned as it is."""
    context: Any
    if isinstance(model, OptimizedModule):
        model, context = model._orig_mod, model.dynamo_ctx
    else:
        attributes = vars(model) if isinstance(model, torch.nn.Module) else {}
        candidates = (model, attributes.get("forward"), attributes.get("_compiled_call_impl"))
        context = next(filter(None, map(_context, candidates)), None)
    if context is None:
        return Uncompiled(model, {}, False)
    backend: Any = innermost_backend(context.callback)
    is_ours = getattr(backend, "compiler_fn", None) is ours
    return Uncompiled(model, backend.kwargs.get("options", {}) if is_ours else {}, bool(context._dynamic))


def without_compile(function: Any) -> Any:
    return function._torchdynamo_orig_callable if _context(function) else function


def is_known_by_identity(function: Any) -> bool:
    """Whether Dynamo has a rule for this very function, as after `allow_in_graph`."""
    return trace_rules.is_callable_allowed(function) or trace_rules.is_nonstrict_trace_callable(function)


def _context(function: Any) -> Any:
    """Dynamo's settings, if the function is what `torch.compile` returned."""
    if inspect.isfunction(function) and getattr(function, "_torchdynamo_wrapper_id", None) == id(function):
        function = vars(function).get("_unscoped", function)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        context = cells["self"].cell_contents if "self" in cells else None
        return context if isinstance(context, OptimizeContext) else None
    return None
