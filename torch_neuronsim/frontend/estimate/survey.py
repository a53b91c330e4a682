"""Finds out which layers of a model do the same, by running all of its Python on fake tensors.

Layers are judged by their calls of torch, with every constant and the source of every tensor, and never by their looks.
A call that was met before is answered from memory, so a layer costs a hundredth of what compiling it does.
"""

import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ... import _torch
from ..._torch.modules import call_path
from ...pytree import tensors_in


class Seam(NamedTuple):
    """Two successive layers and what joins them. The first seam has no layer before it, and the last none after.

    `after` has the layer's calls and the tensors that it shares with others.
    """

    before: Hashable
    between: Hashable
    after: Hashable


class Survey(NamedTuple):
    """`order` has the layers as they were called. `inputs` are the ids of the tensors that were read and not made."""

    order: list[nn.Module]
    seams: list[Seam]
    inputs: set[int]
    results: dict[nn.Module, int | None]


@dataclass(eq=False, slots=True)
class _Value:
    """A tensor. `place` is its segment and its number among the results of that, unless it came from outside."""

    tensor: Callable[[], Tensor | None]
    place: tuple[int, int] | None
    readers: set[int] = field(default_factory=set)


@dataclass
class _Segment:
    """The calls in one layer, or between two."""

    layer: nn.Module | None = None
    calls: list[Hashable] = field(default_factory=list)
    inputs: dict[_Value, int] = field(default_factory=dict)
    results: list[_Value] = field(default_factory=list)


def survey(run: Callable[[], object], layers: Collection[nn.Module], weights: Collection[int]) -> Survey:
    """Call it under a fake mode, on a copy of the model. `weights` are the ids of all parameters and buffers."""
    recorder, lengths = _Recorder(), dict[nn.Module, int | None]()

    def leave(layer: nn.Module, _args: object, result: object) -> None:
        lengths[layer] = len(result) if isinstance(result, tuple) else None
        recorder.segments.append(_Segment())

    forms = {layer: _form(layer) for layer in layers}
    for layer in layers:
        layer.register_forward_pre_hook(lambda x, _: recorder.segments.append(_Segment(x)), prepend=True)
        layer.register_forward_hook(leave)
    with _torch.as_if_compiling(), recorder:
        outputs = run()
    seams = _seams(recorder.segments, forms, weights)
    del outputs
    order = [each.layer for each in recorder.segments if each.layer is not None]
    return Survey(order, seams, {key for key, x in recorder.values.items() if x.place is None}, lengths)


def _form(layer: nn.Module) -> Hashable:
    """What calls of torch do not show: names, weights that are never read, and what else Dynamo would meet."""
    modules = tuple((name, call_path(module)) for name, module in layer.named_modules())
    return modules, tuple((name, x.dtype, x.shape) for name, x in _torch.own_tensors(layer))


def _seams(
    segments: Sequence[_Segment], forms: Mapping[nn.Module, Hashable], weights: Collection[int]
) -> list[Seam]:
    shared: dict[_Value, int] = {}

    def sources(number: int) -> tuple[Hashable, ...]:
        layer = segments[number].layer
        own = set() if layer is None else {id(x) for _, x in _torch.own_tensors(layer)}

        def source(value: _Value) -> Hashable:
            if value.place and max(value.readers) <= value.place[0] + 2:
                return number - value.place[0], value.place[1]
            is_foreign = id(value.tensor()) in weights and id(value.tensor()) not in own
            if value.place or is_foreign or len(value.readers) > 1:
                return shared.setdefault(value, len(shared))
            return None

        return tuple(map(source, segments[number].inputs))

    def kept(segment: _Segment) -> Hashable:
        return tuple(n for n, value in enumerate(segment.results) if value.tensor() is not None)

    seams, before = [], None
    for number in range(0, len(segments), 2):
        gap, wiring, after = segments[number], sources(number), None
        if number + 1 < len(segments) and (layer := segments[number + 1].layer) is not None:
            taken = sources(number + 1)
            after = forms[layer], tuple(segments[number + 1].calls), tuple(x for x in taken if type(x) is int)
            wiring += taken
        outliving = number and kept(segments[number - 1]), kept(gap)
        seams.append(Seam(before, (tuple(gap.calls), wiring, outliving), after))
        before = after
    return seams


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.segments = [_Segment()]
        self.values: dict[int, _Value] = {}
        self._answers: dict[Hashable, Callable[[], Any]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") == "__get__" and not isinstance(found := func(*args), Tensor):
            return found
        operands: list[Tensor] = []
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        call = func, _described(args, operands), _described(kwargs, operands), modes
        if answer := self._answers.get(call):
            result = answer()
        elif not operands:
            result = func(*args, **kwargs)
        else:
            with torch.no_grad():
                result = func(*args, **kwargs)
            if answer := _answer_like(result, operands):
                self._answers[call], result = answer, answer()
        results, segment, number = tensors_in(result), self.segments[-1], len(self.segments) - 1
        if results or result is None:
            segment.calls.append((call, *map(self._read, operands)))
        for tensor in results:
            if not self._known(tensor):
                self.values[id(tensor)] = _Value(weakref.ref(tensor), (number, len(segment.results)))
                segment.results.append(self.values[id(tensor)])
        return result

    def _known(self, tensor: Tensor) -> _Value | None:
        value = self.values.get(id(tensor))
        return value if value and value.tensor() is tensor else None

    def _read(self, tensor: Tensor) -> int:
        """A result of this segment by its number, and any other tensor by a negative one."""
        segment, number = self.segments[-1], len(self.segments) - 1
        value = self.values[id(tensor)] = self._known(tensor) or _Value(lambda: tensor, None)
        value.readers.add(number)
        if value.place and value.place[0] == number:
            return value.place[1]
        return ~segment.inputs.setdefault(value, len(segment.inputs))


def _described(argument: Any, operands: list[Tensor]) -> tuple[Any, ...]:
    """Its tensors are added to `operands`."""
    if isinstance(argument, Tensor):
        operands.append(argument)
        return argument.dtype, argument.shape, argument.stride(), argument.requires_grad
    if isinstance(argument, tuple | list):
        return tuple([_described(each, operands) for each in argument])
    if isinstance(argument, dict):
        return tuple([(name, _described(each, operands)) for name, each in argument.items()])
    if isinstance(argument, slice):
        return slice, _described((argument.start, argument.stop, argument.step), operands)
    return type(argument), argument if isinstance(argument, Hashable) else object()


def _answer_like(result: Any, operands: Sequence[Tensor]) -> Callable[[], Any] | None:
    """Makes new tensors like those of the result, unless one of those is an operand or has values."""
    parts = result if type(result) is tuple else (result,)
    is_new = all(x is not operand for x in parts for operand in operands)
    if not is_new or not all(isinstance(x, _torch.FakeTensor) and x.constant is None for x in parts):
        return None
    makers = list(map(_torch.fakes_like, parts))
    return (lambda: tuple([make() for make in makers])) if parts is result else makers[0]
