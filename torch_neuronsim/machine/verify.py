"""The verifier: the rules that every block must meet before it runs."""

import bisect

from . import dtypes, patterns
from .errors import ProgramError
from .instruction import Engine, Instruction, Role, require
from .isa.tensor import NcMatmul
from .memory import Memory, Tile, View
from .program import Block
from .targets import PARTITIONS, PSUM_BANK_BYTES, PSUM_BANKS, Target

_MAX_FREE_AXES = 4
_MAX_FREE_SIZE = {Memory.SBUF: 65_536, Memory.PSUM: 4096}


def capacity(memory: Memory, target: Target, block: Block | None = None) -> int:
    """Bytes in one partition, or those of them that a block may use."""
    if memory is Memory.PSUM:
        return PSUM_BANKS * PSUM_BANK_BYTES
    return (block and block.sbuf_bytes) or target.sbuf_partition_bytes


def may_start_at(start: int, count: int) -> bool:
    """Whether a compute engine can take `count` partitions from `start` on."""
    return start % (32 if count <= 32 else 64 if count <= 64 else PARTITIONS) == 0


def verify(block: Block, target: Target, *, allocated: bool = True) -> None:
    """Raise ProgramError at the first broken rule. Addresses are checked only if `allocated`."""
    written: set[Tile] = set()
    for position, instruction in enumerate(block.instructions):
        if not isinstance(instruction, Instruction):
            raise ProgramError(
                f"item {position} of block {block.name} is {instruction!r}, not an instruction"
            )
        try:
            _verify_instruction(instruction, target, written)
        except ProgramError as error:
            site = "{}:{}: ".format(*instruction.site) if instruction.site else ""
            raise ProgramError(
                f"{site}{error}\n  in {instruction}\n  at {position} of {block.name}"
            ) from None
    if allocated:
        _verify_addresses(block, target)
        if block.issue_order and sorted(block.issue_order) != list(range(len(block.instructions))):
            raise ProgramError(
                f"{block.name} gained or lost instructions after 'schedule'; edit it before 'allocate'"
            )


def _verify_instruction(instruction: Instruction, target: Target, written: set[Tile]) -> None:
    if instruction.engine not in instruction.engines:
        engines = " or ".join(instruction.engines)
        raise ProgramError(f"{instruction.name} runs on {engines}, not on {instruction.engine}")
    operands = instruction.operands()
    for role, view in operands:
        _verify_operand(instruction, role, view)
        is_read = role.reads or (isinstance(instruction, NcMatmul) and instruction.accumulate)
        if is_read and isinstance(view.buffer, Tile) and not (view.buffer in written or view.buffer.resident):
            raise ProgramError(f"{role.name} is read before anything is written to its tile")
    written.update(view.buffer for role, view in operands if role.writes and isinstance(view.buffer, Tile))
    instruction.check(target)


def _verify_operand(instruction: Instruction, role: Role, view: View) -> None:
    tile, engine = view.buffer, instruction.engine
    if tile.memory not in role.memories or (engine == Engine.gpsimd and tile.memory is not Memory.SBUF):
        reachable = "sbuf" if engine == Engine.gpsimd else " or ".join(role.memories)
        raise ProgramError(f"{role.name} is in {tile.memory}; the {engine} engine needs it in {reachable}")
    if view.dtype is dtypes.int64 and not instruction.takes_int64:
        raise ProgramError(f"{role.name} is int64, which only DMA and gpsimd_function take")
    require(0 not in view.shape, "an operand is empty")
    if not isinstance(tile, Tile):
        return
    count, start = view.shape[0], view.offset // view.pitch
    if tile.partitions > PARTITIONS:
        raise ProgramError(
            f"{role.name} has {tile.partitions} partitions and the limit is {PARTITIONS}; split it"
        )
    if start + count > tile.partitions or view.offset < 0 or view.byte_range()[1] > tile.partition_bytes:
        raise ProgramError(f"{role.name} reaches outside its tile")
    if count > 1 and view.strides[0] != view.pitch:
        raise ProgramError(f"the first axis of {role.name} must run over consecutive partitions")
    if engine == Engine.dma:
        return
    if start and not may_start_at(start, count):
        raise ProgramError(
            f"{count} partitions cannot start at {start}; start at a multiple of 32, 64 or 128"
        )
    if view.free_size > _MAX_FREE_SIZE[tile.memory]:
        limit = _MAX_FREE_SIZE[tile.memory]
        raise ProgramError(f"{role.name} has {view.free_size} elements a partition and the limit is {limit}")
    if view.ndim > _MAX_FREE_AXES + 1 and len(patterns.coalesce(view.dims[1:])) > _MAX_FREE_AXES:
        raise ProgramError(f"{role.name} has more than {_MAX_FREE_AXES} free axes")


def _verify_addresses(block: Block, target: Target) -> None:
    """Every tile lies inside its memory, and shares no byte with another that is alive."""
    occupied: dict[Memory, list[tuple[int, int, int]]] = {Memory.SBUF: [], Memory.PSUM: []}
    for tile, (first, last) in block.lifetimes().items():
        where = f"a tile first used at {first} of {block.name}"
        if tile.address is None:
            raise ProgramError(f"{where} has no address; a pass that adds tiles must run before 'allocate'")
        start, stop, limit = (
            tile.address,
            tile.address + tile.partition_bytes,
            capacity(tile.memory, target, block),
        )
        if start < 0 or stop > limit:
            raise ProgramError(f"{where} ends at byte {stop} of {tile.memory}, and {target.name} has {limit}")
        ranges = occupied[tile.memory]
        low = bisect.bisect_right(ranges, start, key=lambda taken: taken[1])
        high = bisect.bisect_left(ranges, stop, key=lambda taken: taken[0])
        if any(until >= first for _, _, until in ranges[low:high]):
            raise ProgramError(f"{where} overlaps a live tile at {tile.memory} bytes {start} to {stop}")
        ranges[low:high] = [(start, stop, last)]
