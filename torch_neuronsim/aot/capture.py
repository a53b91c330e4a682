"""Traces a model to a graph of ATen ops, as the model called them: nothing is decomposed yet.

This is the tracer under `torch.export`, used directly so that the model's tensors may be on the meta device,
may be rebound, and may be real ones when its Python asks for values.
"""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _torch
from .._torch import capturing, compile_lock
from ..compiler.sizes import size_of
from . import listing, ranges, structure
from .captured import Captured
from .holdings import Holding, Holdings
from .specs import Spec
from .watcher import NeedsValues, Watcher

aten = torch.ops.aten

_READS_A_VALUE = (aten.item.default, aten.is_nonzero.default, aten._local_scalar_dense.default)


class FrozenValueWarning(UserWarning):
    """A model's Python read a tensor's value, and the trace keeps what it did with the example's."""


def capture(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    aliases: Mapping[torch.Tensor, int] | None = None,
    freeze_items: bool = False,
) -> Captured:
    """`aliases` maps tensors of the model to the flat outputs that hold their next values.

    A branch on a tensor's value is fixed as the example takes it. The result of `.item()` stays in the graph,
    for the host to read, unless `freeze_items` fixes that too.
    """
    with compile_lock, torch.inference_mode(False), torch.no_grad():
        tracer = _Tracer(model, args, kwargs or {}, dynamic_shapes, aliases or {})
        try:
            return tracer.without_values(freeze_items)
        except (NeedsValues, *_torch.NEEDS_VALUES) as error:
            if tracer.dims or any(x.is_meta for x in tracer.tensors):
                raise RuntimeError(
                    "What the model does depends on the values in a tensor, so it can be traced only with "
                    "real weights and inputs, and without dynamic_shapes. Use torch.where or torch.cond."
                ) from error
        with torch.random.fork_rng(devices=[]):
            return tracer.with_values()


