"""Finds the loss in a model's output, by a spec that mirrors that output and has `True` at the loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx


def find_loss(output: Any, spec: Any) -> Any:
    """With no spec, the loss is the output itself or its item "loss". Parts of the output may be proxies."""
    if isinstance(output, Mapping) and "loss" in output and spec is None:
        return output["loss"]
    found = _marked(output, True if spec is None else spec)
    if len(found) != 1:
        raise RuntimeError(
            f"output_loss_value_spec must have one True, at the loss; {spec!r} has {len(found)}"
        )
    return found[0]


def checked(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise RuntimeError(f"output_loss_value_spec must mark a loss of one element, and it marks {found}")
    return loss


def _marked(output: Any, spec: Any) -> list[Any]:
    if spec is False or spec is None:
        return []
    # What a Hugging Face model returns answers to names and positions alike, and leaves out what is None.
    is_loose = isinstance(output, fx.Proxy) or hasattr(output, "to_tuple")
    if spec is True and isinstance(output, fx.Proxy):
        return [output]
    if isinstance(spec, Mapping):
        fits = is_loose or (isinstance(output, Mapping) and spec.keys() == output.keys())
        parts = list(spec.items())
    elif isinstance(spec, tuple | list):
        fits = is_loose or (isinstance(output, tuple | list) and len(spec) == len(output))
        parts = list(enumerate(spec))
    else:
        fits = False
    try:
        if fits:
            return [loss for key, part in parts if part for loss in _marked(output[key], part)]
    except LookupError:
        pass
    raise RuntimeError(
        f"output_loss_value_spec has {spec!r} where the model returns {_outline(output)}. "
        "Mirror the output, with True at the loss and False elsewhere."
    )


def _outline(output: Any) -> str:
    if isinstance(output, Mapping):
        return f"a {type(output).__name__} of {list(output)}"
    if isinstance(output, tuple | list):
        return f"a {type(output).__name__} of {len(output)}"
    return "a tensor" if isinstance(output, fx.Proxy) else repr(output)
