"""Programs: launches of kernels, which call shared, straight-line blocks. Loops and branches may hold either."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import control
from .control import Fork, If, Index, Loop, Read
from .dtypes import DType
from .instruction import Instruction
from .isa.collective import Collective
from .isa.dma import DmaCopy
from .isa.tensor import NcMatmul
from .memory import Memory, Tile


class Carried(NamedTuple):
    """Whether a tile holds values from before a block, and whether it does for after it."""

    live_in: bool
    live_out: bool


@dataclass(eq=False)
class Block:
    """Straight-line instructions, which mean what they do when run one after another.

    Each engine issues its own in `issue_order`, a list of positions, or else in the order of the list.
    The block's tiles may use the first `sbuf_bytes` of a partition; the rest holds resident tiles.
    Kernels that stream operands alternate `parity` 0 and 1, so that each avoids the SBUF of the one before.
    """

    name: str
    instructions: list[Instruction] = field(default_factory=list)
    sbuf_bytes: int | None = None
    parity: int = 0
    issue_order: list[int] | None = None
    # In a user's kernel: the resident tiles that are alive here, anywhere on chip, and the core that has them.
    carried: dict[Tile, Carried] = field(default_factory=dict)
    core: int = 0

    @property
    def is_collective(self) -> bool:
        """A collective has a block to itself, and nothing on chip outlives it but what is `carried`."""
        return len(self.instructions) == 1 and isinstance(self.instructions[0], Collective)

    def streamed(self) -> list[DmaCopy]:
        """The loads that feed the Tensor engine's products directly, which are mostly of weights."""
        products = (each for each in self.instructions if isinstance(each, NcMatmul) and not each.rearranges)
        multiplied = {operand.storage for each in products for operand in (each.stationary, each.moving)}
        loads = (
            each for each in self.instructions if isinstance(each, DmaCopy) and each.src.memory is Memory.HBM
        )
        return [each for each in loads if each.dst.storage in multiplied]

    def carried_lifetimes(self) -> dict[Tile, list[int]]:
        spans = self.lifetimes(resident=True) if self.carried else {}
        whole = [0, len(self.instructions)]
        return {
            tile: [whole[end] if is_live else spans.get(tile, whole)[end] for end, is_live in enumerate(ends)]
            for tile, ends in self.carried.items()
        }

    def lifetimes(self, resident: bool = False) -> dict[Tile, list[int]]:
        """The first and last instruction of each of the block's own tiles, or its `resident` ones, by first use."""
        spans: dict[Tile, list[int]] = {}
        for position, instruction in enumerate(self.instructions):
            for _, view in instruction.operands():
                if isinstance(view.storage, Tile) and view.storage.resident == resident:
                    spans.setdefault(view.storage, [position, position])[1] = position
        return spans

    def listing(self) -> str:
        order = self.issue_order or range(len(self.instructions))
        lines = (f"{n:6}  {self.instructions[n].engine:6}  {self.instructions[n]}" for n in order)
        return "\n".join([f"block {self.name}:", *lines])


def peak_bytes(lifetimes: dict[Tile, list[int]], size: Callable[[Tile], int]) -> tuple[int, int]:
    """The most bytes of a partition that are alive at once, and the instruction at which they are."""
    changes = [
        (at, sign * size(tile))
        for tile, (first, last) in lifetimes.items()
        for at, sign in ((first, 1), (last + 1, -1))
    ]
    live, peak = 0, (0, 0)
    for position, change in sorted(changes):
        live += change
        if live > peak[0]:
            peak = live, position
    return peak


class Buffer(NamedTuple):
    """An allocation in HBM, of `size` elements."""

    dtype: DType
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Origin(NamedTuple):
    """What a launch came from: its kernel, and the model's module and line."""

    kernel: str
    module: str = ""
    line: str = ""


class Call(NamedTuple):
    """A block, on its kernel's arguments. `shifts` moves some of them by a number of elements."""

    block: Block
    shifts: Mapping[int, Index] = {}


KernelStep = Call | Read | Loop | If | Fork


