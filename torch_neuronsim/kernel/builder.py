"""Records the instructions that a running kernel function emits, as calls to blocks."""

from __future__ import annotations

import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from types import FrameType
from typing import Any, TypeVar, cast

from ..machine import control, emission, patterns
from ..machine.control import Affine, Assumption, Fork, If, Index, Loop, Read
from ..machine.dtypes import DType, float32
from ..machine.errors import ProgramError
from ..machine.instruction import Engine, Instruction
from ..machine.isa.collective import Collective
from ..machine.isa.dma import DmaCopy
from ..machine.isa.tensor import NcMatmul
from ..machine.isa.vector import Memset, TensorCopy
from ..machine.memory import Argument, Memory, Tile, View, new_tile
from ..machine.program import Block, Buffer, Call, KernelStep, calls_in, shifted
from ..machine.targets import Target
from . import limits, ordering
from .packing import SBUF_ALIGNMENT

# The packages whose lines are the language itself, and no kernel's.
LANGUAGE = tuple(
    f"torch_neuronsim.{part}" for part in ("nki.isa", "nki", "frontend.kernels", "kernel", "machine")
)


_Step = TypeVar("_Step")
_Result = TypeVar("_Result")


class Builder:
    """One kernel at one set of sizes."""

    # The launch grid, and this program's place in it.
    grid: tuple[int, ...] = ()
    place: tuple[int, ...] = ()

    def __init__(self, name: str, target: Target) -> None:
        self.name = name
        self.target = target
        self.arguments: list[View] = []
        self.scratch: list[Buffer] = []
        self.steps: list[KernelStep] = []
        self.named: dict[str, list[Instruction]] = defaultdict(list)
        self._open: list[Instruction] = []
        self._block_count = self._written = 0
        # Loops of Python's `while` whose second test is still to come, and how many loops were entered and not ended.
        self.open_whiles: list[Any] = []
        self._unended_loops = 0
        # What resident tiles leave of a partition.
        self._sbuf_bytes: int | None = None
        self._constants: dict[Hashable, View] = {}
        self._multiplied: set[tuple[Tile | Argument, int]] = set()
        self._accumulating: dict[Engine, Any] = {}
        self._sequences, self._registers = itertools.count(), itertools.count()

    @property
    def blocks(self) -> list[Block]:
        return list(dict.fromkeys(call.block for call in calls_in(self.steps)))

    @property
    def given(self) -> list[View]:
        """The arguments that are the caller's tensors. Scratch follows them."""
        return self.arguments[: len(self.arguments) - len(self.scratch)]

    def trace(self, body: Callable[[], _Result]) -> _Result:
        token = emission.active.set(self)
        try:
            result = body()
            if self._unended_loops:
                raise ProgramError(
                    "a loop that runs on the core is left early; take out its `break` or `return`"
                )
            self._close_block()
        finally:
            emission.active.reset(token)
        return result

    def argument(
        self, dtype: DType, shape: Sequence[int], strides: Sequence[int], name: str = "", shared: bool = True
    ) -> View:
        buffer = Argument(len(self.arguments), dtype, name=name, shared=shared)
        self.arguments.append(View(buffer, dtype, tuple(shape), tuple(strides)))
        return self.arguments[-1]

    def new_scratch(self, shape: Sequence[int], dtype: DType, name: str = "", shared: bool = False) -> View:
        """A tensor in HBM. A `shared` one is the same for all the programs of a grid."""
        if prod(shape) > limits.MAX_ELEMENTS:
            raise limits.too_large(f"a tensor of shape {tuple(shape)}", limits.MAX_ELEMENTS, "elements")
        self.scratch.append(Buffer(dtype, prod(shape)))
        return self.argument(dtype, shape, patterns.dense_strides(shape), name, shared)

    def emit(self, instruction: Instruction) -> Instruction:
        self._admit(instruction)
        if isinstance(instruction, NcMatmul):
            if instruction.accumulate is None:
                instruction.accumulate = self._is_accumulating(instruction.dst)
            self._record_matmul(instruction.dst)
        self._set_site(instruction, sys._getframe(1))
        if isinstance(instruction, Collective):
            self._close_block()
        self._open.append(instruction)
        if isinstance(instruction, Collective):
            self._close_block()
        return instruction

    def _admit(self, instruction: Instruction) -> None:
        self._count(1)

    def _count(self, instructions: int) -> None:
        self._written += instructions
        if self._written > limits.MAX_INSTRUCTIONS:
            raise limits.too_large(self.name, limits.MAX_INSTRUCTIONS, "instructions as written")

    def _is_accumulating(self, dst: View) -> bool:
        return (dst.storage, dst.offset) in self._multiplied

    def _record_matmul(self, dst: View) -> None:
        self._multiplied.add((dst.storage, dst.offset))

    def _set_site(self, instruction: Instruction, frame: FrameType) -> None:
        while frame.f_back and frame.f_globals.get("__package__") in LANGUAGE:
            frame = frame.f_back
        instruction.site = (frame.f_code.co_filename, frame.f_lineno)

    def assign(self, dst: View, value: View | float) -> None:
        """What `dst[...] = value` emits."""
        if not isinstance(value, View):
            self.emit(Memset(dst, value))
        elif Memory.HBM in (dst.memory, value.memory):
            self.emit(DmaCopy(at_least_1d(dst), at_least_1d(value)))
        else:
            self.emit(TensorCopy(dst, value))

    def use_accumulator(self, instruction: Any, *, resets: bool) -> None:
        """A tile stands for an engine's accumulator, once a second instruction goes on from what a first left."""
        engine = instruction.engine
        if not resets:
            if (last := self._accumulating.get(engine)) is None:
                raise ProgramError(
                    f"reduce_cmd.{instruction.reduce_cmd} reads the {engine} engine's accumulator, which is "
                    "uninitialised; start it with reduce_cmd=nisa.reduce_cmd.reset_reduce"
                )
            last.registers = last.registers or new_tile((last.dst.shape[0], 1), float32, Memory.SBUF)
            instruction.registers = last.registers.ap([(1, instruction.dst.shape[0]), (1, 1)])
        self._accumulating[engine] = instruction

    def keep_in_order(self, *instructions: Instruction) -> None:
        sequence = next(self._sequences)
        for instruction in instructions:
            instruction.sequences += (sequence,)

    def keep_behind(self, later: str, earlier: str) -> None:
        """Order two instructions by their names, whichever was written first."""
        for name in (later, earlier):
            if (count := len(self.named[name])) != 1:
                raise ProgramError(
                    f"the schedule has {name!r}, and {count} instructions of {self.name} have that name; give it "
                    "to one, with name="
                )
        pair = self.named[earlier][0], self.named[later][0]
        if not ordering.put_first(*pair, [*(block.instructions for block in self.blocks), self._open]):
            raise ProgramError(
                f"the schedule puts {later!r} after {earlier!r}, which itself must wait for it; take out that edge"
            )
        self.keep_in_order(*pair)

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """Each engine issues the instructions of the body as they come."""
        block, first = self._open, len(self._open)
        yield
        for engine in Engine:
            self.keep_in_order(*(each for each in block[first:] if each.engine is engine))

    def barrier(self) -> None:
        """Wait until all the programs of the grid have come here."""
        raise ProgramError(
            "only a kernel that is launched on two cores can wait for the other; call kernel[2](...)"
        )

    def add_steps(self, steps: Sequence[KernelStep]) -> None:
        """Go on with steps that were traced elsewhere, perhaps for more cores."""
        self._close_block()
        self.steps += steps if self.target.cores > 1 else control.on_one_core(steps)

    def once_per_block(self, key: Hashable, make: Callable[[], View]) -> View:
        """A constant tile, which is made at its first use in each block."""
        if key not in self._constants:
            self._constants[key] = make()
        return self._constants[key]

    def shared(
        self, steps: Sequence[_Step], locate: Callable[[_Step], tuple[Hashable, Sequence[tuple[View, int]]]]
    ) -> Iterator[_Step]:
        """Iterate over the steps of a loop, so that equal steps share their blocks.

        `locate(step)` gives a key, and for each HBM tensor that the loop touches the offset at which the
        step starts in it. Only the first step with a key is yielded; later ones call its blocks with moved
        bases. Tiles do not live from one step to the next, nor into or out of the loop. A rank's cores
        share the steps between them.
        """
        if len(steps) == 1:
            yield steps[0]
            return
        traced: dict[Hashable, tuple[Sequence[KernelStep], list[int]]] = {}
        numbers = range(len(steps))
        for core, own in itertools.groupby(numbers, lambda n: n * self.target.cores // len(steps)):
            with self.on_core(core):
                for step in map(steps.__getitem__, own):
                    key, starts = locate(step)
                    shifts = self._shifts(starts, traced[key][1]) if key in traced else None
                    if shifts is None:
                        with self._nested() as made:
                            yield step
                        traced[key] = made, [offset for _, offset in starts]
                    self.steps += shifted(traced[key][0], shifts or {})

    @contextmanager
    def _nested(self) -> Iterator[list[KernelStep]]:
        """What the body emits goes to a list of its own. No tile lives into the body, or out of it."""
        self._close_block()
        outer, self.steps = self.steps, []
        try:
            yield self.steps
            self._close_block()
        finally:
            self.steps = outer

    @contextmanager
    def on_core(self, core: int) -> Iterator[None]:
        """One of the rank's cores runs all of the body, beside lower cores that got their work just before."""
        with self._nested() as body:
            yield
        if self.target.cores == 1:
            self.steps += body
            return
        last = self.steps[-1] if self.steps else None
        lower = last.branches if isinstance(last, Fork) and len(last.branches) <= core else ()
        fork = Fork((*lower, *[()] * (core - len(lower)), tuple(control.on_one_core(body))))
        self.steps[len(self.steps) - bool(lower) :] = [fork]

    @contextmanager
    def residents(self) -> Iterator[Callable[[View], View]]:
        """Gives `keep`. A new SBUF tile that is passed to it lives from block to block, until the body ends."""

        def keep(view: View) -> View:
            tile, top = cast(Tile, view.storage), self._sbuf_bytes or self.target.sbuf_partition_bytes
            self._sbuf_bytes = (top - tile.partition_bytes) // SBUF_ALIGNMENT * SBUF_ALIGNMENT
            tile.address, tile.resident = self._sbuf_bytes, True
            return view

        self._close_block()
        outer = self._sbuf_bytes
        yield keep
        self._close_block()
        self._sbuf_bytes = outer

    @contextmanager
    def moved(self, shifts: Iterable[tuple[View, Index]]) -> Iterator[None]:
        """In the body, each of these tensors lies that many elements further on, as does any other view of it."""
        by_position = {cast(Argument, view.storage).position: shift for view, shift in shifts}
        with self._nested() as body:
            yield
        self.steps += shifted(body, by_position)

    def read(self, element: View, offset: Index = 0, into: Affine | None = None) -> Affine:
        """A register, new unless `into` is given, with the integer that lies `offset` elements into a tensor in HBM."""
        if not isinstance(element.storage, Argument) or element.dtype.is_float:
            raise ProgramError(f"a register is read from integers in HBM, and not from {element}")
        self._close_block()
        register = into.terms[0][0] if into else next(self._registers)
        self.steps.append(Read(register, element.storage.position, element.offset + offset))
        return Affine.of(register)

    @contextmanager
    def loop(
        self, count: Index | Callable[[Affine], Index], assumption: Assumption | None = None
    ) -> Iterator[Affine]:
        """The body is traced once, and runs while the counter is below `count`, which may be a function of it.

        A count that was read from HBM needs an assumption.
        """
        register = next(self._registers)
        self._unended_loops += 1
        with self._nested() as body:
            yield Affine.of(register)
        self._unended_loops -= 1
        turns = count(Affine.of(register)) if callable(count) else count
        if body and turns != 0:
            self.steps.append(Loop(register, turns, tuple(body), assumption))

    @contextmanager
    def when(self, condition: Index, assumption: Assumption | None = None) -> Iterator[None]:
        """The body runs if the condition is positive."""
        with self._nested() as body:
            yield
        self.steps.append(If(condition, tuple(body), (), assumption))

    @staticmethod
    def _shifts(starts: Sequence[tuple[View, int]], originals: list[int]) -> dict[int, int] | None:
        shifts: dict[int, int] = {}
        for (view, offset), original in zip(starts, originals, strict=True):
            assert isinstance(view.storage, Argument)
            if shifts.setdefault(view.storage.position, offset - original) != offset - original:
                return None
        return shifts

    def _close_block(self) -> None:
        if self._open:
            name = f"{self.name}.{self._block_count}" if self._block_count else self.name
            self.steps.append(Call(Block(name, self._open, self._sbuf_bytes)))
            self._open, self._constants = [], {}
            self._block_count += 1


def at_least_1d(view: View) -> View:
    """A single element in HBM has none, and a transfer needs one."""
    return view if view.shape else view.expand_dim(0)


def current() -> Builder:
    return cast(Builder, emission.current())


def is_building() -> bool:
    return emission.active.get(None) is not None
