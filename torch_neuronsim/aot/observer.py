"""Watches a model's Python as it is traced, for what the tracer does not see."""

import sys
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.overrides import TorchFunctionMode

from .. import _torch
from .._torch import capturing
from .aliasing import shares_storage
from .model_tensors import ModelTensors

_GIVE_NUMBERS = ("item", "tolist", "__int__", "__float__", "__index__", "__complex__")
_GIVE_ARRAYS = ("numpy", "__array__")
_GIVE_COPIES = ("tolist", *_GIVE_ARRAYS)
_GIVE_SIZES = ("shape", "size", "numel", "nelement", "__len__", "unbind", "split", "chunk")
_GIVE_MEMORY = ("__dlpack__", "data_ptr")


class NeedsValues(Exception):
    """The model asked for the values of a tensor that has none."""


class Observer(TorchFunctionMode):
    """Gives each node an origin: the innermost module, and file and line outside PyTorch, that made it."""

    def __init__(self, model_tensors: ModelTensors, stop_at_reads: bool) -> None:
        super().__init__()
        # Copies of the tensors that Python took as lists or arrays, and the tensors whose sizes it asked for.
        self.copies: list[Node] = []
        self.measured: set[Node] = set()
        self._arrays: list[tuple[Any, bytes, str]] = []
        self._paths = {id(module): path for path, module in reversed(model_tensors.modules)}
        self._held = [entry.tensor for entry in model_tensors.all]
        self._stop_at_reads = stop_at_reads

    def record_origins(self) -> None:
        """Give an origin to each node that the caller's callees make from now on."""
        self._outermost = sys._getframe(1).f_code
        self._tracer = get_proxy_mode().tracer  # type: ignore[union-attr]
        create = self._tracer.create_node

        def create_node(*args: Any, **kwargs: Any) -> Node:
            node = create(*args, **kwargs)
            if self._stop_at_reads and capturing.is_read_by_tolist(node):
                raise NeedsValues("it calls tolist")
            node.meta["origin"] = self._origin()
            return node

        self._tracer.create_node = create_node  # type: ignore[method-assign]

    def nodes(self) -> list[Node]:
        return list(self._tracer.graph.nodes)

    def node_of(self, tensor: torch.Tensor) -> Node:
        """The node of its present value. A tensor from outside the trace gets one."""
        if get_proxy_slot(tensor, self._tracer, None) is None:
            tensor = tensor.detach()
        return get_proxy_slot(tensor, self._tracer).proxy.node

    def check_arrays(self) -> None:
        for array, before, line in self._arrays:
            if array.tobytes() != before:
                raise RuntimeError(
                    f"The array that the model takes at {line} shares a tensor's memory and is then written "
                    "to, which a trace cannot follow. Copy the array, or work on the tensor."
                )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Dynamo traces the functions of a `cond` or a loop, and this with them.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        name, owner = getattr(func, "__name__", ""), getattr(func, "__self__", None)
        # `.data` would hide a tensor from the tracer.
        if owner is torch.Tensor.data:
            return args[0].detach() if name == "__get__" else args[0].copy_(args[1])
        name = "shape" if owner is torch.Tensor.shape else name
        if isinstance(func, _torch.OpOverload) or not args or not isinstance(args[0], torch.Tensor):
            return func(*args, **(kwargs or {}))
        tensor = args[0]
        if name in _GIVE_MEMORY:
            raise RuntimeError(
                f"The model takes a tensor's memory with {name} at {self._line()}, which a trace cannot "
                "follow. Pass the tensor itself, or wrap that code in a custom operator."
            )
        if isinstance(tensor, _torch.FakeTensor):
            is_frozen = name in _GIVE_NUMBERS and self._stop_at_reads and tensor.constant is None
            if is_frozen or name in _GIVE_ARRAYS:
                raise NeedsValues(f"it calls {name}")
        elif get_proxy_slot(tensor, self._tracer, None) is not None:
            if name in _GIVE_COPIES:
                self.copies.append(self.node_of(tensor.clone()))
            elif name in _GIVE_SIZES:
                self.measured.add(self.node_of(tensor))
        elif name in _GIVE_COPIES and any(shares_storage(tensor, x) for x in self._held):
            raise RuntimeError(
                f"At {self._line()} the model reads one of its tensors through a closure or a global, which "
                "a trace cannot follow. Use the module's attribute."
            )
        result = func(*args, **(kwargs or {}))
        if name in _GIVE_ARRAYS:
            self._arrays.append((result, result.tobytes(), self._line()))
        return result

    def _line(self) -> str:
        return "{1}:{2}".format(*self._origin())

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
