"""A compiled graph as data: host steps, and device regions made of kernel calls. It holds no FX."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from ..machine.control import Assumption, If, Loop, Read, walk
from ..machine.dtypes import DType
from ..machine.program import Origin
from .context import Phase, Place
from .graph import Layout
from .guards import Guard
from .sizes import Size, symbols_in


@dataclass(frozen=True)
class Kernel:
    """Python source in the kernel language. It takes HBM tensors, then the values of symbols."""

    name: str
    source: str
    # Objects that the source names and cannot import, such as a rule defined inside a function.
    bound_names: tuple[tuple[str, Any], ...] = ()
    # The file that the source was read from, if a user has edited it.
    path: str | None = None


class Group(NamedTuple):
    """Ops that share a kernel, in graph order, and those of their results that must reach HBM."""

    nodes: list[Node]
    stored: list[Node]


class KernelCall(NamedTuple):
    """What a code generator returns. Each tensor is a layout over the memory that a node owns."""

    kernel: Kernel
    tensors: list[tuple[Node, Layout]]
    symbols: list[Size]
    # Base tensors that are read one tile at a time, just before that tile of the results is written.
    overwritable: frozenset[Node] = frozenset()


class Role(enum.StrEnum):
    WEIGHT = "weights"
    STATE = "state"
    ACTIVATION = "activations"


class Recipe(NamedTuple):
    """How the load program makes a result: the slots of the weights, and a digest of the work on them."""

    weights: tuple[int, ...]
    work: str


class TensorSpec(NamedTuple):
    """A buffer of a region. `slot` is set for an input or an output."""

    layout: Layout
    dtype: torch.dtype
    stored_as: DType
    slot: int | None = None
    role: Role = Role.ACTIVATION
    recipe: Recipe | None = None


class LaunchSpec(NamedTuple):
    kernel: Kernel
    tensors: tuple[tuple[int, Layout], ...]
    symbols: tuple[Size, ...]
    origin: Origin
    ops: tuple[str, ...]


@dataclass(eq=False)
class Region:
    """Kernels that run in one start of the core. `inputs` and `outputs` index `tensors`.

    The body is a program's, with sizes for its numbers. A register stands in them as its `register_symbol`.
    """

    place: Place
    tensors: list[TensorSpec]
    body: Sequence[LaunchSpec | Read | Loop | If]
    inputs: list[int]
    outputs: list[int]

    @property
    def launches(self) -> list[LaunchSpec]:
        """As they are written."""
        return [step for step in walk(self.body) if isinstance(step, LaunchSpec)]

    @property
    def registers(self) -> dict[sympy.Symbol, int]:
        steps = (step for step in walk(self.body) if isinstance(step, Read | Loop))
        numbers = (step.register if isinstance(step, Read) else step.counter for step in steps)
        return {register_symbol(number): number for number in numbers}

    @property
    def symbols(self) -> list[sympy.Symbol]:
        """Those that a call gives values to."""
        layouts, sizes = [spec.layout for spec in self.tensors], set[Size]()
        for step in walk(self.body):
            if isinstance(step, LaunchSpec):
                layouts += [layout for _, layout in step.tensors]
                sizes.update(step.symbols)
            elif isinstance(step, Read):
                sizes.add(step.offset)
            else:
                sizes.update((step.decider, *(step.assumption.values if step.assumption else ())))
        sizes.update(size for shape, strides, offset in layouts for size in (*shape, *strides, offset))
        return sorted(symbols_in(sizes) - self.registers.keys(), key=str)


def register_symbol(register: int) -> sympy.Symbol:
    return sympy.Symbol(f"p{~register}", integer=True)


@dataclass(frozen=True)
class Slot:
    """Stands for the value of an earlier step, among a host step's arguments or the graph's outputs."""

    index: int


class Fallback(NamedTuple):
    op: str
    reason: str
    line: str

    def __str__(self) -> str:
        return f"{self.op} runs on the host: {self.reason}" + (f" (at {self.line})" if self.line else "")


class HostStep(NamedTuple):
    """A call on the host. Without a `fallback` it computes no tensor: it is a view or a launch argument."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    slot: int
    fallback: Fallback | None = None


class SizeRead(NamedTuple):
    """Gives a symbol its value: the integer in a slot's tensor or, with an `axis`, that tensor's size.

    A run without values has no integer, and takes the `assumption`.
    """

    symbol: str
    slot: int
    axis: int | None = None
    assumption: Assumption | None = None


class SymbolSource(NamedTuple):
    """Where a call finds a symbol: in an input itself, or in its size or stride along an axis."""

    input: int
    attribute: str | None = None
    axis: int | None = None


@dataclass(eq=False)
class Plan:
    """The graph's inputs fill the first slots, and `constants` some others."""

    phase: Phase
    steps: list[Region | HostStep | SizeRead]
    outputs: Any
    symbols: dict[str, SymbolSource]
    constants: dict[int, Any]
    guards: list[Guard] = field(default_factory=list)
    declined_fusions: list[str] = field(default_factory=list)

    @property
    def regions(self) -> list[Region]:
        return [step for step in self.steps if isinstance(step, Region)]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [step.fallback for step in self.steps if isinstance(step, HostStep) and step.fallback]

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for region in self.regions for launch in region.launches))


class Subplan(NamedTuple):
    """A subgraph that writes its results into its last inputs. The plan has one device region.

    Each tensor among its inputs is a number among the `ControlFlow`'s tensors, with an offset from that one's start.
    """

    plan: Plan
    inputs: Mapping[int, tuple[int, Size]]


class ControlFlow(NamedTuple):
    """What a higher-order op does in the place of a kernel. `temporaries` are among its tensors, and in no graph."""

    steps: Sequence[Subplan | Read | Loop | If]
    tensors: list[tuple[Node, Layout]]
    temporaries: list[Node]
    overwritable: frozenset[Node] = frozenset()