def shifted(steps: Sequence[KernelStep], shifts: Mapping[int, Index]) -> tuple[KernelStep, ...]:
    """The steps, with some of the kernel's arguments further on."""

    def moved(step: Call | Read) -> Call | Read:
        if isinstance(step, Read):
            return step._replace(offset=step.offset + shifts.get(step.buffer, 0))
        return step._replace(
            shifts={n: step.shifts.get(n, 0) + shifts.get(n, 0) for n in (*step.shifts, *shifts)}
        )

    return control.mapped(steps, moved)


def calls_in(steps: Sequence[KernelStep]) -> Iterator[Call]:
    """As they are written."""
    return (step for step in control.walk(steps) if isinstance(step, Call))


@dataclass(eq=False)
class Body:
    """A kernel at one set of sizes. Equal launches share it."""

    steps: tuple[KernelStep, ...]

    @functools.cached_property
    def blocks(self) -> list[Block]:
        return list(dict.fromkeys(call.block for call in calls_in(self.steps)))

    @functools.cached_property
    def reads_stale(self) -> bool:
        """Whether it reads memory that it has not written, as a user's kernel may for padding."""
        return any(each.stale for block in self.blocks for each in block.instructions)


class Launch(NamedTuple):
    """One run of a kernel. Each of its arguments is a buffer of the program, from an offset in elements."""

    origin: Origin
    bases: tuple[tuple[int, Index], ...]
    body: Body


ProgramStep = Launch | Read | Loop | If


@dataclass(eq=False)
class Program:
    """What one start of the core runs.

    `inputs` are the buffers that hold values at the start, and `outputs` those that must at the end.
    Any other buffer exists from the first launch that names it to the last. One that is kept in SBUF has
    no size in HBM.
    """

    buffers: list[Buffer]
    body: Sequence[ProgramStep]
    inputs: frozenset[int]
    outputs: frozenset[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.buffers, self.body, self.inputs, self.outputs)

    @functools.cached_property
    def launches(self) -> list[Launch]:
        """As they are written. A launch's number is its place here."""
        return [step for step in control.walk(self.body) if isinstance(step, Launch)]

    @functools.cached_property
    def launch_numbers(self) -> dict[int, int]:
        """By the `id` of each launch."""
        return {id(launch): number for number, launch in enumerate(self.launches)}

    def blocks(self) -> list[Block]:
        bodies = dict.fromkeys(launch.body for launch in self.launches)
        return list(dict.fromkeys(block for body in bodies for block in body.blocks))

    @functools.cached_property
    def buffer_spans(self) -> dict[int, list[int]]:
        """Each buffer's first and last launch. One that a loop shares with the outside lives through all of it."""
        spans: dict[int, list[int]] = {}
        loops, number, last = [], 0, len(self.launches) - 1
        for step in control.walk(self.body):
            if isinstance(step, Loop):
                loops.append(
                    (number, number + sum(isinstance(x, Launch) for x in control.walk(step.body)) - 1)
                )
            for buffer in buffers_named(step):
                spans.setdefault(buffer, [min(number, last)] * 2)[1] = min(number, last)
            number += isinstance(step, Launch)
        for (start, stop), (buffer, span) in itertools.product(loops, spans.items()):
            is_shared = span[0] < start or span[1] > stop or buffer in self.inputs or buffer in self.outputs
            if is_shared and span[0] <= stop and span[1] >= start:
                span[:] = min(span[0], start), max(span[1], stop)
        return spans

    def listing(self) -> str:
        def launch_lines(launch: Launch) -> Iterator[str]:
            def call_lines(call: Call) -> Iterator[str]:
                bases = (
                    f"{buffer}+{offset + call.shifts.get(n, 0)}"
                    for n, (buffer, offset) in enumerate(launch.bases)
                )
                yield f"call {call.block.name}({', '.join(bases)})"

            return control.listing(launch.body.steps, call_lines, lambda n: "{}+{}".format(*launch.bases[n]))

        lines = [f"buffer {n}: {buffer.dtype}[{buffer.size}]" for n, buffer in enumerate(self.buffers)]
        lines += control.listing(self.body, launch_lines, str)
        return "\n\n".join(["\n".join(lines), *(block.listing() for block in self.blocks())]) + "\n"


def buffers_named(step: ProgramStep) -> list[int]:
    """By the step itself, and not by what it holds."""
    if isinstance(step, Launch):
        return [buffer for buffer, _ in step.bases]
    return [step.buffer] if isinstance(step, Read) else []
