"""A timeline in less detail, for views that cannot hold every instruction."""

from .record import BlockTiming, Instruction, Timeline


def coarsen(timeline: Timeline, most_instructions: int) -> Timeline:
    """Keep the first `most_instructions` instructions, and merge each later block into one slice for each queue.

    A slice is as long as the block's work in its queue and ends with it, so slices never overlap, and keep their sum.
    """
    kinds = {instruction: number for number, instruction in enumerate(timeline.instructions)}
    blocks: dict[tuple[int, ...], int] = {}
    timings = []
    for timing in timeline.takes:
        block, starts, busy = timeline.blocks[timing.block], timing.starts_ps, timing.busy_ps
        most_instructions -= len(block)
        if most_instructions < 0:
            slices = _slices(timeline, timing)
            block = [kinds.setdefault(kind, len(kinds)) for kind, _, _ in slices]
            starts, busy = [start for _, start, _ in slices], [time for _, _, time in slices]
        timings.append(BlockTiming(blocks.setdefault(tuple(block), len(blocks)), starts, busy))
    return Timeline(list(kinds), list(map(list, blocks)), timings, timeline.calls)


def _slices(timeline: Timeline, timing: BlockTiming) -> list[tuple[Instruction, int, int]]:
    queues: dict[int, tuple[int, int, int]] = {}
    for instruction, start, busy in timeline.played(timing):
        count, _, total = queues.get(instruction.queue, (0, 0, 0))
        queues[instruction.queue] = count + 1, start + busy, total + busy
    return [
        (Instruction(f"{count} instruction{'s' * (count > 1)}", queue), end - total, total)
        for queue, (count, end, total) in queues.items()
    ]
