"""Captures a model from `example_inputs`, in each form that AWS's functions take them."""

import contextlib
from collections.abc import Callable
from typing import Any

from ..aot.capture import capture
from ..aot.captured import Captured


def capture_example(func: Callable[..., Any], example_inputs: Any, **keywords: Any) -> Captured:
    """A tuple holds the arguments. A list is one argument if the model takes it so, and else holds them."""
    if not callable(func):
        raise TypeError(f"func must be a module or a function, not {type(func).__name__}.")
    if isinstance(example_inputs, list):
        with contextlib.suppress(TypeError, AttributeError):
            return capture(func, (example_inputs,), **keywords)
    args = example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,)
    return capture(func, args, **keywords)
