"""Moves an instruction ahead of one that was written before it, where a kernel's schedule asks for that."""

from collections.abc import Sequence

from ..machine.instruction import Instruction
from ..machine.memory import Tile, View


def put_first(first: Instruction, second: Instruction, blocks: Sequence[list[Instruction]]) -> bool:
    """Whether `first` now comes before `second`. What it needs moves with it, within its block."""
    (home, stop), (other, start) = (
        next((n, block.index(each)) for n, block in enumerate(blocks) if each in block)
        for each in (first, second)
    )
    if home != other or stop <= start:
        return (home, stop) < (other, start)
    block, moved, left = blocks[home], [first], list[Instruction]()
    for each in reversed(block[start:stop]):
        (moved if any(_must_precede(each, later) for later in moved) else left).append(each)
    if second in moved:
        return False
    block[start : stop + 1] = reversed(left + moved)
    return True


def _must_precede(earlier: Instruction, later: Instruction) -> bool:
    if (earlier.uses_generator and later.uses_generator) or set(earlier.sequences) & set(later.sequences):
        return True
    return any(
        (role.writes or other_role.writes) and _may_overlap(view, other)
        for role, view in earlier.operands()
        for other_role, other in later.operands()
    )


def _may_overlap(*views: View) -> bool:
    (space, start, stop), (other, low, high) = map(_extent, views)
    return space is other and start < high and low < stop


def _extent(view: View) -> tuple[object, int, int]:
    """Only a tile with an explicit address shares bytes with others."""
    (start, stop), tile = view.byte_range(), view.storage
    if isinstance(tile, Tile) and tile.address is not None:
        return tile.memory, tile.address + start, tile.address + stop
    return tile, start, stop