def _names(model: Callable[..., Any], count: int) -> list[str]:
    """The names of the first positional parameters."""
    try:
        formals = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model).parameters
    except (TypeError, ValueError):
        return [f"input_{n}" for n in range(count)]
    named = [name for name, each in formals.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return named[:count] + [f"input_{n}" for n in range(len(named), count)]


class _Tracer:
    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        dynamic_shapes: Any,
        aliases: Mapping[torch.Tensor, int],
    ) -> None:
        self._model, self._positional, self._holdings = model, len(args), Holdings(model)
        arguments = dict(zip(_names(model, len(args)), args, strict=True))
        if repeated := arguments.keys() & kwargs.keys():
            raise TypeError(f"The argument {repeated.pop()!r} is given both by position and by name.")
        arguments |= kwargs
        inputs, self._arguments = structure.flatten(arguments)
        names = []
        for name, given in arguments.items():
            count = len(structure.flatten(given)[0])
            names += [name] if isinstance(given, torch.Tensor) else [f"{name}[{n}]" for n in range(count)]
        dims = ranges.dims_by_tensor(dynamic_shapes, list(arguments), list(arguments.values()))
        self.dims = [dim for each in dims for dim in each.values()]
        self._inputs = tuple(
            # PyTorch would take a size of 1 for a constant.
            Spec(name, tuple(max(n, 2) if a in d else n for a, n in enumerate(x.shape)), x.dtype, tuple(d))
            for name, x, d in zip(names, inputs, dims, strict=True)
        )
        held = self._holdings.all
        self._held = [
            Spec(h.names[0], tuple(h.tensor.shape), h.tensor.dtype, aliases=tuple(h.names[1:])) for h in held
        ]
        self.tensors = [*(holding.tensor for holding in held), *inputs]
        self._aliases = {h: index for x, index in aliases.items() for h in held if h.tensor is x}
        if len(self._aliases) < len(aliases):
            raise ValueError(
                "input_output_aliases has a key that is no parameter, buffer or attribute of the model. "
                "Use the tensor objects that the model holds."
            )

    def without_values(self, stop_at_reads: bool) -> Captured:
        axes = [(spec, axis) for spec in self._inputs for axis in spec.dynamic]
        sizes, conditions = [spec.shape[axis] for spec, axis in axes], ranges.declared(self.dims)
        if ranges.first_unmet(conditions, sizes) is not None:
            raise ValueError(f"The example's sizes {sizes} are not among those that dynamic_shapes allows.")
        symbols = ranges.Symbols(sizes, conditions)
        fakes = symbols.fakes([*self._held, *self._inputs])
        with symbols.mode, _torch.enable_python_dispatcher():
            module = self._trace(fakes, stop_at_reads)
        for (spec, axis), dim, size in zip(axes, self.dims, symbols.sizes, strict=True):
            if ranges.must_vary(dim) and isinstance(size_of(size), int):
                raise ValueError(
                    f"The model works only if axis {axis} of {spec.name!r} is {size}, or fixes it with int() "
                    "or len(). Leave that axis out of dynamic_shapes."
                )
        return self._captured(module, tuple(dict.fromkeys([*conditions, *symbols.assumed()])))

    def with_values(self) -> Captured:
        module = self._trace([x.detach().clone(memory_format=torch.contiguous_format) for x in self.tensors])
        reads = [node for node in module.graph.nodes if node.target in _READS_A_VALUE and not node.users]
        origins = [*self._watcher.reads, *(node.meta["origin"] for node in reads)]
        lines = dict.fromkeys(f"{file}:{line}" for _, file, line in origins)
        for node in reads:
            module.graph.erase_node(node)
        warnings.warn(
            f"The model reads the values in a tensor (at {', '.join(lines)}), and the trace "
            "keeps what it did with the example's. Use torch.where if other inputs should take another path.",
            FrozenValueWarning,
            stacklevel=4,
        )
        return self._captured(module, ())

    def _trace(self, tensors: list[torch.Tensor], stop_at_reads: bool = False) -> GraphModule:
        self._watcher = Watcher(self._holdings.modules, stop_at_reads)
        return capturing.trace(lambda *given: self._call(given), *tensors)

    def _call(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self._watcher.note_origins()
        held, inputs = tensors[: len(self._held)], tensors[len(self._held) :]
        versions, storages = [_torch.version(x) for x in tensors], set(map(_torch.storage_identity, tensors))
        arguments = list(structure.unflatten(self._arguments, inputs).items())
        # PyTorch's handler keeps sizes symbolic where they serve as indices.
        with (
            self._holdings.replaced(held),
            self._watcher,
            capturing.SymbolicIndices() if self.dims else nullcontext(),
        ):
            args, kwargs = arguments[: self._positional], arguments[self._positional :]
            outputs, self._outputs = structure.flatten(self._model(*(x for _, x in args), **dict(kwargs)))
            nexts = [self._next_value(*pair, outputs) for pair in zip(self._holdings.all, held, strict=True)]

        def apart(x: torch.Tensor) -> torch.Tensor:
            return x.clone() if _torch.storage_identity(x) in storages else x

        outputs = list(map(apart, outputs))
        for old, new in [(old, apart(new)) for old, new in zip(held, nexts, strict=True) if new is not old]:
            old.copy_(new)
        self._written = {n for n, x in enumerate(tensors) if _torch.version(x) != versions[n]}
        return outputs

    def _next_value(self, holding: Holding, old: torch.Tensor, outputs: list[torch.Tensor]) -> torch.Tensor:
        name = holding.names[0]
        new: torch.Tensor | None = old
        if holding in self._aliases:
            if not 0 <= (index := self._aliases[holding]) < len(outputs):
                raise ValueError(
                    f"{name} is aliased to output {index}, and there are {len(outputs)} outputs."
                )
            new = outputs[index]
        else:
            new = next((x for table, key in holding.places if (x := table.get(key)) is not old), old)
        if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
            became = "None" if new is None else f"{new.dtype}{list(new.shape)}"
            raise RuntimeError(
                f"{name} is {old.dtype}{list(old.shape)} and becomes {became}. State must keep its shape and dtype."
            )
        return new

    def _captured(self, module: GraphModule, conditions: tuple[Any, ...]) -> Captured:
        nodes, count = module.graph.find_nodes(op="placeholder"), len(self._held)
        written = self._written
        weights = [n for n in range(count) if n not in written and nodes[n].users]
        state = [n for n in range(count) if n in written]
        for n in reversed([*weights, *state, *range(count, len(nodes))]):
            if (first := next(iter(module.graph.nodes))) is not nodes[n]:
                first.prepend(nodes[n])
        for n in set(range(count)) - {*weights, *state}:
            module.graph.erase_node(nodes[n])
        unsaved = [
            n for n in weights if not (self._holdings.all[n].is_in_state_dict or self.tensors[n].is_meta)
        ]
        return Captured(
            _torch.tree_map_only(torch.Tensor, _snapshot, listing.encode(module)),
            tuple(self._held[n] for n in weights),
            tuple(self._held[n] for n in state),
            self._inputs,
            {self._held[n].name: _snapshot(self.tensors[n]) for n in unsaved},
            tuple(sorted(n - count for n in written if n >= count)),
            self._arguments,
            self._outputs,
            conditions,
        )


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta or isinstance(tensor, _torch.FakeTensor):
        raise ValueError("The model uses a tensor that has no values and no name. Register it as a buffer.")
    return tensor.detach().clone(memory_format=torch.contiguous_format)
