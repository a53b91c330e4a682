"""Captures a model from `example_inputs`, in each form that AWS's functions take them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from ..aot.capture import capture
from ..aot.captured import Captured
from ..aot.padding import with_resized
from ..aot.structure import unflatten


def with_doubled_batch(captured: Captured, func: Callable[..., Any]) -> Captured:
    """Adds what `check_split` compares with. It is traced now, since a saved model has no Python left."""
    sizes = {spec.shape[:1] for spec in captured.inputs}
    if len(sizes) != 1 or () in sizes or captured.state or captured.reads or captured.dynamic_sizes():
        return captured
    return with_resized(captured, lambda: capture(func, _meta_arguments(captured, batches=2)))


def with_dynamic_sizes(captured: Captured, func: Callable[..., Any], aliases: Any) -> Captured:
    """Adds what `check_padding` compares with: the model for whatever sizes it allows."""
    free = _torch.tree_map_only(
        torch.Tensor, lambda x: [torch.export.Dim.AUTO] * x.dim(), _meta_arguments(captured)
    )
    return with_resized(
        captured, lambda: capture(func, _meta_arguments(captured), dynamic_shapes=free, aliases=aliases)
    )


def _meta_arguments(captured: Captured, batches: int = 1) -> tuple[Any, ...]:
    """Arguments like the example's, with no values."""
    tensors = [torch.empty(spec.shape, dtype=spec.dtype, device="meta") for spec in captured.inputs]
    if batches > 1:
        tensors = [x.new_empty(batches * len(x), *x.shape[1:]) for x in tensors]
    return tuple(unflatten(captured.arguments, tensors).values())


def capture_example(func: Callable[..., Any], example_inputs: Any, **keywords: Any) -> Captured:
    """A tuple holds the arguments. A list is one argument if the model takes it so, and else holds them."""
    if not callable(func):
        raise TypeError(f"func must be a module or a function, not {type(func).__name__}.")
    if isinstance(example_inputs, list):
        with contextlib.suppress(TypeError, AttributeError):
            return capture(func, (example_inputs,), **keywords)
    args = example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,)
    return capture(func, args, **keywords)
