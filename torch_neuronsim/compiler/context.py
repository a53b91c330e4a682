"""What passes are told about the compile, and where they leave their decisions."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import sympy
from torch.fx import Node

from .._torch import FakeTensorMode
from ..machine.dtypes import FROM_TORCH, DType
from ..machine.targets import Target
from ..options import Options
from . import graph
from .lowering import Lowering
from .sizes import size_of, to_source

if TYPE_CHECKING:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    from ..plugins import Toolchain

Phase = Literal["inference", "forward", "backward"]


class Place(enum.StrEnum):
    DEVICE = "device"
    LOAD = "load"  # on the device, once for a set of weights
    HOST = "host"
    LAUNCH = "launch"  # arithmetic on sizes and Python scalars, which prepares a launch's arguments


class Placement(NamedTuple):
    """Regions run in the order of their stages."""

    place: Place
    stage: int = 0
    reason: str = ""


class Guard(NamedTuple):
    guard: str
    added_by: str
    reason: str


@dataclass(eq=False)
class Context:
    """One graph's compile."""

    toolchain: Toolchain
    phase: Phase
    fake_mode: FakeTensorMode
    # Inputs that stay on the device between calls, and inputs that stand for Python floats.
    static_inputs: set[Node] = field(default_factory=set)
    float_inputs: set[Node] = field(default_factory=set)
    # How many of the first outputs go back to the host. The others are kept for the backward graph.
    returned_outputs: int | None = None
    current_pass: str = ""

    placements: dict[Node, Placement] = field(default_factory=dict)
    groups: dict[Node, int] = field(default_factory=dict)
    stored_as: dict[Node, DType] = field(default_factory=dict)
    multiplied_as: dict[Node, DType] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    declined_fusions: list[str] = field(default_factory=list)

    @property
    def options(self) -> Options:
        return self.toolchain.options

    @property
    def target(self) -> Target:
        return self.toolchain.target

    @property
    def shape_env(self) -> ShapeEnv | None:
        return self.fake_mode.shape_env

    def lowering(self, node: Node) -> Lowering:
        return self.toolchain.lowerings[node.target]

    def storage_dtype(self, node: Node) -> DType:
        """The dtype in which the node's elements lie in HBM."""
        return self.stored_as.get(graph.owner(node)) or FROM_TORCH[graph.value(node).dtype]

    def guard(self, condition: Any, reason: str) -> bool:
        """The truth of a condition on sizes. Dynamo compiles again when a later call changes it.

        A backward graph cannot be compiled again, so there the answer is True only if it holds for
        every size. Write the condition so that False chooses code that is always right.
        """
        condition = size_of(condition)
        if not isinstance(condition, sympy.Basic) or not condition.free_symbols:
            return bool(condition)
        assert self.shape_env is not None
        known = self.shape_env.bound_sympy(condition)
        if known.is_singleton() or self.phase == "backward":
            return bool(known.lower)
        holds = bool(self.shape_env.evaluate_expr(condition))
        record = Guard(to_source(condition if holds else sympy.Not(condition)), self.current_pass, reason)
        if record not in self.guards:
            self.guards.append(record)
        return holds


@dataclass(frozen=True)
class BlockContext:
    """What a program pass is told. The block's tiles may use the first `sbuf_bytes` of each partition."""

    options: Options
    target: Target
    sbuf_bytes: int
