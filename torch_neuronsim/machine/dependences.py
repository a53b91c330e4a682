"""Which instruction must follow which, found from the addresses that they touch."""

import bisect
from collections import defaultdict
from typing import NamedTuple

from .instruction import Instruction
from .memory import Argument, Memory, View
from .program import Block

# The sequence of the instructions that use the generator.
_RNG_SEQUENCE = -1


class Hazards(NamedTuple):
    """Earlier instructions whose results this one reads, and others whose memory it overwrites."""

    results: set[int]
    overwritten: set[int]


def address_range(view: View) -> tuple[Memory | int, int, int]:
    """An address space, which is an on-chip memory or an argument's position, and bounds in bytes."""
    start, stop = view.byte_range()
    buffer = view.storage
    if isinstance(buffer, Argument):
        return buffer.position, start, stop
    assert buffer.address is not None
    return buffer.memory, buffer.address + start, buffer.address + stop


def overlaps_itself(instruction: Instruction) -> bool:
    """Whether it may write over an input, other than each element in its own place."""
    operands = instruction.operands()
    for written in (view for role, view in operands if role.writes):
        space, start, stop = address_range(written)
        for read in (view for role, view in operands if not role.writes and view != written):
            other, low, high = address_range(read)
            if other == space and low < stop and start < high:
                return True
    return False


class _Space:
    """An address space cut into segments, each with its last writer and its readers since."""

    def __init__(self) -> None:
        self.starts = [0]
        self.writers = [-1]
        self.readers: list[list[int]] = [[]]

    def segments(self, start: int, stop: int) -> range:
        starts = self.starts
        first = bisect.bisect_left(starts, start)
        if starts[first : first + 2] == [start, stop]:
            return range(first, first + 1)
        return range(self._cut(start), self._cut(stop))

    def _cut(self, address: int) -> int:
        index = bisect.bisect_left(self.starts, address)
        if index == len(self.starts) or self.starts[index] != address:
            self.starts.insert(index, address)
            self.writers.insert(index, self.writers[index - 1])
            self.readers.insert(index, list(self.readers[index - 1]))
        return index

    def overwrite(self, segments: range, writer: int) -> None:
        first, stop = segments.start, segments.stop
        del self.starts[first + 1 : stop]
        self.writers[first:stop] = [writer]
        self.readers[first:stop] = [[]]


def hazards(block: Block) -> list[Hazards]:
    """For an allocated block. A pattern counts as all the bytes between its ends, in all partitions."""
    spaces: dict[Memory | int, _Space] = defaultdict(_Space)
    found: list[Hazards] = []
    last_in_sequence: dict[int, int] = {}
    for position, instruction in enumerate(block.instructions):
        results: set[int] = set()
        overwritten: set[int] = set()
        for role, view in sorted(instruction.operands(), key=lambda operand: operand[0].writes):
            key, start, stop = address_range(view)
            space = spaces[key]
            segments = space.segments(start, stop)
            awaited = results if role.reads and not (role.partly and role.writes) else overwritten
            for index in segments:
                awaited.add(space.writers[index])
                if role.writes:
                    overwritten.update(space.readers[index])
                else:
                    space.readers[index].append(position)
            if role.writes:
                space.overwrite(segments, position)
        for sequence in (
            (*instruction.sequences, _RNG_SEQUENCE) if instruction.uses_generator else instruction.sequences
        ):
            overwritten.add(last_in_sequence.get(sequence, -1))
            last_in_sequence[sequence] = position
        found.append(Hazards(results - {-1, position}, overwritten - {-1, position}))
    return found
