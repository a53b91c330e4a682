"""Runs a model on tensors that have no values, so that everything happens but the execution."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _torch
from ..backend import neuronsim
from .compiled import uncompiled
from .profile import Profile, profile


def estimate(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    train: bool = False,
) -> Profile:
    """The profile that a run would give, with no values computed. Weights may be on the meta device."""
    with profile() as recorded:
        dry_run(model, args, kwargs, options, train)
    return recorded


def dry_run(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None,
    options: Mapping[str, Any] | None,
    train: bool,
) -> None:
    mode = _torch.FakeTensorMode(allow_non_fake_inputs=True)
    fakes: dict[int, torch.Tensor] = {}

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in fakes:
            with mode:
                # PyTorch picks some ops by device, so a meta tensor must pass for one on the CPU.
                made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
            wrap = (
                torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor.requires_grad_
            )
            fakes[id(tensor)] = wrap(made, tensor.requires_grad)
            marks = {name: mark for name, mark in vars(tensor).items() if "_dynamo_" in name}
            vars(fakes[id(tensor)]).update(marks)
        return fakes[id(tensor)]

    args, kwargs = _torch.tree_map_only(
        torch.Tensor, fake, ((args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {}))
    )
    with contextlib.ExitStack() as stack:
        model, compiled_with, dynamic = stack.enter_context(uncompiled(model))
        options = compiled_with | dict(options or {})
        if isinstance(model, torch.nn.Module):
            named = itertools.chain(
                model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
            )
            stack.enter_context(_torch.reparametrize_module(model, {name: fake(x) for name, x in named}))
        stack.enter_context(torch.set_grad_enabled(train))
        stack.enter_context(mode)
        compiled = torch.compile(  # type: ignore[call-overload]
            model, backend=neuronsim, dynamic=dynamic, options=options, isolate_recompiles=True
        )
        outputs = _torch.tree_leaves(compiled(*args, **kwargs or {}))
        if train:
            roots = [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
            torch.autograd.backward(roots, [torch.empty_like(x) for x in roots])
