"""The verifier: the rules that every block must meet before it runs."""

import bisect

from . import dtypes, patterns
from .errors import ProgramError, located
from .instruction import Engine, Instruction, Role, require, require_generation
from .isa.tensor import NcMatmul
from .memory import Memory, Tile, View
from .program import Block
from .targets import PARTITIONS, PSUM_BANK_BYTES, PSUM_BANKS, Target

# Looking up the member of an enum is slow.
_DMA, _GPSIMD = Engine.dma, Engine.gpsimd
_MOVES = ("dma_copy", "dma_transpose", "tensor_copy", "nc_stream_shuffle", "memset", "collective")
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
    written: set[object] = set()
    for position, instruction in enumerate(block.instructions):
        if not isinstance(instruction, Instruction):
            raise ProgramError(
                f"item {position} of block {block.name} is {instruction!r}, not an instruction"
            )
        verify_instruction(instruction, target)
        operands = instruction.operands()
        for role, view in operands:
            tile = view.storage
            if (
                isinstance(tile, Tile)
                and tile not in written
                and not (tile.resident or instruction.stale)
                and needs_values(instruction, role)
            ):
                raise fault(instruction, f"{role.name} is read before anything is written to its tile")
        written.update(view.storage for role, view in operands if role.writes)
    if allocated:
        _verify_addresses(block, target)
        if block.issue_order and sorted(block.issue_order) != list(range(len(block.instructions))):
            raise ProgramError(
                f"{block.name} gained or lost instructions after 'schedule'; edit it before 'allocate'"
            )


def needs_values(instruction: Instruction, role: Role) -> bool:
    """Whether the result depends on what the operand holds."""
    if role.reads:
        return not (role.partly and role.writes)
    return isinstance(instruction, NcMatmul) and bool(instruction.accumulate)


def fault(instruction: Instruction, message: object) -> ProgramError:
    return ProgramError(f"{located(instruction.site, message)}\n  in {instruction}")


def verify_instruction(instruction: Instruction, target: Target) -> None:
    """The rules that an instruction must meet by itself."""
    try:
        if instruction.since > target.generation:
            require_generation(instruction.name, instruction.since, target)
        if instruction.engine not in instruction.engines:
            engines = " or ".join(instruction.engines)
            raise ProgramError(
                f"{instruction.name} runs on {engines}, not on {instruction.engine}; leave it out"
            )
        for role, view in instruction.operands():
            _verify_operand(instruction, role, view, target)
        instruction.check(target)
    except ProgramError as error:
        raise fault(instruction, error) from None


def too_many_partitions(subject: str, count: int) -> ProgramError:
    return ProgramError(
        f"{subject} has {count} partitions and the limit is {PARTITIONS}; split its first axis into tiles of "
        f"{PARTITIONS}"
    )


