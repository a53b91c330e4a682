"""Gives every tile an address in SBUF or PSUM.

A dead tile's bytes rest for a while before they are used again. The next step of a loop therefore lands
beside the last one and not on it, and its loads can run during the last one's compute: double buffering,
with no word of it in the kernel.
"""

import bisect
import heapq
from collections import deque

from torch_neuronsim.compiler.context import BlockContext
from torch_neuronsim.machine.errors import ProgramError
from torch_neuronsim.machine.memory import Memory, Tile
from torch_neuronsim.machine.program import Block
from torch_neuronsim.machine.targets import PSUM_BANK_BYTES
from torch_neuronsim.machine.verify import capacity

_ALIGNMENT = {Memory.SBUF: 64, Memory.PSUM: PSUM_BANK_BYTES}
_LEAST_RESTING_BYTES = 32 * 1024

Lifetimes = dict[Tile, list[int]]


def allocate(block: Block, context: BlockContext) -> None:
    lifetimes = block.lifetimes()
    for memory in _ALIGNMENT:
        tiles = {tile: span for tile, span in lifetimes.items() if tile.memory is memory}
        limit = capacity(memory, context.target)
        peak, moment = _peak(tiles)
        resting = max(2 * peak, _LEAST_RESTING_BYTES)
        if peak > limit or not (_place_in_order(tiles, limit, resting) or _place_largest_first(tiles, limit)):
            live = sorted(
                (_size(t) for t, (first, last) in tiles.items() if first <= moment <= last), reverse=True
            )
            site = "{}:{}: ".format(*site) if (site := block.instructions[moment].site) else ""
            raise ProgramError(
                f"{site}{memory.upper()} overflows in {block.name}: {len(live)} live tiles need {peak} bytes a "
                f"partition (the largest: {live[:8]}), and {context.target.name} has {limit}. "
                "Use smaller tiles, or keep fewer alive."
            )


def _size(tile: Tile) -> int:
    alignment = _ALIGNMENT[tile.memory]
    return -(-tile.partition_bytes // alignment) * alignment


def _peak(tiles: Lifetimes) -> tuple[int, int]:
    """The most bytes that are alive at once, and the instruction at which they are."""
    changes = sorted(
        c for t, (first, last) in tiles.items() for c in ((first, _size(t)), (last + 1, -_size(t)))
    )
    live, peak = 0, (0, 0)
    for position, change in changes:
        live += change
        peak = max(peak, (live, position), key=lambda pair: pair[0])
    return peak


def _place_in_order(tiles: Lifetimes, limit: int, resting_bytes: int) -> bool:
    """First fit, among bytes that have rested. When nothing fits, the longest resting are taken early."""
    free = [(0, limit)]
    alive: list[tuple[int, int, int]] = []
    resting: deque[tuple[int, int]] = deque()
    rested = 0
    for tile, (first, last) in tiles.items():
        while alive and alive[0][0] < first:
            _, start, stop = heapq.heappop(alive)
            resting.append((start, stop))
            rested += stop - start
        size = _size(tile)
        while (
            rested > resting_bytes
            or (gap := next((n for n, (a, b) in enumerate(free) if b - a >= size), None)) is None
        ):
            if not resting:
                return False
            start, stop = resting.popleft()
            rested -= stop - start
            _release(free, start, stop)
        start, stop = free[gap]
        free[gap : gap + 1] = [(start + size, stop)] if start + size < stop else []
        tile.address = start
        heapq.heappush(alive, (last, start, start + size))
    return True


def _release(free: list[tuple[int, int]], start: int, stop: int) -> None:
    index = bisect.bisect(free, (start, stop))
    if index < len(free) and free[index][0] == stop:
        stop = free.pop(index)[1]
    if index and free[index - 1][1] == start:
        index -= 1
        start = free.pop(index)[0]
    free.insert(index, (start, stop))


def _place_largest_first(tiles: Lifetimes, limit: int) -> bool:
    """A tight packing with no double buffering, for a block whose tiles fragment the memory."""
    placed: list[tuple[int, int, int, int]] = []
    for tile in sorted(tiles, key=_size, reverse=True):
        (first, last), size, address = tiles[tile], _size(tile), 0
        for start, stop, born, dies in placed:
            if born <= last and first <= dies:
                if start - address >= size:
                    break
                address = max(address, stop)
        if address + size > limit:
            return False
        tile.address = address
        bisect.insort(placed, (address, address + size, first, last))
    return True
