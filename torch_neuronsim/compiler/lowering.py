"""The table entry that says an op runs on the device. The partitioner and the fuser read nothing else."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node


class Kind(enum.Enum):
    """How an op iterates over its elements, which decides what it can share a kernel with."""

    POINTWISE = enum.auto()  # each element from the same place of its broadcast inputs
    REDUCTION = enum.auto()  # each row of its first input by itself; `axes` lie along the row
    PRODUCT = enum.auto()  # tiles that come out of PSUM, which pointwise ops can finish; `axes` are columns
    KERNEL = enum.auto()  # a whole kernel of its own


@dataclass(frozen=True, eq=False)
class Lowering:
    """How `op` runs on the device.

    For the default kind, `rule(out, *args)` is a function in the kernel language. It gets the result to
    fill (a tuple, if the op has several), then as many of the op's arguments as it names.
    """

    op: Any
    rule: Callable[..., Any]
    kind: Kind = Kind.KERNEL
    # Returns why this node cannot run on the device, or None if it can.
    refuse: Callable[[Node], str | None] | None = None
    axes: Callable[[Node], Sequence[int]] | None = None
    # Arguments that the Tensor engine multiplies, which auto-cast narrows, by position. Each maps to a
    # function from its rank to the order of axes in which a weight is best stored, or to None.
    multiplied: Mapping[int, Callable[[int], Sequence[int]] | None] = field(default_factory=dict)
    # Whether an element's value depends on its position, which keeps the steps of a loop from sharing a block.
    uses_positions: bool = False
    # Whether the rule is right when its result is given the memory of its first argument, or of one in that list.
    in_place: bool = False
    # Whether the rule is right when auto-cast stores its float32 tensors in a narrower dtype.
    any_storage: bool = False
