"""Pads a call's inputs up to their buckets, runs a fixed-shape graph, and slices the outputs back."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ... import _torch
from ..._torch import dynamo
from ...compiler.guards import readable
from ...compiler.sizes import SYMBOLIC, Bindings, size_of, symbols_in
from ...errors import OptionError, suggest
from ...lru import LRUCache
from ...options import Bucket, Options
from ...runtime import hbm
from ...runtime.buckets import choose_bucket, first_difference, named_outputs, pad, reference_run, unpad
from ...runtime.runner import is_dry
from .recompiles import subject_of

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]

_MAX_GRAPHS = 64
_MAX_CHECKS = 1024
_OLD_MARK = "_neuronsim_old_mark"


class Bucketed:
    """The compiled form of a Dynamo graph under the `buckets` option."""

    def __init__(self, module: GraphModule, examples: Sequence[Any], options: Options, compiler: Compiler):
        self._module, self._options, self._compiler = module, options, compiler
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._floats = set(filter(_torch.is_python_float, self._inputs))
        parameters = _parameters(subject_of(dynamo.frame_locals()))
        self._names = [_name(node, parameters) for node in self._inputs]
        self._traced = [node.meta["example_value"] for node in self._inputs]
        self._padded = self._padded_dimensions()
        self._check_names(parameters)
        _trace_symbolically(examples, self._padded)
        self._buckets = self._buckets_by_symbol()
        returned: Any = module.graph.output_node().args[0]
        self._outputs = [node.meta["example_value"] for node in returned]
        self._check_outputs()
        self._mutated = [
            n for n, x in enumerate(self._traced) if isinstance(x, torch.Tensor) and _torch.version(x)
        ]
        self._graphs: LRUCache[Hashable, Callable[..., Any]] = LRUCache(_MAX_GRAPHS)
        self._checked: LRUCache[Hashable, None] = LRUCache(_MAX_CHECKS)

    def __call__(self, *args: Any) -> list[Any]:
        real = {
            symbol.name: args[position].shape[axis]
            for position, traced in enumerate(self._traced)
            if isinstance(traced, torch.Tensor)
            for axis, size in enumerate(traced.shape)
            if isinstance(symbol := size_of(size), sympy.Symbol)
        } | {
            str(size_of(x)): arg for x, arg in zip(self._traced, args, strict=True) if isinstance(x, SYMBOLIC)
        }
        wanted = real | {
            each.name: _padded_size(real[each.name], bucket) for each, bucket in self._buckets.items()
        }
        padded = [self._pad(position, arg, Bindings(wanted)) for position, arg in enumerate(args)]
        fixed = {
            node: arg.item() if node in self._floats else arg
            for node, arg in zip(self._inputs, padded, strict=True)
            if node in self._floats or not isinstance(arg, torch.Tensor)
        }
        tensors = [arg for arg in padded if isinstance(arg, torch.Tensor)]
        key = *fixed.values(), *((x.shape, x.stride()) for x in tensors)
        # A bucket may be right when its batch is padded, and wrong when its length is.
        case = key, *(name for name in real if wanted[name] != real[name])
        if self._options.check_padding and wanted != real and not is_dry(args):
            self._checked.get(case, lambda: self._check_padding(args, padded, Bindings(real)))
        outputs = self._graphs.get(key, lambda: self._compile(fixed, tensors))(*tensors)
        for position in self._mutated:
            if padded[position] is not args[position]:
                args[position].copy_(unpad(padded[position], args[position].shape))
        sliced = self._sliced(outputs, Bindings(real))
        # The host does the slicing, so the padding crosses PCIe too.
        hbm.read_on_host(
            x for x, cut in zip(outputs, sliced, strict=True) if torch.is_tensor(x) and cut is not x
        )
        return sliced

    def _padded_dimensions(self) -> dict[int, dict[int, Bucket]]:
        """For each input that the option names, its buckets by axis."""
        found: dict[int, dict[int, Bucket]] = {}
        for bucket in self._options.buckets:
            for position, traced in enumerate(self._traced):
                if self._names[position] == bucket.input and isinstance(traced, torch.Tensor):
                    if not -traced.dim() <= bucket.axis < traced.dim():
                        raise OptionError(
                            f"buckets names dimension {bucket.axis} of {bucket.input!r}, which has {traced.dim()}."
                        )
                    found.setdefault(position, {})[bucket.axis % traced.dim()] = bucket
        if not found:
            first = self._options.buckets[0].input
            inputs = zip(self._names, self._traced, self._inputs, strict=True)
            names = [
                name for name, x, node in inputs if isinstance(x, torch.Tensor) and not dynamo.is_state(node)
            ]
            raise OptionError(
                f"buckets names {first!r}, which is no input of this graph. {suggest(first, names)} "
                "If the model has a graph break, remove it: fullgraph=True shows where it is."
            )
        return found

    def _buckets_by_symbol(self) -> dict[sympy.Symbol, Bucket]:
        found: dict[sympy.Symbol, Bucket] = {}
        for position, axes in self._padded.items():
            for axis, bucket in axes.items():
                size = size_of(self._traced[position].shape[axis])
                if size in (0, 1):
                    continue
                if not isinstance(size, sympy.Symbol):
                    raise OptionError(
                        f"The model needs dimension {axis} of {bucket.input!r} to be {size}, so it cannot be "
                        "padded. Take it out of buckets, and name every input that shares a padded size."
                    )
                if found.setdefault(size, bucket).sizes != bucket.sizes:
                    raise OptionError(
                        f"{bucket.input!r} and {found[size].input!r} share a size; give them the same buckets."
                    )
        for position, traced in enumerate(self._traced):
            for axis, size in enumerate(traced.shape if isinstance(traced, torch.Tensor) else ()):
                shared = symbols_in([size_of(size)]) & found.keys()
                if shared and axis not in self._padded.get(position, ()):
                    raise OptionError(
                        f"Dimension {axis} of {self._names[position]!r} must grow with "
                        f"{found[shared.pop()].input!r}; add it to buckets and pad_values."
                    )
        return found

    def _check_outputs(self) -> None:
        """Padding can be cut off only where it lies at the end of a dimension."""
        for number, traced in enumerate(self._outputs):
            for axis, size in enumerate(
                map(size_of, traced.shape) if isinstance(traced, torch.Tensor) else ()
            ):
                for symbol in symbols_in([size]) & self._buckets.keys():
                    if sympy.expand(size).coeff(symbol) not in (0, 1):
                        raise OptionError(
                            f"Dimension {axis} of output {number} is a multiple of the padded size of "
                            f"{self._buckets[symbol].input!r}, so the padding may lie anywhere in it. "
                            "Flatten or repeat that output outside the compiled function."
                        )

    def _pad(self, position: int, arg: Any, wanted: Bindings) -> Any:
        traced = self._traced[position]
        if position not in self._padded:
            return wanted[size_of(traced)] if isinstance(traced, torch.SymInt) else arg
        shape = wanted.all(map(size_of, traced.shape))
        return pad(arg, shape, next(iter(self._padded[position].values())).fill)

    def _sliced(self, outputs: Sequence[Any], real: Bindings) -> list[Any]:
        def sliced(output: Any, traced: Any) -> Any:
            sizes = [size_of(n) for n in (traced.shape if isinstance(traced, torch.Tensor) else [traced])]
            if not symbols_in(sizes) & self._buckets.keys():
                return output
            if not isinstance(output, torch.Tensor):
                return real[sizes[0]]
            pairs = zip(sizes, output.shape, strict=True)
            shape = tuple(real[s] if symbols_in([s]) & self._buckets.keys() else n for s, n in pairs)
            return output if shape == output.shape else unpad(output, shape).clone()

        return list(map(sliced, outputs, self._outputs))

    def _compile(self, fixed: dict[Node, Any], tensors: list[torch.Tensor]) -> Callable[..., Any]:
        """Trace Dynamo's graph again, with every size and Python scalar a constant."""
        values = {node: value for node, value in fixed.items() if node not in self._floats}
        values |= {
            user: value for node, value in fixed.items() for user in node.users if user.target == "item"
        }
        graph = Graph()
        graph.output(graph.graph_copy(self._module.graph, values))
        module = GraphModule(self._module, graph)
        kept = [(node, values[node]) for node in self._inputs if isinstance(values[node], Node)]
        dynamo.copy_sources(self._module, module, kept)
        mode = _torch.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        with _torch.unset_fake_temporarily(), _torch.tracing(_torch.TracingContext(mode)):
            return self._compiler(module, [mode.from_tensor(x) for x in tensors])

    def _check_padding(self, args: Sequence[Any], padded: Sequence[Any], real: Bindings) -> None:
        # Batch norm writes to its statistics without counting a version.
        is_parameter = [isinstance(x, torch.nn.Parameter) for x in args]
        writable = [
            n
            for n, x in enumerate(args)
            if torch.is_tensor(x) and (n in self._mutated or not is_parameter[n])
        ]
        outputs, written = reference_run(self._module, padded, writable)
        wanted_outputs, wanted_written = reference_run(self._module, args, writable)
        got, want = named_outputs(self._sliced(outputs, real)), named_outputs(wanted_outputs)
        for n in writable:
            got[self._names[n]], want[self._names[n]] = unpad(written[n], args[n].shape), wanted_written[n]
        if found := first_difference(got, want):
            changes = ", ".join(
                f"{self._names[n]} from {list(args[n].shape)} to {list(padded[n].shape)}"
                for n in self._padded
            )
            raise OptionError(
                f"Padding {changes} changed {': '.join(found)}. Mask the padding out in the model, choose "
                "other pad_values, or take dynamic=True in the place of buckets."
            )

    def _check_names(self, parameters: dict[str, str]) -> None:
        """An input that this call leaves out, or that the model does not read, is no misspelling."""
        given = (
            _source_name(name + _torch.keystr(path[:length]), parameters)
            for name, held in dynamo.frame_locals().items()
            for path, _ in _torch.tree_leaves_with_path(held)
            for length in range(len(path) + 1)
        )
        inputs = zip(self._names, self._inputs, strict=True)
        known = {*given, *parameters.values(), *(name for name, node in inputs if not dynamo.is_state(node))}
        for bucket in self._options.buckets:
            if bucket.input not in known and bucket.input not in self._names:
                raise OptionError(
                    f"buckets names {bucket.input!r}, which is no input of the model. "
                    + suggest(bucket.input, known - {"self", "args", "kwargs", "fn"})
                )


def _trace_symbolically(examples: Sequence[Any], padded: dict[int, dict[int, Bucket]]) -> None:
    """Have Dynamo trace the frame again, with a symbol of its own for each padded dimension."""
    tensors = {position: examples[position] for position in padded}
    if unmarked := [position for position, tensor in tensors.items() if not hasattr(tensor, _OLD_MARK)]:
        for position in unmarked:
            old: set[int] = getattr(tensors[position], dynamo.SYMBOLIC_AXES, set())
            setattr(tensors[position], _OLD_MARK, old)
            setattr(tensors[position], dynamo.SYMBOLIC_AXES, old | padded[position].keys())
        dynamo.trace_again("bucketed dimensions must be symbolic")
    for tensor in tensors.values():
        setattr(tensor, dynamo.SYMBOLIC_AXES, vars(tensor).pop(_OLD_MARK))


def _parameters(subject: Any) -> dict[str, str]:
    """The names of a model's arguments, by what a wrapper that takes `*args` calls them."""
    try:
        formals = inspect.signature(getattr(subject, "forward", subject)).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {
        f"args[{n}]" if each.kind < each.VAR_POSITIONAL else each.name: each.name
        for n, each in enumerate(formals)
    }


def _name(placeholder: Node, parameters: dict[str, str]) -> str:
    """An input as the model's author knows it, such as `x` or `batch['ids']`."""
    source = dynamo.source_of(placeholder)
    return _source_name(readable(source), parameters) if source else placeholder.name


def _source_name(name: str, parameters: dict[str, str]) -> str:
    name = re.sub(r"^kwargs\['(\w+)'\]", r"\1", name)
    return re.sub(r"^args\[\d+\]", lambda found: parameters.get(found[0], found[0]), name)


def _padded_size(size: int, bucket: Bucket) -> int:
    chosen = choose_bucket(size, bucket.sizes)
    if chosen is None:
        raise OptionError(
            f"Dimension {bucket.axis} of {bucket.input!r} is {size}, and its largest bucket is "
            f"{bucket.sizes[-1]}. Add a larger bucket, or cut the input."
        )
    return chosen
