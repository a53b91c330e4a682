"""The checker: follows a traced kernel element by element, for the faults that the verifier is too coarse for.

Reading memory that was never written is legal. The fault is a value from there that reaches a result.

It needs no values. What depends on them, an activation's range, the instructions watch once they are `checked`.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..machine import patterns
from ..machine.control import Fork, If, Read, evaluate, walk
from ..machine.errors import Site
from ..machine.instruction import Engine, Instruction, Role
from ..machine.isa.tensor import NcMatmul
from ..machine.memory import Argument, Tile, View
from ..machine.program import Block, Call, KernelStep
from ..machine.verify import fault, needs_values, verify_instruction
from .builder import Builder
from .coverage import Coverage
from .taint import Taint, Taints, escaping, propagated


class Finding(NamedTuple):
    """Something to warn of. What makes a kernel impossible to run is raised instead."""

    site: Site | None
    message: str


class _StaleRead(NamedTuple):
    """Where a taint starts."""

    instruction: Instruction
    cause: str
    remedy: str

    def reaching(self, sink: Instruction, what: str) -> Exception:
        where = " at {}:{}".format(*sink.site) if sink.site else ""
        return fault(self.instruction, f"{self.cause}, and values from there {what}{where}; {self.remedy}")


class _Overwrite(NamedTuple):
    """A write over a tile's values through another tile, and whether the first has been written since."""

    instruction: Instruction
    view: View
    is_reused: bool = False


def check(builder: Builder, results: Sequence[View] = ()) -> list[Finding]:
    """Raise ProgramError at the kernel's first fault. `results` are the tensors that it returns."""
    checker = _Checker(builder, results)
    for instruction, operands in accesses(builder, lambda block: _transfers_to_recheck(block, builder.given)):
        checker.step(instruction, operands)
    for view in (*builder.given, *results):
        checker.require_untainted(view)
    for view in results:
        checker.returned(view)
    return list(dict.fromkeys(checker.findings))


def unrolled(
    steps: Sequence[KernelStep], registers: dict[int, int]
) -> Iterator[tuple[Block, dict[int, int]]]:
    """Each call with its shifts. What data decides is followed for one turn, with registers that hold 0."""
    for step in steps:
        if isinstance(step, Call):
            yield step.block, {n: evaluate(shift, registers) for n, shift in step.shifts.items()}
        elif isinstance(step, Read):
            registers[step.register] = 0
        elif isinstance(step, Fork):
            yield from unrolled([each for branch in step.branches for each in branch], registers)
        elif isinstance(step, If):
            is_taken = step.assumption or evaluate(step.condition, registers) > 0
            yield from unrolled(step.then if is_taken else step.otherwise, registers)
        else:
            for turn in range(1 if step.assumption else evaluate(step.turns, registers)):
                registers[step.counter] = turn
                yield from unrolled(step.body, registers)


def accesses(
    builder: Builder, repeated: Callable[[Block], list[Instruction]]
) -> Iterator[tuple[Instruction, list[tuple[Role, View]]]]:
    """The instructions as they run, with their operands at each call's bases.

    Of a block that is called again, only the `repeated` come again, with their operands in HBM alone.
    """
    seen: set[Block] = set()
    repeated = functools.cache(repeated)
    for block, shifts in unrolled(builder.steps, {}):
        again = block in seen
        for instruction in repeated(block) if again else block.instructions:
            operands = instruction.operands()
            if again or shifts:
                operands = [
                    (role, replace(view, offset=view.offset + shifts.get(view.storage.position, 0)))
                    if isinstance(view.storage, Argument)
                    else (role, view)
                    for role, view in operands
                    if not again or isinstance(view.storage, Argument)
                ]
            yield instruction, operands
        seen.add(block)


def transfers(block: Block) -> list[Instruction]:
    return [each for each in block.instructions if each.engine is Engine.dma]


def _transfers_to_recheck(block: Block, given: Sequence[View]) -> list[Instruction]:
    """The transfers that can show a new fault at other bases. A given tensor is whole, so only its ends matter."""
    kept: set[Instruction] = set()
    reaches: dict[Argument, list[tuple[int, int, Instruction]]] = defaultdict(list)
    for transfer in transfers(block):
        for _, view in transfer.operands():
            if isinstance(view.storage, Argument) and view.storage.position < len(given):
                reaches[view.storage].append((*view.byte_range(), transfer))
            elif isinstance(view.storage, Argument):
                kept.add(transfer)
    for each in reaches.values():
        kept |= {min(each, key=lambda reach: reach[0])[2], max(each, key=lambda reach: reach[1])[2]}
    return [each for each in block.instructions if each in kept]


