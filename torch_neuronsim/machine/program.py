"""Programs: lists of calls to shared, straight-line blocks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .dtypes import DType
from .instruction import Instruction
from .isa.collective import Collective
from .isa.dma import DmaCopy
from .isa.tensor import NcMatmul
from .memory import Memory, Tile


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

    @property
    def is_collective(self) -> bool:
        """A collective has a block to itself, and nothing on chip outlives it."""
        return len(self.instructions) == 1 and isinstance(self.instructions[0], Collective)

    def streamed(self) -> list[DmaCopy]:
        """The loads that feed the Tensor engine's products directly, which are mostly of weights."""
        products = (each for each in self.instructions if isinstance(each, NcMatmul) and not each.rearranges)
        multiplied = {operand.buffer for each in products for operand in (each.stationary, each.moving)}
        loads = (
            each for each in self.instructions if isinstance(each, DmaCopy) and each.src.memory is Memory.HBM
        )
        return [each for each in loads if each.dst.buffer in multiplied]

    def lifetimes(self) -> dict[Tile, list[int]]:
        """The first and last instruction of each of the block's own tiles, in the order of first use."""
        spans: dict[Tile, list[int]] = {}
        for position, instruction in enumerate(self.instructions):
            for _, view in instruction.operands():
                if isinstance(view.buffer, Tile) and not view.buffer.resident:
                    spans.setdefault(view.buffer, [position, position])[1] = position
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
    """A block, and for each of its arguments a buffer of the program and an offset in elements."""

    block: Block
    bases: tuple[tuple[int, int], ...]
    # Which of a rank's cores runs it. They communicate only through HBM.
    core: int = 0


class Launch(NamedTuple):
    """One run of a kernel."""

    origin: Origin
    calls: tuple[Call, ...]


@dataclass(eq=False)
class Program:
    """What one start of the core runs.

    `inputs` are the buffers that hold values at the start, and `outputs` those that must at the end.
    Any other buffer exists from the first launch that names it to the last. One that is kept in SBUF has
    no size in HBM.
    """

    buffers: list[Buffer]
    launches: list[Launch]
    inputs: frozenset[int]
    outputs: frozenset[int]

    def calls(self) -> Iterator[Call]:
        return (call for launch in self.launches for call in launch.calls)

    def blocks(self) -> list[Block]:
        return list(dict.fromkeys(call.block for call in self.calls()))

    def buffer_spans(self) -> dict[int, list[int]]:
        """Each buffer's first and last launch."""
        spans: dict[int, list[int]] = {}
        for position, launch in enumerate(self.launches):
            for buffer in {buffer for call in launch.calls for buffer, _ in call.bases}:
                spans.setdefault(buffer, [position, position])[1] = position
        return spans

    def listing(self) -> str:
        lines = [f"buffer {n}: {buffer.dtype}[{buffer.size}]" for n, buffer in enumerate(self.buffers)]
        for call in self.calls():
            lines.append(f"call {call.block.name}({', '.join(f'{b}+{offset}' for b, offset in call.bases)})")
        return "\n\n".join(["\n".join(lines), *(block.listing() for block in self.blocks())]) + "\n"