def _verify_operand(instruction: Instruction, role: Role, view: View, target: Target) -> None:
    tile, engine = view.storage, instruction.engine
    if tile.memory not in role.memories or (engine == _GPSIMD and tile.memory is not Memory.SBUF):
        reachable = "sbuf" if engine == Engine.gpsimd else " or ".join(role.memories)
        mover = "nisa.dma_copy" if tile.memory is Memory.HBM else "nisa.tensor_copy"
        raise ProgramError(
            f"{role.name} is in {tile.memory}; the {engine} engine needs it in {reachable}. Use a tensor there, "
            f"and move the values with {mover}"
        )
    if view.dtype is dtypes.int64 and not instruction.takes_int64:
        raise ProgramError(f"{role.name} is int64, which only DMA and gpsimd_function take; use int32")
    if view.dtype is dtypes.float8_e4m3fn:
        require_generation("float8_e4m3fn", 4, target, "use float8_e4m3")
    if view.dtype in dtypes.MX:
        _verify_mx(instruction, role, view, target)
    require(0 not in view.shape, "an operand is empty; leave the instruction out")
    if not isinstance(tile, Tile):
        if view.dtype.itemsize != tile.dtype.itemsize:
            raise ProgramError("only a plain copy can take HBM at another width; load it, and view the tile")
        return
    count, pitch = view.shape[0], view.pitch
    start = view.offset // pitch
    if tile.partitions > PARTITIONS:
        raise too_many_partitions(role.name, tile.partitions)
    if start + count > tile.partitions or view.offset < 0 or view.byte_range()[1] > tile.partition_bytes:
        raise ProgramError(
            f"{role.name} is out of bounds: it reaches outside its tile, to partition {start + count} and byte "
            f"{view.byte_range()[1]}, and the tile has {tile.partitions} of {tile.partition_bytes} bytes; "
            "shorten the pattern or its offset"
        )
    if count > 1 and view.strides[0] != pitch:
        raise ProgramError(
            f"the first axis of {role.name} has stride {view.strides[0]}; it must run over consecutive "
            f"partitions, with stride {view.pitch}. Move values between them with nc_transpose or nl.broadcast_to"
        )
    if engine == _DMA:
        return
    if start and not may_start_at(start, count) and role.name not in instruction.unaligned:
        raise ProgramError(
            f"{count} partitions cannot start at {start}; start up to 32 at a multiple of 32, up to 64 at 0 or "
            "64, and more at 0, or move them there with nisa.dma_copy"
        )
    if view.free_size > _MAX_FREE_SIZE[tile.memory]:
        limit = _MAX_FREE_SIZE[tile.memory]
        raise ProgramError(
            f"{role.name} has {view.free_size} elements a partition and the limit is {limit}; split it"
        )
    if view.ndim > _MAX_FREE_AXES + 1 and (axes := len(patterns.coalesce(view.dims[1:]))) > _MAX_FREE_AXES:
        raise ProgramError(
            f"{role.name} has {axes} free axes and the limit is {_MAX_FREE_AXES}; loop over one"
        )


def _verify_mx(instruction: Instruction, role: Role, view: View, target: Target) -> None:
    require_generation(view.dtype, 4, target, "use float8_e4m3 or float8_e5m2 with nc_matmul")
    data = {each.dtype for other, each in instruction.operands() if other.name in ("dst", "src", "data")}
    is_move = instruction.name in _MOVES and len(data) == 1 and not getattr(instruction, "value", 0)
    require(
        instruction.takes_mx or is_move,
        f"{role.name} is {view.dtype}, which can be copied, zeroed or given to nc_matmul_mx, and not cast or "
        "computed with; to work on its bits, view it as integers",
    )


def _verify_addresses(block: Block, target: Target) -> None:
    """Every tile lies inside its memory, and shares no byte with another that is alive.

    Pinned tiles may reuse each other's bytes, which the checker tracks.
    """
    occupied: dict[Memory, list[tuple[int, int, int, bool]]] = {Memory.SBUF: [], Memory.PSUM: []}
    for tile, (first, last) in block.lifetimes().items():
        where = f"a tile first used at {first} of {block.name}"
        if tile.address is None:
            raise ProgramError(f"{where} has no address; a pass that adds tiles must run before 'allocate'")
        start, stop = tile.address, tile.address + tile.partition_bytes
        limit = capacity(tile.memory, target, block)
        if start < 0 or stop > limit:
            raise ProgramError(f"{where} ends at byte {stop} of {tile.memory}, and {target.name} has {limit}")
        ranges = occupied[tile.memory]
        low = bisect.bisect_right(ranges, start, key=lambda taken: taken[1])
        high = bisect.bisect_left(ranges, stop, key=lambda taken: taken[0])
        if any(until >= first and not (pinned and tile.pinned) for _, _, until, pinned in ranges[low:high]):
            raise ProgramError(f"{where} overlaps a live tile at {tile.memory} bytes {start} to {stop}")
        ranges[low:high] = [(start, stop, last, tile.pinned)]
