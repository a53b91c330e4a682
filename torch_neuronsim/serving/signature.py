"""Matches example inputs, and later a call's inputs, to the parameters of a model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ..errors import suggest

_Value = TypeVar("_Value")


class ModelParamInfo(NamedTuple):
    """A parameter of the model. `is_positional` means that it has no default, however its value is passed."""

    param_name: str
    is_positional: bool


class ProvidedArgInfo(NamedTuple):
    param_name: str
    is_positional: bool
    tensor: torch.Tensor


def match_examples(
    model: Callable[..., Any], args: object, kwargs: object
) -> tuple[list[ModelParamInfo], list[ProvidedArgInfo]]:
    """The model's parameters, and the examples given for them, both in the signature's order."""
    parameters = _parameters(model)
    if not isinstance(args, torch.Tensor | tuple | None):
        raise ValueError(f"args must be None, a tensor or a tuple of tensors, not a {type(args).__name__}.")
    if not isinstance(kwargs, Mapping | None):
        raise ValueError(f"kwargs must be a dict from names to tensors, not a {type(kwargs).__name__}.")
    positional = (args,) if isinstance(args, torch.Tensor) else args or ()
    by_position = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
    if len(positional) > len(by_position):
        raise ValueError(f"Too many positional arguments: {len(positional)} given for {by_position}.")
    given = by_name([each.name for each in parameters], positional, kwargs or {}, ValueError)
    for name, value in given.items():
        if not isinstance(value, torch.Tensor):
            raise ValueError(
                f"Argument {name!r} must be a tensor, not a {type(value).__name__}. "
                "Give the parameter that value as its default, or make it an attribute of the model."
            )
    infos = [ModelParamInfo(each.name, each.default is each.empty) for each in parameters]
    if missing := [name for name, required in infos if required and name not in given]:
        raise ValueError(f"Missing required arguments: {missing}. Give an example tensor for each.")
    if not given:
        raise ValueError("At least one input tensor must be given, in args or kwargs.")
    return infos, [
        ProvidedArgInfo(*info, given[info.param_name]) for info in infos if info.param_name in given
    ]


def by_name(
    names: Sequence[str], args: Sequence[_Value], kwargs: Mapping[str, _Value], error: type[Exception]
) -> dict[str, _Value]:
    """Arguments by their parameters' names, in the order of `names`."""
    if len(args) > len(names):
        raise error(f"Too many positional arguments: {len(args)} given for {list(names)}.")
    given = dict(zip(names, args, strict=False))
    for name in kwargs:
        if name not in names:
            raise error(f"Unexpected keyword argument {name!r}. {suggest(name, names)}")
        if name in given:
            raise error(f"Argument {name!r} is given both by position and by keyword.")
    given.update(kwargs)
    return {name: given[name] for name in names if name in given}


def _parameters(model: Callable[..., Any]) -> list[inspect.Parameter]:
    if not callable(model):
        raise ValueError(f"The model must be a module or a callable, not {model!r}.")
    signature = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    parameters = list(signature.parameters.values())
    if not parameters:
        raise ValueError("The model takes no parameters; it needs at least one input tensor.")
    for each in parameters:
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise NotImplementedError(
                f"The model takes {each.replace(annotation=each.empty)}, and buckets are found by the names "
                "of their inputs. Wrap it in a module whose forward names each input."
            )
    return parameters
