"""Which instruction must wait for which, found from the addresses that they touch."""

import bisect
from collections import defaultdict

from .instruction import Engine, Instruction
from .memory import Argument, Memory, View
from .program import Block

# Each engine has one in-order queue. DMA has two, so that a load need not wait behind a store.
QUEUES = ("tensor", "vector", "scalar", "gpsimd", "load", "store")


def queue_of(instruction: Instruction) -> int:
    if instruction.engine != Engine.dma:
        return QUEUES.index(instruction.engine)
    return QUEUES.index("store" if instruction.operands()[0][1].memory is Memory.HBM else "load")


def address_range(view: View) -> tuple[Memory | int, int, int]:
    """An address space, which is an on-chip memory or an argument's position, and bounds in bytes."""
    start, stop = view.byte_range()
    if isinstance(view.buffer, Argument):
        return view.buffer.position, start, stop
    assert view.buffer.address is not None
    return view.buffer.memory, view.buffer.address + start, view.buffer.address + stop


class _Space:
    """An address space cut into segments, each with its last writer and its readers since."""

    def __init__(self) -> None:
        self.starts = [0]
        self.writers = [-1]
        self.readers: list[dict[int, int]] = [{}]

    def segments(self, start: int, stop: int) -> range:
        return range(self._cut(start), self._cut(stop))

    def _cut(self, address: int) -> int:
        index = bisect.bisect_left(self.starts, address)
        if index == len(self.starts) or self.starts[index] != address:
            self.starts.insert(index, address)
            self.writers.insert(index, self.writers[index - 1])
            self.readers.insert(index, dict(self.readers[index - 1]))
        return index

    def overwrite(self, segments: range, writer: int) -> None:
        first, stop = segments.start, segments.stop
        del self.starts[first + 1 : stop]
        self.writers[first:stop] = [writer]
        self.readers[first:stop] = [{}]


def semaphore_waits(block: Block) -> list[tuple[int, ...]]:
    """For each instruction, the earlier ones whose end it waits for: at most one in each queue.

    Order within a queue covers every hazard there but one: a result must be whole before it is read.
    """
    spaces: dict[Memory | int, _Space] = defaultdict(_Space)
    queues = [queue_of(instruction) for instruction in block.instructions]
    waits = []
    for position, instruction in enumerate(block.instructions):
        queue, latest = queues[position], {}
        needed: list[int] = []
        for role, view in reversed(instruction.operands()):
            key, start, stop = address_range(view)
            space = spaces[key]
            segments = space.segments(start, stop)
            in_order = not role.reads
            for index in segments:
                writer = space.writers[index]
                if writer >= 0 and not (in_order and queues[writer] == queue):
                    needed.append(writer)
                if role.writes:
                    needed += [reader for other, reader in space.readers[index].items() if other != queue]
                else:
                    space.readers[index][queue] = position
            if role.writes:
                space.overwrite(segments, position)
        for other in sorted(needed):
            if other != position:
                latest[queues[other]] = other
        waits.append(tuple(latest.values()))
    return waits
