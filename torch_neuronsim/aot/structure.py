"""How tensors nest in a model's arguments and results, as data that needs none of the model's classes."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

# ("tensor",), ("value", constant), ("tuple" or "list", parts), ("dict" or "record", parts, keys),
# or ("namedtuple", parts, fields, name).
Structure: TypeAlias = tuple[Any, ...]


class Record(collections.OrderedDict[str, Any]):
    """What a Hugging Face output or a dataclass becomes: its items go by key, attribute or position."""

    def __getitem__(self, key: Any) -> Any:
        return self.to_tuple()[key] if isinstance(key, int | slice) else super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The model's output has no {name!r}; it has {', '.join(self)}.")
        return self[name]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def flatten(item: Any) -> tuple[list[torch.Tensor], Structure]:
    tensors: list[torch.Tensor] = []

    def parts(items: Iterable[Any]) -> tuple[Structure, ...]:
        return tuple(map(visit, items))

    def visit(item: Any) -> Structure:
        if isinstance(item, torch.Tensor):
            tensors.append(item)
            return ("tensor",)
        if item is None or isinstance(item, int | float | str | torch.dtype):
            return "value", item
        if isinstance(item, Mapping):
            return "record" if dataclasses.is_dataclass(item) else "dict", parts(item.values()), tuple(item)
        if dataclasses.is_dataclass(item):
            names = tuple(field.name for field in dataclasses.fields(item))
            return "record", parts(getattr(item, name) for name in names), names
        if isinstance(item, tuple) and (fields := getattr(item, "__match_args__", None)):
            return "namedtuple", parts(item), tuple(fields), type(item).__name__
        # Hugging Face's caches iterate over their layers.
        if isinstance(item, Iterable) and not hasattr(item, "__array__"):
            return "list" if isinstance(item, list) else "tuple", parts(item)
        raise TypeError(
            f"A traced model cannot take or return a {type(item).__name__}. "
            "Use tensors, alone or in tuples, lists and dicts."
        )

    return tensors, visit(item)


def unflatten(structure: Structure, tensors: Iterable[Any]) -> Any:
    return _build(structure, iter(tensors))


def _build(structure: Structure, tensors: Iterator[Any]) -> Any:
    kind, *details = structure
    if kind == "tensor":
        return next(tensors)
    if kind == "value":
        return details[0]
    parts = [_build(part, tensors) for part in details[0]]
    if kind == "namedtuple":
        return named_tuple(details[2], details[1])(*parts)
    if kind in ("dict", "record"):
        return (dict if kind == "dict" else Record)(zip(details[1], parts, strict=True))
    return {"tuple": tuple, "list": list}[kind](parts)


@functools.cache
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """`namedtuple` refuses any name that is not an identifier."""
    return collections.namedtuple(name, fields)
