"""Gives every tile an address in SBUF or PSUM.

A dead tile's bytes rest for a while before they are used again. The next step of a loop therefore lands
beside the last one and not on it, and its loads can run during the last one's compute: double buffering,
with no word of it in the kernel.

Prefetched tiles are placed from the top of SBUF and the others from the bottom, so the next kernel's weights
do not wait for this kernel's scratch.
"""

import bisect
import heapq
from collections import deque
from collections.abc import Set

from torch_neuronsim.compiler.context import BlockContext
from torch_neuronsim.machine.errors import ProgramError
from torch_neuronsim.machine.isa.dma import DmaCopy
from torch_neuronsim.machine.memory import Memory, Tile
from torch_neuronsim.machine.program import Block, peak_bytes
from torch_neuronsim.machine.targets import PSUM_BANK_BYTES
from torch_neuronsim.machine.verify import capacity

_ALIGNMENT = {Memory.SBUF: 64, Memory.PSUM: PSUM_BANK_BYTES}
_LEAST_RESTING_BYTES = 32 * 1024

Lifetimes = dict[Tile, list[int]]


def allocate(block: Block, context: BlockContext) -> None:
    lifetimes = block.lifetimes()
    prefetched = {
        each.dst.buffer for each in block.instructions if isinstance(each, DmaCopy) and each.prefetch
    }
    for memory in _ALIGNMENT:
        tiles = {tile: span for tile, span in lifetimes.items() if tile.memory is memory}
        limit = capacity(memory, context.target, block) // _ALIGNMENT[memory] * _ALIGNMENT[memory]
        peak, moment = peak_bytes(tiles, _size)
        resting = max(2 * peak, _LEAST_RESTING_BYTES)
        if peak > limit or not (
            _place_in_order(tiles, limit, prefetched, resting) or _place_largest_first(tiles, limit)
        ):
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


def _place_in_order(tiles: Lifetimes, limit: int, prefetched: Set[object], resting_bytes: int) -> bool:
    """First fit, among bytes that have rested. When nothing fits, the longest resting are taken early."""
    free = [(0, limit)]
    alive: list[tuple[int, int, int, bool]] = []
    resting: tuple[deque[tuple[int, int]], ...] = (deque(), deque())
    rested = [0, 0]

    def wake(side: int) -> None:
        start, stop = resting[side].popleft()
        rested[side] -= stop - start
        _release(free, start, stop)

    for tile, (first, last) in tiles.items():
        while alive and alive[0][0] < first:
            _, start, stop, side = heapq.heappop(alive)
            resting[side].append((start, stop))
            rested[side] += stop - start
        size, from_top = _size(tile), tile in prefetched
        while rested[from_top] > resting_bytes:
            wake(from_top)
        while not (gaps := [n for n, (start, stop) in enumerate(free) if stop - start >= size]):
            if not any(resting):
                return False
            wake(from_top if resting[from_top] else not from_top)
        gap = gaps[-1 if from_top else 0]
        start, stop = free[gap]
        tile.address = stop - size if from_top else start
        free[gap : gap + 1] = [
            (a, b) for a, b in ((start, tile.address), (tile.address + size, stop)) if a < b
        ]
        heapq.heappush(alive, (last, tile.address, tile.address + size, from_top))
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
