"""The module that `torch.jit.load` makes of a saved `NxDModel`. Its methods call the model's."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from ..aot import container, saved

_SOURCE = """
def _apply_to_model(self, method: str, arguments: Any) -> Any:
    return torch.ops.neuronsim.container_apply(self.neuronsim_handle(), method, arguments)

def forward(self, args: List[Tensor], kwargs: Optional[Dict[str, Tensor]] = None) -> Any:
    return self._apply_to_model("forward", (args, kwargs, self.model_name, "default"))

def forward_ranked(
    self, args: List[List[Tensor]], kwargs: Optional[Dict[str, List[Tensor]]] = None, async_mode: bool = False
) -> Any:
    return self._apply_to_model("forward", (args, kwargs, self.model_name, "async" if async_mode else "ranked"))

def set_weights(self, sharded_checkpoint: List[Dict[str, Tensor]]) -> Any:
    return self._apply_to_model("set_weights", (sharded_checkpoint,))

def replace_weights(self, sharded_checkpoint: List[Dict[str, Tensor]]) -> Any:
    return self._apply_to_model("replace_weights", (sharded_checkpoint,))

def to_neuron(self) -> Any:
    return self._apply_to_model("to_neuron", ())

def read_from_neuron_buffer(self, buffer_key: str, rank: int) -> Any:
    return self._apply_to_model("read_from_neuron_buffer", (buffer_key, rank))

def write_to_neuron_buffer(self, tensor: Tensor, buffer_key: str, rank: int) -> Any:
    return self._apply_to_model("write_to_neuron_buffer", (tensor, buffer_key, rank))
"""
_SETTERS = ("set_weights", "replace_weights")
_METHODS = (*_SETTERS, "to_neuron", "read_from_neuron_buffer", "write_to_neuron_buffer")


class Handle:
    """What the module holds. Saving it again keeps the weights, if it came with them or was given them."""

    def __init__(
        self,
        model: torch.nn.Module,
        keys: Container[str],
        serialize: Callable[[bool], bytes],
        with_weights: bool,
    ) -> None:
        self._model, self._keys, self._serialize, self._with_weights = model, keys, serialize, with_weights

    def module(self) -> torch.jit.ScriptModule:
        return container.script_module(saved.SHARDED, self, _SOURCE, attributes={"model_name": "default"})

    def to_bytes(self) -> bytes:
        return self._serialize(self._with_weights)

    def call(self, method: str, *arguments: Any) -> Any:
        if method == "forward":
            args, kwargs, name, mode = arguments
            is_unset = name in ("", "default") and name not in self._keys
            result = self._model(
                *args, model_name=None if is_unset else name, forward_mode=mode, **kwargs or {}
            )
            return _scriptable(result) if mode == "default" else result
        if method not in _METHODS:
            raise AttributeError(f"A saved NxDModel has no method {method!r}.")
        result = getattr(self._model, method)(*arguments)
        self._with_weights |= method in _SETTERS
        return result


def _scriptable(item: Any) -> Any:
    """TorchScript's lists and dicts hold values of one type, so the others become tuples."""
    if not isinstance(item, Mapping | list | tuple):
        return item
    parts = list(item.values() if isinstance(item, Mapping) else item)
    if isinstance(item, tuple) or not all(isinstance(part, torch.Tensor) for part in parts):
        return tuple(map(_scriptable, parts))
    return dict(item) if isinstance(item, Mapping) else parts
