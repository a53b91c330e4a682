"""Watches a model's Python as it is traced, for what the tracer does not see."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode

from .. import _torch

_GIVE_NUMBERS = ("item", "tolist", "__int__", "__float__", "__index__")
_GIVE_ARRAYS = ("numpy", "__array__")


class NeedsValues(Exception):
    """The model asked for the values of a tensor that has none."""


class Watcher(TorchFunctionMode):
    """Gives each node an origin: the innermost module, and file and line outside PyTorch, that made it."""

    def __init__(self, modules: Sequence[tuple[str, torch.nn.Module]], stop_at_reads: bool) -> None:
        super().__init__()
        self.reads: list[tuple[str, str, int]] = []
        self._paths = {id(module): path for path, module in reversed(modules)}
        self._stop_at_reads = stop_at_reads

    def note_origins(self) -> None:
        """From now on, in the caller's callees."""
        self._outermost = sys._getframe(1).f_code
        tracer = get_proxy_mode().tracer  # type: ignore[union-attr]
        create = tracer.create_node

        def create_node(*args: Any, **kwargs: Any) -> Node:
            node = create(*args, **kwargs)
            node.meta["origin"] = self._origin()
            return node

        tracer.create_node = create_node  # type: ignore[method-assign]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        # `.data` would hide a tensor from the tracer.
        if getattr(func, "__self__", None) is torch.Tensor.data:
            return args[0].detach() if name == "__get__" else args[0].copy_(args[1])
        if name in _GIVE_NUMBERS + _GIVE_ARRAYS and not isinstance(func, _torch.OpOverload):
            self.reads.append(self._origin())
            if isinstance(args[0], _torch.FakeTensor) and (self._stop_at_reads or name in _GIVE_ARRAYS):
                known = args[0].constant
                if known is None or name in _GIVE_ARRAYS:
                    raise NeedsValues(f"it calls {name}")
        return func(*args, **(kwargs or {}))

    def _origin(self) -> tuple[str, str, int]:
        path, line = None, None
        frame: Any = sys._getframe(1)
        while frame and frame.f_code is not self._outermost and (path is None or line is None):
            if path is None and frame.f_code.co_name == "forward":
                path = self._paths.get(id(frame.f_locals.get("self")))
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if line is None and package not in ("torch", "torch_neuronsim", "contextlib"):
                line = frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        file, number = line or ("", 0)
        return path or "", file, number
