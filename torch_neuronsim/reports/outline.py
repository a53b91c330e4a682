"""A timeline in less detail, for views that cannot hold every instruction."""

from .record import BlockTiming, Instruction, Timeline


def outlined(timeline: Timeline, most_instructions: int) -> Timeline:
    """The first takes stay whole, up to that many instructions. Each later one becomes a slice on each queue,
    as long as its work there and ending with it. So slices still never overlap, and sum to the same."""
    kinds = {instruction: number for number, instruction in enumerate(timeline.instructions)}
    blocks: dict[tuple[int, ...], int] = {}
    takes = []
    for take in timeline.takes:
        block, starts, busy = timeline.blocks[take.block], take.starts_ps, take.busy_ps
        if (most_instructions := most_instructions - len(block)) < 0:
            slices = _slices(timeline, take)
            block = [kinds.setdefault(kind, len(kinds)) for kind, _, _ in slices]
            starts, busy = [start for _, start, _ in slices], [time for _, _, time in slices]
        takes.append(BlockTiming(blocks.setdefault(tuple(block), len(blocks)), starts, busy))
    return Timeline(list(kinds), list(map(list, blocks)), takes, timeline.calls)


def _slices(timeline: Timeline, take: BlockTiming) -> list[tuple[Instruction, int, int]]:
    queues: dict[int, tuple[int, int, int]] = {}
    for instruction, start, busy in timeline.played(take):
        count, _, total = queues.get(instruction.queue, (0, 0, 0))
        queues[instruction.queue] = count + 1, start + busy, total + busy
    return [
        (Instruction(f"{count} instruction{'s' * (count > 1)}", queue), end - total, total)
        for queue, (count, end, total) in queues.items()
    ]
