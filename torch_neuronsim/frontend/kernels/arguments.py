"""A kernel's arguments and results: their structure, and tensors and arrays as the chip's memory.

Dynamo traces `flatten` and `unflatten`, so they keep to plain Python.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from ...machine import dtypes
from ...machine.dtypes import DType
from ...machine.errors import ProgramError
from ...machine.memory import View
from ...machine.targets import Target
from ...nki.language import NKIObject

# The position of a leaf, or a type with the names and the structures of its parts. Python's own containers go
# by name, since Dynamo cannot call a type that it has as a constant.
Structure = Any

_FROM_TORCH = (
    dtypes.FROM_TORCH
    | {t.storage: t for t in (dtypes.uint16, dtypes.uint32, dtypes.float8_e5m2, dtypes.float8_e4m3fn)}
    | {torch.float8_e8m0fnu: dtypes.float8_e8m0fnu}
)
# torch's nearest type to the chip's float8_e4m3 agrees with it up to 240.
TO_TORCH = {t: t.storage for t in dtypes.BY_NAME.values()} | {
    dtypes.bool_: torch.bool,
    dtypes.float8_e8m0fnu: torch.float8_e8m0fnu,
    dtypes.float8_e4m3: torch.float8_e4m3fn,
}


class Parameter(NamedTuple):
    """A tensor as a kernel sees it."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def flatten(item: Any, leaves: list[Any]) -> Structure:
    """Add to `leaves` all that the item holds in sequences, dicts, dataclasses and NKIObjects."""
    if isinstance(item, list | tuple):
        names, parts = None, list(item)
    elif type(item) is dict:
        names, parts = tuple(item), list(item.values())
    elif isinstance(item, NKIObject) or (
        hasattr(type(item), "__dataclass_fields__") and not isinstance(item, View | torch.Tensor)
    ):
        names = (
            tuple(item.__dict__)
            if hasattr(item, "__dict__")
            else tuple(f.name for f in dataclasses.fields(cast(Any, item)))
        )
        parts = [getattr(item, name) for name in names]
    else:
        leaves.append(item)
        return len(leaves) - 1
    kind = type(item)
    return (
        kind.__name__ if kind in (tuple, list, dict) else kind,
        names,
        tuple([flatten(part, leaves) for part in parts]),
    )


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return leaves[structure]
    kind, names, inner = structure
    parts = [unflatten(each, leaves) for each in inner]
    if isinstance(kind, str):
        return (
            dict(zip(names, parts, strict=True))
            if kind == "dict"
            else parts
            if kind == "list"
            else tuple(parts)
        )
    if names is None:
        return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
    made = object.__new__(kind)
    for name, part in zip(names, parts, strict=True):
        object.__setattr__(made, name, part)
    return made


def dtype_of(given: torch.dtype | np.dtype, kernel: str, target: Target) -> DType:
    if given is torch.float8_e4m3fn:
        return dtypes.e4m3_of(target.generation)
    if isinstance(given, torch.dtype):
        found = _FROM_TORCH.get(given)
    else:
        name = given.names[0] if given.names and len(given.names) == 1 else given.name
        found = dtypes.BY_NAME.get("bool_" if name == "bool" else name) if given.isnative else None
    if found is None or found.itemsize != given.itemsize:
        raise ProgramError(
            f"{kernel} was given a {given} tensor, which the chip lacks; cast it, as to float32"
        )
    return found


def from_array(array: np.ndarray, dtype: DType) -> torch.Tensor:
    """A tensor on the array's memory, or on a copy where torch cannot share that."""
    if not array.flags.writeable or any(n < 0 or n % array.itemsize for n in array.strides):
        array = array.copy()
    return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(dtype.storage)


def to_array(tensor: torch.Tensor, dtype: DType) -> np.ndarray:
    return dtypes.bits(tensor).numpy().view(dtype.dtype)
