"""Runs a model on tensors that have no values, so that everything happens but the execution."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _torch
from .._torch import dynamo
from .._torch.compiled import uncompiled
from .._torch.modules import stores
from ..backend import neuronsim
from ..options import Options
from ..runtime import between, events
from .profile import Profile
from .recording import profile_of

StandIn = Callable[[torch.Tensor], torch.Tensor]


def estimate(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    train: bool = False,
) -> Profile:
    """The profile that a run would give, with no values computed. Weights may be on the meta device."""
    return profile_of(dry_run(model, args, kwargs, options, train))


def dry_run(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None,
    options: Mapping[str, Any] | None,
    train: bool,
) -> list[events.Event]:
    """What a run would announce. A model whose Python asks for values is run in earnest, on copies."""
    inputs = (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {})
    with uncompiled(model, neuronsim) as (plain, compiled_with, dynamic):
        options = compiled_with | dict(options or {})
        if isinstance(plain, torch.nn.Module):
            Options.parse(options).check_kept_modules(dict(plain.named_modules()))
        run = functools.partial(_run, plain, inputs, options, dynamic, train)
        try:
            with _torch.FakeTensorMode(allow_non_fake_inputs=True):
                return run(_without_values)
        except _torch.NEEDS_VALUES as error:
            needs = error
        with torch.random.fork_rng(devices=[]):
            return run(functools.partial(_copy, needs))


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    # PyTorch picks some ops by device, so a meta tensor must pass for one on the CPU.
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")


def _copy(needs: Exception, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        raise ValueError(
            f"What the model does depends on the values of its tensors ({needs}), and one is on the meta "
            "device. Give it real weights and inputs, or estimate a part that does not depend on values."
        ) from needs
    return tensor.detach().clone()


def _run(
    model: Callable[..., Any], inputs: Any, options: dict[str, Any], dynamic: bool, train: bool, make: StandIn
) -> list[events.Event]:
    made: dict[int, torch.Tensor] = {}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in made:
            wrap = (
                torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor.requires_grad_
            )
            made[id(tensor)] = wrap(make(tensor), tensor.requires_grad)
            dynamo.copy_marks(tensor, made[id(tensor)])
        return made[id(tensor)]

    args, kwargs = _torch.tree_map_only(torch.Tensor, stand_in, inputs)
    heard: list[events.Event] = []
    with (
        _with_stand_ins(model, stand_in),
        torch.set_grad_enabled(train),
        events.muted(heard.append),
        between.watching(),
        # Each estimate is a compile of its own, and a sweep may make any number.
        _torch.dynamo_config.patch(accumulated_recompile_limit=sys.maxsize),
    ):
        compiled = torch.compile(  # type: ignore[call-overload]
            model, backend=neuronsim, dynamic=dynamic, options=options, isolate_recompiles=True
        )
        outputs = compiled(*args, **kwargs)
        loss = getattr(outputs, "loss", None)
        roots = [
            x
            for x in _torch.tree_leaves(outputs if loss is None else loss)
            if getattr(x, "requires_grad", False)
        ]
        if train and roots:
            torch.autograd.backward(roots, [torch.ones_like(x) for x in roots])
    return heard


@contextlib.contextmanager
def _with_stand_ins(model: Callable[..., Any], stand_in: StandIn) -> Iterator[None]:
    """Replace the tensors of a module, or of those that a method or a function is plainly tied to."""
    tied = [model, getattr(model, "__self__", None)]
    if inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        tied += [*variables.nonlocals.values(), *variables.globals.values()]
    with contextlib.ExitStack() as stack:
        for module in torch.nn.ModuleList(
            each for each in tied if isinstance(each, torch.nn.Module)
        ).modules():
            for held in stores(module):
                tensors = {name: x for name, x in held.items() if isinstance(x, torch.Tensor)}
                stack.callback(held.update, tensors)
                held.update({name: stand_in(x) for name, x in tensors.items()})
        yield
