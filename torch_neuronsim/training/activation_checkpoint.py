"""Activation checkpointing: the backward pass recomputes a module's activations instead of keeping them."""

from collections.abc import Callable, Iterator

from torch import nn

from .._torch import training
from .._torch.training import checkpoint_wrapper
from ..pipeline import NxDPPModel


def apply_activation_checkpointing(
    model: nn.Module,
    checkpoint_wrapper_fn: Callable[[nn.Module], nn.Module] = checkpoint_wrapper,
    check_fn: Callable[[nn.Module], bool] = lambda _: True,
) -> None:
    """Wrap the submodules that `check_fn` picks or, in a pipeline, this rank's transformer layers."""
    inner = model.module if getattr(model, "pp_enabled", False) else model
    if isinstance(inner, NxDPPModel):
        inner.checkpoint_layers(checkpoint_wrapper_fn)
    else:
        training.apply_activation_checkpointing(model, checkpoint_wrapper_fn, check_fn)


def repeated_layers(model: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists that hold modules of one class, as a transformer's layers are held."""
    if isinstance(model, nn.ModuleList) and len({type(each) for each in model}) == 1:
        yield from model
    else:
        for child in model.children():
            yield from repeated_layers(child)
