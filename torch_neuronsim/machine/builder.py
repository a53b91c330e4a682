"""Records the instructions that a running kernel function emits, as calls to blocks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import NamedTuple, TypeVar

from . import patterns
from .dtypes import DType
from .errors import ProgramError
from .instruction import Instruction
from .isa.collective import Collective
from .isa.tensor import NcMatmul
from .memory import Argument, Tile, View
from .program import Block, Buffer
from .targets import Target

_Step = TypeVar("_Step")
_current: ContextVar[Builder] = ContextVar("builder")


class TracedCall(NamedTuple):
    """A block, how far the base of each argument is shifted, and the core that runs it."""

    block: Block
    shifts: dict[int, int]
    core: int = 0


class Builder:
    """One kernel at one set of sizes."""

    def __init__(self, name: str, target: Target) -> None:
        self.name = name
        self.target = target
        self.arguments: list[Argument] = []
        self.scratch: list[Buffer] = []
        self.calls: list[TracedCall] = []
        self._open: list[Instruction] = []
        self._block_count = 0
        self._constants: dict[Hashable, View] = {}
        self._multiplied: set[tuple[Tile | Argument, int]] = set()

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
            self._close_block()
        finally:
            _current.reset(token)

    def argument(self, dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> View:
        self.arguments.append(Argument(len(self.arguments), dtype))
        return View(self.arguments[-1], dtype, tuple(shape), tuple(strides))

    def new_scratch(self, shape: Sequence[int], dtype: DType) -> View:
        self.scratch.append(Buffer(dtype, prod(shape)))
        return self.argument(dtype, shape, patterns.dense_strides(shape))

    def emit(self, instruction: Instruction) -> Instruction:
        if isinstance(instruction, NcMatmul):
            group = (instruction.dst.buffer, instruction.dst.offset)
            if instruction.accumulate is None:
                instruction.accumulate = group in self._multiplied
            self._multiplied.add(group)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__package__") == "torch_neuronsim.nki":
            frame = frame.f_back
        instruction.site = (frame.f_code.co_filename, frame.f_lineno)
        if isinstance(instruction, Collective):
            self._close_block()
        self._open.append(instruction)
        if isinstance(instruction, Collective):
            self._close_block()
        return instruction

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
        self._close_block()
        traced: dict[Hashable, tuple[list[TracedCall], list[int]]] = {}
        for number, step in enumerate(steps):
            key, starts = locate(step)
            first = len(self.calls)
            shifts = self._shifts(starts, traced[key][1]) if key in traced else None
            if shifts is None:
                yield step
                self._close_block()
                traced[key] = self.calls[first:], [offset for _, offset in starts]
            else:
                for block, inner, _ in traced[key][0]:
                    self.calls.append(
                        TracedCall(block, {n: shifts.get(n, 0) + inner.get(n, 0) for n in (*shifts, *inner)})
                    )
            core = number * self.target.cores // len(steps)
            self.calls[first:] = [call._replace(core=core) for call in self.calls[first:]]

    @staticmethod
    def _shifts(starts: Sequence[tuple[View, int]], originals: list[int]) -> dict[int, int] | None:
        shifts: dict[int, int] = {}
        for (view, offset), original in zip(starts, originals, strict=True):
            assert isinstance(view.buffer, Argument)
            if shifts.setdefault(view.buffer.position, offset - original) != offset - original:
                return None
        return shifts

    def _close_block(self) -> None:
        if self._open:
            name = f"{self.name}.{self._block_count}" if self._block_count else self.name
            self.calls.append(TracedCall(Block(name, self._open), {}))
            self._open, self._constants = [], {}
            self._block_count += 1


def current() -> Builder:
    try:
        return _current.get()
    except LookupError:
        raise ProgramError(
            "the kernel language is used outside a kernel; put it in a function under @nki.jit"
        ) from None


def is_building() -> bool:
    return _current.get(None) is not None
