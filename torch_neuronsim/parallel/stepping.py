"""Runs the step of any optimizer on the core."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from .._torch import training
from ..errors import FallbackError, FallbackWarning
from .core import compiled, current_options


def step_on_core(optimizer: Optimizer) -> None:
    """From now on `optimizer.step()` is one graph of the backend. If it cannot be, it says so and uses the host."""
    if getattr(optimizer, "_steps_on_core", False):
        return
    on_host = inspect.unwrap(type(optimizer).step, stop=lambda each: not hasattr(each, "hooked"))
    # PyTorch's other wrappers break the graph.
    bare = inspect.unwrap(on_host)
    update: Callable[..., Any] | None = compiled(lambda self: bare(self), is_model=False, fullgraph=True)

    @torch.compiler.disable
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        nonlocal update
        if update and any(each is not None for each in (*args, *kwargs.values())):
            _report_host(self, "it is given a closure")
            update = None
        if update:
            try:
                with torch.no_grad(), _learning_rates_as_tensors(self):
                    return update(self)
            except training.CANNOT_COMPILE as error:
                _report_host(self, f"it cannot be one graph ({str(error).splitlines()[0]})")
                update = None
        return on_host(self, *args, **kwargs)

    training.replace_step(optimizer, step)
    vars(optimizer).update(_steps_on_core=True)


def _report_host(optimizer: Optimizer, reason: str) -> None:
    message = f"{type(optimizer).__name__}.step runs on the host, where no profile sees it, because {reason}."
    policy = current_options().fallback
    if policy == "error":
        raise FallbackError(message)
    if policy == "warn":
        warnings.warn(message, FallbackWarning, stacklevel=4)


@contextmanager
def _learning_rates_as_tensors(optimizer: Optimizer) -> Iterator[None]:
    """A learning rate that is a Python number would be part of the graph, and each new one a compile."""
    rates = [
        (group, group["lr"]) for group in optimizer.param_groups if isinstance(group.get("lr"), int | float)
    ]
    for group, rate in rates:
        group["lr"] = torch.tensor(rate, dtype=torch.float32)
    try:
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate
