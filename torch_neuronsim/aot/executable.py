"""A captured graph, compiled by the backend's own pipeline."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .. import _torch
from .._torch import compile_lock, tracing
from ..compiler.context import Context, Place
from ..compiler.plan import Fallback
from ..errors import OptionError, PluginError
from ..extensions.toolchain import load_toolchain
from ..frontend.dynamo import backend
from ..frontend.estimate.dry_run import fake_mode
from ..options import Options
from ..runtime import events
from ..runtime.occupancy import Occupancy
from . import archive, listing, ranges
from .aliasing import overlap, shares_storage
from .captured import Captured
from .specs import Spec

# The options that travel in a file. None of them names code or a folder.
_SAVED_OPTIONS = (
    "target",
    "auto_cast",
    "auto_cast_type",
    "keep_float32",
    "stochastic_rounding",
    "stochastic_rounding_seed",
    "saturate_infinity",
    "native_int64",
    "implicit_integer_downcast",
    "logical_nc_config",
    "fallback",
    "ops_to_partition",
)


class _Variant(NamedTuple):
    """One compile, and the conditions on dynamic sizes under which it holds."""

    conditions: list[sympy.Basic]
    call: Callable[..., Any]


class Executable:
    """A compiled graph. One compile serves every rank and size in range, but an axis of size 1 gets its own."""

    def __init__(
        self,
        captured: Captured,
        options: Options | Mapping[str, Any] | None = None,
        *,
        lazy: bool = False,
        shared: Collection[str] = (),
    ) -> None:
        """`shared` names the weights that are read as they lie, with no work on them at load time."""
        self.captured, self.shared = captured, frozenset(shared)
        self.options = options if isinstance(options, Options) else Options.parse(options)
        self._toolchain = load_toolchain(self.options)
        self.target = self._toolchain.target
        self._specs = (*captured.weights, *captured.state, *captured.inputs)
        self._variants: list[_Variant] = []
        self._is_from_file = False
        if not lazy:
            self._compiled(captured.dynamic_sizes())

    def run(
        self,
        weights: Mapping[str, torch.Tensor],
        state: Mapping[str, torch.Tensor],
        inputs: Sequence[torch.Tensor],
    ) -> list[torch.Tensor]:
        """The flat outputs. What one graph only reads may be another's state, so `state` is searched first."""
        captured, shapes = self.captured, [x.shape for x in inputs]
        if reason := captured.mismatch(shapes):
            raise RuntimeError(f"{reason} Trace it for these shapes too, or with dynamic_shapes.")
        named = ChainMap[str, torch.Tensor](state, weights, captured.constants)  # type: ignore[arg-type]
        held = [_find_tensor(spec, named) for spec in (*captured.weights, *captured.state)]
        for spec, x in zip(self._specs, (*held, *inputs), strict=True):
            if (x.dtype, x.device.type) != (spec.dtype, "cpu"):
                raise RuntimeError(
                    f"{spec.name!r} is {x.dtype} on {x.device}, and was traced as {spec.dtype} on cpu. Convert it."
                )
        for n in captured.written_inputs:
            if any(overlap(inputs[n], other) for other in (*inputs[:n], *inputs[n + 1 :])):
                raise RuntimeError(
                    f"The model writes to {captured.inputs[n].name!r}, which shares memory with another input. "
                    "Pass a clone."
                )
        call, tensors = self._compiled(captured.dynamic_sizes(shapes)), [*held, *inputs]
        written = [
            *range(len(captured.weights), len(held)),
            *(len(held) + n for n in captured.written_inputs),
        ]
        with torch.no_grad():
            dense = [x.detach().resolve_conj().resolve_neg().contiguous() for x in tensors]
            # A call that is refused changes nothing.
            before = {n: dense[n].clone() for n in written if captured.reads}
            try:
                outputs = self._checked(list(call(*dense)))
            except Exception:
                for n, old in before.items():
                    dense[n].copy_(old)
                raise
            for n in written:
                if not shares_storage(tensors[n], dense[n]):
                    tensors[n].copy_(dense[n])
        return outputs

    def _checked(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """The model's outputs, once the values that follow them are found to be those of the trace."""
        count = len(results) - len(self.captured.reads)
        rounding = 0.0 if self.options.auto_cast == "none" else 2 * torch.finfo(torch.bfloat16).eps
        for read, got in zip(self.captured.reads, results[count:], strict=True):
            read.check(got, rounding)
        return results[:count]

    def footprint(self) -> dict[str, int]:
        """Bytes of HBM for weights, state, activations and scratch, at the example's sizes."""
        return Occupancy(self.dry_run).peak()

    def fallbacks(self) -> list[Fallback]:
        """The ops that run on the host."""
        return [
            x for event in self.dry_run if isinstance(event, events.PlanRun) for x in event.plan.fallbacks
        ]

    def rearranged_weights(self) -> set[str]:
        """The weights from which the load program makes a packed, cast or folded copy."""
        plans = (event.plan for event in self.dry_run if isinstance(event, events.PlanRun))
        loads = (region for plan in plans for region in plan.regions if region.place is Place.LOAD)
        recipes = (region.tensors[made].recipe for region in loads for made in region.outputs)
        slots = {slot for recipe in recipes if recipe for slot in recipe.weights}
        return {spec.name for slot, spec in enumerate(self.captured.weights) if slot in slots}

    def reading_as_stored(self, names: Collection[str]) -> Executable:
        """This executable, compiled again if it would keep a copy of its own of one of these tensors."""
        if not names or self.rearranged_weights().isdisjoint(names):
            return self
        return Executable(self.captured, self.options, shared={*self.shared, *names})

    def to_bytes(self) -> bytes:
        if self.options.kernels:
            raise OptionError(
                "A saved model cannot hold the files of `kernels`. Call those kernels from the model."
            )
        options = {name: value for name, value in vars(self.options).items() if name in _SAVED_OPTIONS}
        options["logical_nc_config"] = self.target.cores
        return archive.pack(
            "executable",
            {"graph": self.captured.to_bytes(), "options": options, "shared": sorted(self.shared)},
        )

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The executable") -> Executable:
        """It compiles when it is first run or measured."""
        with archive.unpacked(data, "executable", name) as fields:
            if unknown := fields["options"].keys() - set(_SAVED_OPTIONS):
                raise ValueError(f"it sets the option {unknown.pop()!r}, which a file may not")
            loaded = cls(
                Captured.from_bytes(fields["graph"], "its graph"),
                Options(**fields["options"]),
                lazy=True,
                shared=fields["shared"],
            )
        loaded._is_from_file = True
        return loaded

    @functools.cached_property
    def dry_run(self) -> list[events.Event]:
        return next(joint_dry_runs([(self, {})]))

    def _compiled(self, sizes: Sequence[int]) -> Callable[..., Any]:
        def find() -> _Variant | None:
            return next((v for v in self._variants if ranges.first_unmet(v.conditions, sizes) is None), None)

        variant = find()
        if variant is None:
            with compile_lock, _blaming_the_file() if self._is_from_file else contextlib.nullcontext():
                # Another thread may have compiled it meanwhile.
                variant = find()
                if variant is None:
                    variant = self._compile(sizes)
                    self._variants.append(variant)
        return variant.call

    def _compile(self, sizes: Sequence[int]) -> _Variant:
        path = self.captured.path_for(sizes)
        symbols = ranges.Symbols(sizes, path.conditions)

        def adjust(module: GraphModule, context: Context) -> None:
            inputs = module.graph.find_nodes(op="placeholder")
            context.static_inputs = set(inputs[: len(self._specs) - len(self.captured.inputs)])
            weights = zip(inputs, self.captured.weights, strict=False)
            context.shared_inputs = {node for node, spec in weights if spec.name in self.shared}
            # Passes must choose code that serves the whole range.
            context.assumed.bounded = symbols.symbols

        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            tracing(_torch.TracingContext(symbols.mode)),
        ):
            module = listing.decode(path.graph)
            call = backend.compile_module(self._toolchain, module, symbols.fakes(self._specs), adjust)
        ones = [ranges.axis(n) > 1 if size > 1 else ranges.axis(n) <= 1 for n, size in enumerate(sizes)]
        return _Variant([*ones, *path.conditions, *symbols.assumed()], call)


def joint_footprint(members: Sequence[tuple[Executable, Mapping[str, torch.Tensor]]]) -> dict[str, int]:
    """The footprint of executables that take turns on a core, each with its weights. Shared ones count once."""
    return Occupancy([event for log in joint_dry_runs(members) for event in log]).peak()


def joint_dry_runs(
    members: Sequence[tuple[Executable, Mapping[str, torch.Tensor]]],
) -> Iterator[list[events.Event]]:
    """The log of a dry run of each executable. Weights and state that they share are one allocation."""
    # A host op whose result's size depends on values needs symbols for it.
    mode, fakes = fake_mode(ShapeEnv()), dict[object, torch.Tensor]()
    for executable, weights in members:
        call = executable._compiled(executable.captured.dynamic_sizes())
        keys = [id(weights[spec.name]) if spec.name in weights else spec for spec in executable._specs]
        with compile_lock, mode, torch.no_grad(), events.recording(exclusive=True) as log:
            for key, spec in zip(keys, executable._specs, strict=True):
                fakes.setdefault(key, torch.empty(spec.shape, dtype=spec.dtype, device="cpu"))
            call(*(fakes[key] for key in keys))
        yield log


@contextlib.contextmanager
def _blaming_the_file() -> Iterator[None]:
    """Loading checks a graph's form. Whether its ops take their arguments shows only when it is traced."""
    try:
        yield
    except (OptionError, PluginError):
        raise
    except Exception as error:
        raise archive.FormatError(
            f"The saved model's graph cannot be compiled ({error}). Trace and save the model again."
        ) from error


def _find_tensor(spec: Spec, named: Mapping[str, torch.Tensor]) -> torch.Tensor:
    found = spec.find(named)
    if found is None or found.shape != spec.shape:
        fault = "is missing" if found is None else f"has shape {list(found.shape)}"
        raise RuntimeError(
            f"{spec.name!r} {fault}; the model was traced with one of shape {list(spec.shape)}."
        )
    return found