class _Checker:
    def __init__(self, builder: Builder, results: Sequence[View]) -> None:
        self.findings: list[Finding] = []
        self._target, self._arguments = builder.target, builder.arguments
        self._written = Coverage(builder.arguments)
        for given in builder.given:
            self._written.fill(given.storage)
        self._verified: set[Instruction] = set()
        self._last_use = {
            view.storage: instruction
            for block in builder.blocks
            for instruction in block.instructions
            for _, view in instruction.operands()
        }
        self._cores = {
            tile: block.core
            for block in builder.blocks
            if block.core
            for tile in (*block.lifetimes(), *block.carried)
        }
        self._last_writer: dict[Tile | Argument, Instruction] = {}
        self._multiplied: set[Tile | Argument] = set()
        # Each live tile with an explicit address, and the last write over it through another.
        self._pinned: dict[Tile, _Overwrite | None] = {}
        self._results = {view.storage for view in (*builder.given, *results)}
        self._counts = {
            builder.arguments[x.buffer].storage for x in walk(builder.steps) if isinstance(x, Read)
        }
        # A taint is a place in this list, from 1. The reads of one operand on one line share theirs.
        self._stale_reads: list[_StaleRead] = []
        self._numbers: dict[tuple[Site | None, str], int] = {}
        self._tainted_stores: dict[Instruction, Taints] = {}

    def step(self, instruction: Instruction, operands: list[tuple[Role, View]]) -> None:
        is_repeat = instruction in self._verified
        if not is_repeat:
            self._verified.add(instruction)
            for role, view in operands:
                if min(view.strides, default=0) < 0:
                    raise fault(
                        instruction,
                        f"{role.name} has strides {view.strides}; those under 0 are not simulated",
                    )
            verify_instruction(instruction, self._target)
            instruction.checked = True
        inputs = {}
        for role, view in operands:
            if isinstance(view.storage, Argument):
                self._check_bounds(instruction, role, view, view.storage)
            is_read = needs_values(instruction, role) or (
                role.name == "registers" and view.storage in self._written
            )
            if is_read and (gaps := self._written.gaps(view)) is not None:
                inputs[role.name] = self._taint_of(instruction, role, view, gaps)
        if isinstance(instruction, NcMatmul):
            self._check_sum(instruction)
        taints = self._follow(instruction, inputs, is_repeat) if inputs or instruction.stale else {}
        for role, view in operands:
            if role.writes:
                self._write(instruction, view)
                if role.name in taints:
                    self._written.taint(view, taints[role.name])
        for _, view in operands:
            if isinstance(tile := view.storage, Tile) and self._last_use[tile] is instruction:
                self._written.forget(tile)
                self._pinned.pop(tile, None)

    def returned(self, view: View) -> None:
        assert isinstance(view.storage, Argument)
        if view.dtype.itemsize != view.storage.dtype.itemsize:
            view = self._arguments[view.storage.position]
        if view.size and (gaps := self._written.gaps(view)) is not None:
            writer = self._last_writer.get(view.storage)
            message = f"a result is uninitialised in part: {_counted(gaps, view)}; write all of it"
            self.findings.append(Finding(writer.site if writer else None, message))

    def _check_bounds(self, instruction: Instruction, role: Role, view: View, buffer: Argument) -> None:
        whole = self._arguments[buffer.position]
        limit = patterns.span(whole.shape, whole.strides)
        stop = view.offset + patterns.span(view.shape, view.strides)
        if view.offset < 0 or stop > limit:
            raise fault(
                instruction,
                f"{role.name} is out of bounds: it spans elements {view.offset} to {stop} of {_named(view)}, which "
                f"has {limit} in shape {whole.shape}; shorten the pattern or its offset",
            )

    def _taint_of(self, instruction: Instruction, role: Role, view: View, gaps: np.ndarray) -> Taint:
        taint = self._written.taints(view, gaps)
        unwritten = gaps & (taint == 0)
        if not unwritten.any():
            return taint
        overwrite = self._pinned.get(view.storage) if isinstance(view.storage, Tile) else None
        if overwrite and not (overwrite.is_reused or role.partly):
            raise fault(instruction, "; ".join(_overlapping(view, overwrite)))
        if (key := (instruction.site, role.name)) not in self._numbers:
            cause, remedy = (
                _overlapping(view, overwrite) if overwrite else _uninitialised(role, view, unwritten)
            )
            self._stale_reads.append(_StaleRead(instruction, cause, remedy))
            self._numbers[key] = min(len(self._stale_reads), np.iinfo(np.uint16).max)
        taint[unwritten] = self._numbers[key]
        return taint

    def _follow(self, instruction: Instruction, inputs: Taints, is_repeat: bool) -> Taints:
        """The taints of the results. A block that is called again is taken to store what it did at first."""
        if is_repeat:
            for name in inputs.keys() - {*instruction.stale}:
                raise self._stale_reads[inputs[name].max() - 1].reaching(instruction, "are loaded")
            return self._tainted_stores.get(instruction, {})
        instruction.stale = tuple(inputs)
        written = [view.storage for role, view in instruction.operands() if role.writes]
        if self._results.issuperset(written) and (number := escaping(instruction, inputs)):
            raise self._stale_reads[number - 1].reaching(instruction, "reach a result")
        taints = propagated(instruction, inputs)
        if taints and isinstance(written[0], Argument):
            self._tainted_stores[instruction] = taints
            if written[0] in self._counts:
                raise self._stale_reads[taints["dst"].max() - 1].reaching(instruction, "steer the loop")
        return taints

    def require_untainted(self, result: View) -> None:
        assert isinstance(result.storage, Argument)
        stores = [
            (store, view)
            for store in self._tainted_stores
            for role, view in store.operands()
            if role.writes and view.storage is result.storage
        ]
        if result.dtype.itemsize != result.storage.dtype.itemsize:
            result = self._arguments[result.storage.position]
        if stores and (number := self._stored_taint(result).max(initial=0)):
            culprits = (store for store, view in reversed(stores) if number in self._stored_taint(view))
            store = next(culprits, stores[-1][0])
            raise self._stale_reads[number - 1].reaching(store, "are stored to a result")

    def _stored_taint(self, view: View) -> Taint:
        gaps = self._written.gaps(view)
        return np.zeros(0, np.uint16) if gaps is None else self._written.taints(view, gaps)

    def _check_sum(self, matmul: NcMatmul) -> None:
        if matmul.accumulate and matmul.dst.storage not in self._multiplied and self._target.generation < 4:
            message = (
                f"on {self._target.name} a matmul that adds onto what no matmul wrote is undefined; open the sum "
                "with accumulate=False"
            )
            self.findings.append(Finding(matmul.site, message))
        self._multiplied.add(matmul.dst.storage)

    def _write(self, instruction: Instruction, view: View) -> None:
        self._written.mark(view)
        tile = view.storage
        if isinstance(tile, Argument):
            self._last_writer[tile] = instruction
        elif tile.pinned:
            first = view.offset // view.pitch
            start, stop = (_addresses(tile)[0] + end for end in view.byte_range())
            for other in self._pinned:
                base, end = _addresses(other)
                is_beside = other.memory is tile.memory and self._cores.get(other) == self._cores.get(tile)
                if other is not tile and is_beside and base < stop and start < end:
                    lanes = slice(first, first + view.shape[0])
                    if self._written.clear(other, lanes, max(0, start - base), stop - base):
                        self._pinned[other] = _Overwrite(instruction, view)
            overwrite = self._pinned.get(tile)
            self._pinned[tile] = overwrite and overwrite._replace(is_reused=True)


