"""A model with its inputs and options, as users hand them to `estimate`, `explain` and `check_accuracy`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._torch.compiled import uncompiled
from ...errors import OptionError
from ..dynamo.backend import neuronsim
from .replica import Replicator

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class Call(NamedTuple):
    model: Callable[..., Any]
    inputs: Inputs
    options: dict[str, Any]
    dynamic: bool

    def copied(self, replicator: Replicator) -> "Call":
        return self._replace(model=replicator(self.model), inputs=replicator(self.inputs))

    def compiled(self) -> Callable[..., Any]:
        """A compile of its own, which adds no graph to the user's."""
        return torch.compile(  # type: ignore[call-overload]
            self.model, backend=neuronsim, dynamic=self.dynamic, options=self.options, isolate_recompiles=True
        )


@contextlib.contextmanager
def checked_call(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None,
    options: Mapping[str, Any] | None,
) -> Iterator[Call]:
    """If the model is compiled already, its options lie under the given ones."""
    if not isinstance(args, torch.Tensor | tuple | list):
        raise TypeError(
            f"args is a {type(args).__name__}. Give a tensor or a tuple of arguments; "
            "named ones follow it, as in (model, (), {'input_ids': ids})."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            "The model is TorchScript, which has no Python to compile. Give the module that it was made from. "
            "To time a model that was traced for Neuron, call it inside torch_neuronsim.profile()."
        )
    inputs = (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {})
    plain, compiled_with, dynamic = uncompiled(model, neuronsim)
    # In inference mode, a backward pass would be left out without a word.
    with torch.inference_mode(False):
        try:
            yield Call(plain, inputs, compiled_with | dict(options or {}), dynamic)
        except RuntimeError as error:
            # Dynamo wraps what its backend raises, such as the refusal of a target.
            if isinstance(cause := getattr(error, "inner_exception", None), OptionError):
                raise cause from None
            raise
