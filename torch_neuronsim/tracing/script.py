"""Writes the TorchScript `forward` of a traced module, so that it is called like the model."""

import hashlib
import keyword
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import torch

from ..aot import container, saved
from ..aot.structure import Structure, named_tuple
from .model import TracedModel

_RESERVED = ("self", "torch", "float", "len", "List", "Dict", "Tensor", "Any", "Tuple", "Optional")


def script(model: TracedModel, kernel: Any = None, preprocessor: Any = None) -> torch.jit.ScriptModule:
    captured, writer = model.graphs[0], _Writer()
    _, parts, names = captured.arguments
    if not all(re.fullmatch(r"[A-Za-z]\w*", n, re.ASCII) and not keyword.iskeyword(n) for n in names) or any(
        name in _RESERVED for name in names
    ):
        names = [f"input_{n}" for n in range(len(names))]
    tensors = [
        x for name, part in zip(names, parts, strict=True) for x in writer.flatten_argument(name, part)
    ]
    lines = [*writer.checks, f"_inputs: List[Tensor] = [{', '.join(tensors)}]"]
    if kernel is None:
        lines.append('_outputs = self._call("forward", _inputs, [])')
    else:
        lines.append("_padded, _index = _kernel(_inputs)")
        if preprocessor is None:
            lines.append('_outputs = self._call("padded", [_index] + _inputs + _padded, [])')
        else:
            lines += [
                f"_shapes: List[List[List[int]]] = {_state_shapes(model)}",
                '_views = _preprocessor(_shapes, self._call("state", [], []), _index)',
                '_outputs = self._call("padded on views", [_index] + _views + _inputs + _padded, [])',
            ]
    lines.append(f"return {writer.build_result(captured.outputs, count())[0]}")
    formals = ["self", *(f"{name}: {_argument_type(part)}" for name, part in zip(names, parts, strict=True))]
    source = "\n    ".join([f"def forward({', '.join(formals)}):", *lines]) + "\n"
    scope = writer.classes | {"_kernel": kernel, "_preprocessor": preprocessor}
    module = container.script_module(saved.ONE_RANK, model, source, attributes=writer.texts, names=scope)
    return container.with_python_errors(module)


def _state_shapes(model: TracedModel) -> list[list[list[int]]]:
    by_bucket = ({s.name: list(s.shape) for s in graph.state} for graph in model.graphs)
    return [[shapes[name] for name in model.settings.shared_state] for shapes in by_bucket]


def _argument_type(structure: Structure) -> str:
    """Its TorchScript type. A Python list passes for a tuple, whose length TorchScript then checks."""
    match structure:
        case ("tensor",):
            return "Tensor"
        case ("value", None):
            return "Optional[Tensor]"
        case ("value", bool() | int() | float() | str() as value):
            return type(value).__name__
        case ("tuple" | "list" | "namedtuple", parts, *_):
            return f"Tuple[{', '.join(map(_argument_type, parts)) or '()'}]"
        case ("dict", parts, keys) if len(types := set(map(_argument_type, parts))) == 1:
            return f"Dict[{_type_of_keys(keys)}, {types.pop()}]"
    raise TypeError("A traced model takes tensors, alone or in tuples, lists and dicts of one kind of value.")


def _type_of_keys(keys: tuple[Any, ...]) -> str:
    if not ((types := {type(key) for key in keys}) <= {str} or types == {int}):
        raise TypeError(f"TorchScript needs a dict's keys to be all strings or all ints, not {list(keys)}.")
    return "int" if int in types else "str"


class _Writer:
    """Writes expressions. A user's text becomes an attribute of the module, and never source."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self.classes: dict[str, Any] = {}
        self.checks: list[str] = []

    def literal(self, value: Any) -> str:
        if value is None or type(value) in (bool, int):
            return repr(value)
        if not isinstance(value, str | float):
            raise TypeError(f"A traced model cannot return a {type(value).__name__}. Return tensors.")
        name = f"text_{len(self.texts)}"
        self.texts[name] = str(value)
        return f"self.{name}" if isinstance(value, str) else f"float(self.{name})"

    def flatten_argument(self, expression: str, structure: Structure) -> Iterator[str]:
        """The tensors of an argument. Anything else in it must be what it was in the trace."""
        kind, *details = structure
        if kind == "tensor":
            yield expression
        elif kind == "value":
            differs = "is not None" if details[0] is None else f"!= {self.literal(details[0])}"
            self._refuse_if(f"{expression} {differs}", f"{expression} was {details[0]!r}")
        else:
            keys = details[1] if kind == "dict" else range(len(details[0]))
            if kind == "dict":
                self._refuse_if(
                    f"len({expression}) != {len(keys)}", f"{expression} had the keys {list(keys)}"
                )
            for key, part in zip(keys, details[0], strict=True):
                yield from self.flatten_argument(f"{expression}[{self.literal(key)}]", part)

    def _refuse_if(self, condition: str, fact: str) -> None:
        message = self.literal(f"{fact} in the trace, and cannot change.")
        self.checks += [f"if {condition}:", f'    self._call("refuse", [], [{message}])']

    def build_result(self, structure: Structure, positions: Iterator[int]) -> tuple[str, str]:
        """An expression that builds a result, and its type."""
        kind, *details = structure
        if kind == "tensor":
            return f"_outputs[{next(positions)}]", "Tensor"
        if kind == "value":
            return self.literal(details[0]), "None" if details[0] is None else type(details[0]).__name__
        given = [self.build_result(part, positions) for part in details[0]]
        items, types = [item for item, _ in given], [each for _, each in given]
        common = types[0] if len(set(types)) == 1 else "Any"
        if kind == "namedtuple" and common == "Tensor":
            # TorchScript has one table of classes, by name.
            name = f"Output_{hashlib.sha256(repr(details[1]).encode()).hexdigest()[:8]}"
            self.classes[name] = named_tuple(name, details[1])
            return f"{name}({', '.join(items)})", name
        if kind in ("tuple", "namedtuple"):
            return f"({''.join(f'{item}, ' for item in items)})", f"Tuple[{', '.join(types) or '()'}]"
        if kind == "list":
            whole, built = f"List[{common}]", f"[{', '.join(items)}]"
        else:
            pairs = (f"{self.literal(key)}: {item}" for key, item in zip(details[1], items, strict=True))
            whole, built = f"Dict[{_type_of_keys(details[1])}, {common}]", f"{{{', '.join(pairs)}}}"
        return f"torch.jit.annotate({whole}, {built})", whole
