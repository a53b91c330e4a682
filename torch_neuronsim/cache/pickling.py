"""Entries as pickles that can name our own records, sympy's expressions and PyTorch's ops, and no more."""

import dataclasses
import enum
import functools
import io
import operator
import pickle
import sys
from collections.abc import Callable
from typing import Any

import sympy
import torch

from .. import _torch
from ..compiler import size_functions
from ..extensions.fingerprint import OWN_PACKAGES
from ..machine.dtypes import DType
from ..machine.instruction import Instruction

_CONTAINERS = {
    "builtins": ("complex", "range", "slice", "list", "dict", "int"),
    "collections": ("Counter", "OrderedDict", "defaultdict"),
    "torch": ("Size", "device"),
    "torch.fx.immutable_collections": ("immutable_dict", "immutable_list"),
}


class Unstorable(Exception):
    """The compile holds something that no entry can, such as a subgraph or a function defined in another."""


def name_of(function: Any) -> str:
    """The name of a function on sizes and scalars."""
    if function not in size_functions.NAMES:
        raise Unstorable(f"a graph calls {function}")
    return size_functions.NAMES[function]


def tensor_bytes(tensor: Any) -> bytes:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        raise Unstorable(f"a constant is a {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise Unstorable("a constant is sparse or quantised")
    with _torch.unset_fake_temporarily():
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.view(tensor.shape).copy_(tensor.detach())
        return flat.view(torch.uint8).numpy().tobytes()


def reference(item: Any) -> tuple[Any, ...] | None:
    """Plain data for a thing of PyTorch's that pickle would refuse, or would load by running code."""
    if isinstance(item, _torch.OpOverload):
        return "op", item.namespace, item.__name__
    if isinstance(item, torch.layout | torch.memory_format):
        return "setting", str(item).removeprefix("torch.")
    if isinstance(item, torch.Tensor):
        return "tensor", tensor_bytes(item), item.dtype, tuple(item.shape), item.stride()
    if callable(item) and not isinstance(item, type | sympy.Basic):
        return "function", name_of(item)
    return None


def resolve(kind: str, *details: Any) -> Any:
    """The inverse of `reference`."""
    if kind == "op":
        return operator.attrgetter(".".join(details))(torch.ops)
    if kind == "setting":
        return getattr(torch, details[0])
    if kind == "function":
        return size_functions.FUNCTIONS[details[0]]
    content, dtype, shape, strides = details
    with _torch.unset_fake_temporarily():
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        if content:
            tensor.copy_(torch.frombuffer(bytearray(content), dtype=dtype).view(shape))
        return tensor


def dumps(item: Any, refer: Callable[[Any], Any] | None = None) -> bytes:
    stream = io.BytesIO()
    pickler = (
        type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(refer)})
        if refer
        else pickle.Pickler
    )
    try:
        pickler(stream, pickle.HIGHEST_PROTOCOL).dump(item)
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
        raise Unstorable(str(error)) from error
    return stream.getvalue()


def loads(content: bytes | None, resolver: Callable[..., Any] = resolve) -> Any:
    """None if there is no content, or if it names something that is not allowed or no longer exists."""
    if content is None:
        return None
    try:
        return _Unpickler(content, resolver).load()
    except Exception:
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, resolver: Callable[..., Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._resolver = resolver

    def persistent_load(self, identity: Any) -> Any:
        return self._resolver(*identity)

    def find_class(self, module: str, name: str) -> Any:
        return _allowed(module, name)


def _allowed(module: str, name: str) -> Any:
    found = functools.reduce(getattr, name.split("."), sys.modules[module])
    if name in _CONTAINERS.get(module, ()) or isinstance(found, DType | torch.dtype | sympy.Basic):
        return found
    if isinstance(found, type):
        is_record = dataclasses.is_dataclass(found) or issubclass(found, tuple | enum.Enum)
        is_ours = found.__module__.partition(".")[0] in OWN_PACKAGES
        if (is_record and is_ours) or issubclass(found, sympy.Basic | Instruction):
            return found
    raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a cache entry")