def _addresses(tile: Tile | Argument) -> tuple[int, int]:
    assert isinstance(tile, Tile) and tile.address is not None
    return tile.address, tile.address + tile.partition_bytes


def _uninitialised(role: Role, view: View, gaps: np.ndarray) -> tuple[str, str]:
    remedy = "write them first, as with nisa.memset, or slice the operand to what is written"
    if not role.reads:
        remedy = "let the first matmul of a sum overwrite, with accumulate=False"
    return f"{role.name} reads uninitialised memory: {_counted(gaps, view)}", remedy


def _overlapping(view: View, overwrite: _Overwrite) -> tuple[str, str]:
    writer, other, _ = overwrite
    (start, stop), (base, end) = _addresses(view.storage), _addresses(other.storage)
    line = f" at line {writer.site[1]}" if writer.site else ""
    cause = (
        f"explicit addresses overlap: {_named(view)} has bytes {start} to {stop} of {view.memory}, and "
        f"{_named(other)}, with bytes {base} to {end}, was written over it{line} before this read"
    )
    return cause, f"move the second to byte {stop}, or leave out `address`"


def _named(view: View) -> str:
    return repr(view.name) if view.name else "a tile" if isinstance(view.storage, Tile) else "a tensor"


def _counted(gaps: np.ndarray, view: View) -> str:
    first = [int(n) for n in np.unravel_index(gaps.argmax(), gaps.shape)]
    return (
        f"{np.count_nonzero(gaps)} of {gaps.size} elements of {_named(view)} in {view.memory} are never written "
        f"before, the first at {first}"
    )
