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
from .._torch.modules import stores
from ..runtime import between, events
from .calls import Call, checked_call, map_tensors, tensors_in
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
    with checked_call(model, args, kwargs, options) as call:
        run = functools.partial(_run, call, train)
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


def _run(call: Call, train: bool, make: StandIn) -> list[events.Event]:
    made: dict[int, torch.Tensor] = {}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in made:
            wrap = (
                torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor.requires_grad_
            )
            made[id(tensor)] = wrap(make(tensor), tensor.requires_grad)
            dynamo.copy_marks(tensor, made[id(tensor)])
        return made[id(tensor)]

    args, kwargs = map_tensors(stand_in, call.inputs)
    heard: list[events.Event] = []
    with (
        _with_stand_ins(call.model, stand_in),
        torch.set_grad_enabled(train),
        events.muted(heard.append),
        between.watching(),
        # Each estimate is a compile of its own, and a sweep may make any number.
        _torch.dynamo_config.patch(accumulated_recompile_limit=sys.maxsize),
    ):
        outputs = call.compiled()(*args, **kwargs)
        if train:
            _backward(outputs)
    return heard


def _backward(outputs: Any) -> None:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
    roots = [x for x in tensors_in(_torch.tree_leaves(outputs if loss is None else loss)) if x.requires_grad]
    if not roots:
        raise ValueError(
            f"There is no backward pass to include: the model's output, a {type(outputs).__name__}, has no tensor "
            "that requires a gradient. Unfreeze some weights, or return the loss itself."
        )
    torch.autograd.backward(roots, [torch.ones_like(x) for x in roots])


def _tied_to(model: object) -> list[object]:
    """The model, and what it plainly uses if it is a method, a function or a partial one."""
    if isinstance(model, functools.partial):
        return [*_tied_to(model.func), *model.args, *model.keywords.values()]
    if inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        return [*variables.nonlocals.values(), *variables.globals.values()]
    return [model, getattr(model, "__self__", None)]


@contextlib.contextmanager
def _with_stand_ins(model: Callable[..., Any], stand_in: StandIn) -> Iterator[None]:
    tied = torch.nn.ModuleList(each for each in _tied_to(model) if isinstance(each, torch.nn.Module))
    with contextlib.ExitStack() as stack:
        for held in (held for module in tied.modules() for held in stores(module)):
            for name, value in list(held.items()):
                if isinstance(value, torch.Tensor):
                    stack.callback(held.__setitem__, name, value)
                    held[name] = stand_in(value)
        yield
