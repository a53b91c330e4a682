"""The builder for a kernel that a user wrote: it names the user's lines, and runs each program of a grid."""

import itertools
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from math import prod
from types import FrameType
from typing import TypeVar

from ..machine import patterns
from ..machine.dtypes import DType, uint8
from ..machine.errors import ProgramError, Site, located
from ..machine.instruction import Engine, Instruction
from ..machine.isa.dma import DmaCopy, SharedConstant
from ..machine.memory import Argument, Memory, Tile, View
from ..machine.program import Block, calls_in
from ..machine.targets import Target
from . import limits
from .budget import InstructionBudget
from .builder import LANGUAGE, Builder
from .checker import Finding, check
from .coverage import Coverage

_Result = TypeVar("_Result")

# Packages of routines in the kernel language add themselves. What they emit belongs to the line that calls them.
LIBRARIES = list(LANGUAGE)

_ISA = "torch_neuronsim.nki.isa"


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(tuple(LIBRARIES))


class UserKernelBuilder(Builder):
    """Programs are traced one after another. They run in stages, each of which ends at a `barrier`."""

    def __init__(self, name: str, target: Target, grid: tuple[int, ...] = ()) -> None:
        super().__init__(name, target)
        if prod(grid) > limits.MAX_CALLS:
            raise limits.too_large(f"the grid {list(grid)} of {name}", limits.MAX_CALLS, "programs")
        self.grid = grid
        self._budget = InstructionBudget(name)
        self._sums: dict[Tile | Argument, list[View]] = defaultdict(list)
        self._shared: dict[Hashable, View] = {}
        self._requests: Counter[Hashable] = Counter()
        # For each program, where each of its stages starts among the calls, and where the last ends.
        self._stages: list[list[int]] = []
        self._programs: list[list[Block]] = []

    def trace(self, body: Callable[[], _Result]) -> _Result:
        """Run the body for each place in the grid, and return what the first program does."""
        results = []
        for place in itertools.product(*map(range, self.grid)):
            self.place = place
            self._requests.clear()
            self._stages.append([len(self.steps)])
            try:
                self._count(1)
                results.append(super().trace(body))
            except ProgramError as error:
                raise ProgramError(located(_users_line(error), error)).with_traceback(
                    error.__traceback__
                ) from None
            self._stages[-1].append(len(self.steps))
        if len(self._stages) > 1:
            self._assign_cores()
        return results[0]

    def finish(self, results: Sequence[View] = ()) -> list[Finding]:
        """Check the kernel, and make its blocks independent of each other."""
        findings = check(self, results)
        for blocks in self._programs:
            self._spill_across_barriers(blocks)
        return findings

    def new_scratch(self, shape: Sequence[int], dtype: DType, name: str = "", shared: bool = False) -> View:
        self._count(1)
        if not shared:
            return super().new_scratch(shape, dtype, name)
        kind = (tuple(shape), dtype, name)
        self._requests[kind] += 1
        if (key := (kind, self._requests[kind])) not in self._shared:
            self._shared[key] = super().new_scratch(shape, dtype, name)
        return self._shared[key]

    def barrier(self) -> None:
        if prod(self.grid) != 2:
            super().barrier()
        self._count(1)
        self._close_block()
        self._stages[-1].append(len(self.steps))

    def _admit(self, instruction: Instruction) -> None:
        for _, view in instruction.operands() if instruction.engine is Engine.dma else ():
            if isinstance(view.buffer, Argument):
                # A loop may make a tensor in each iteration, so those of the kernel's own go by their shape.
                position = view.buffer.position
                whole = self.arguments[position]
                is_own = position >= len(self.arguments) - len(self.scratch)
                self._budget.reach(whole.shape if is_own else position, view, whole)
        held_bytes = len(instruction.content) if isinstance(instruction, SharedConstant) else 0
        self._count(1 + held_bytes // limits.INSTRUCTION_BYTES)

    def _count(self, instructions: int) -> None:
        """Programs, tensors in HBM and barriers count too, since a loop may make nothing else."""
        super()._count(instructions)
        self._budget.spend(instructions)

    def _is_accumulating(self, dst: View) -> bool:
        """A product may also add to a part of an earlier one."""
        if super()._is_accumulating(dst):
            return True
        start, stop = dst.byte_range()
        near = [x for x in self._sums[dst.buffer] if x.byte_range()[0] < stop and start < x.byte_range()[1]]
        if not near or not all(map(_is_inside_its_tile, (dst, *near))):
            return False
        summed = Coverage()
        for earlier in near:
            summed.mark(earlier)
        return (gaps := summed.gaps(dst)) is None or not gaps.all()

    def _record_matmul(self, dst: View) -> None:
        if not super()._is_accumulating(dst):
            self._sums[dst.buffer].append(dst)
        super()._record_matmul(dst)

    def _set_site(self, instruction: Instruction, frame: FrameType) -> None:
        instruction.as_written = True
        while frame.f_back and _is_library(frame):
            instruction.as_written &= frame.f_globals["__package__"] == _ISA
            frame = frame.f_back
        instruction.any_engine &= not instruction.as_written
        instruction.site = (frame.f_code.co_filename, frame.f_lineno)

    def _assign_cores(self) -> None:
        """Give each core an even run of the programs, and put the calls in the order of the stages."""
        if len(counts := {len(starts) - 2 for starts in self._stages}) > 1:
            raise ProgramError(
                f"the programs of {self.name} wait for each other {sorted(counts)} times, so one would wait for "
                "ever; let all of them reach each core_barrier and sendrecv"
            )
        programs = [[self.steps[slice(*span)] for span in itertools.pairwise(x)] for x in self._stages]
        self.steps = []
        for stage in zip(*programs, strict=True):
            numbers = range(len(stage))
            for core, own in itertools.groupby(numbers, lambda n: n * self.target.cores // len(programs)):
                with self.on_core(core):
                    self.steps += (step for n in own for step in stage[n])
        if counts != {0}:
            self._programs = [[call.block for x in stages for call in calls_in(x)] for stages in programs]

    def _spill_across_barriers(self, blocks: list[Block]) -> None:
        """A tile does not outlive its block, so one that is live across a barrier is spilled to HBM."""
        last_in: dict[Tile, Block] = {}
        for block in dict.fromkeys(blocks):
            loads: list[Instruction] = []
            for tile, (first, _) in block.lifetimes().items():
                if tile in last_in:
                    site = block.instructions[first].site
                    if tile.memory is Memory.PSUM or tile.pinned:
                        message = "a tile in PSUM or at an explicit address cannot outlive a core_barrier or sendrecv"
                        raise ProgramError(
                            located(site, f"{message} here; copy it to another SBUF tile first")
                        )
                    whole = View(
                        tile, uint8, (tile.partitions, tile.partition_bytes), (tile.partition_bytes, 1)
                    )
                    spilled = self.new_scratch(whole.shape, uint8)
                    last_in[tile].instructions.append(DmaCopy(spilled, whole, site=site))
                    loads.append(DmaCopy(whole, spilled, site=site))
                last_in[tile] = block
            block.instructions[:0] = loads


def _is_inside_its_tile(view: View) -> bool:
    tile = view.buffer
    return (
        isinstance(tile, Tile)
        and min(view.offset, *view.strides) >= 0
        and (view.offset + patterns.span(view.shape, view.strides)) * view.dtype.itemsize
        <= tile.partitions * tile.partition_bytes
    )


def _users_line(error: Exception) -> Site | None:
    """The innermost line of the kernel, below the frames that called it."""
    frames = list(traceback.walk_tb(error.__traceback__))
    lines = [(frame.f_code.co_filename, line) for frame, line in frames if not _is_library(frame)]
    return lines[-1] if lines else None
