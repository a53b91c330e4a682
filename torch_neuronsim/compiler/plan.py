"""A compiled graph as data: host steps, and device regions made of kernel calls. It holds no FX."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..machine.dtypes import DType
from ..machine.program import Origin
from .context import Phase, Place
from .graph import Layout
from .guards import Guard
from .sizes import Size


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
    """Kernels that run in one start of the core. `inputs` and `outputs` index `tensors`."""

    place: Place
    tensors: list[TensorSpec]
    launches: list[LaunchSpec]
    inputs: list[int]
    outputs: list[int]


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


class SymbolSource(NamedTuple):
    """Where a call finds a symbol: in an input itself, or in its size or stride along an axis."""

    input: int
    attribute: str | None = None
    axis: int | None = None


@dataclass(eq=False)
class Plan:
    """The graph's inputs fill the first slots, and `constants` some others."""

    phase: Phase
    steps: list[Region | HostStep]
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
